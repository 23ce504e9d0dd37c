"""The bands and metadata files of one acquisition."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from ..acquisition import Acquisition
from ..io.raster import Raster
from ..io.storage import StoredFile
from ..radiometry.normalization import Calibration


@dataclass
class Band:
    """One band of a product.

    Attributes:
        label: the band's description in its file, its file name or a STAC item. Empty if it has none.
        file: the raster file that holds the band.
        index: the 1-based index of the band in `file`.
        name: the sensor's canonical name for the band, or None if it is not one of the sensor's bands.
        calibration: the conversion to physical values, or None if the product declares none.
        stac_fields: the merged fields of the band's STAC asset and band objects, such as "scale" and "unit".
    """

    label: str
    file: StoredFile
    index: int = 1
    name: str | None = None
    calibration: Calibration | None = None
    stac_fields: dict[str, Any] = field(default_factory=dict)


@dataclass
class Product:
    """The bands of one acquisition, in one file or several. Close it after use.

    Attributes:
        name: the product's name in messages.
        bands: all available bands. Of several with the same name, the first is used.
        metadata: files that may describe the bands.
        tags: metadata tags of the raster file or the STAC item.
        time: the acquisition time in UTC, if it is known.
        rasters: the rasters that have been opened, by file.
        properties: the properties of the STAC item that describes the product, if there is one.
        is_rendering: whether `bands` come from `Sensor.get_rendering_bands`, and so stand in for a model's bands.
        layers: the rasters that are not bands, such as quality masks, by their file stem or STAC asset key.
        has_valid_zeros: whether dark pixels are clamped to zero, so that only zero in every band file is nodata.
        has_tile_time: whether `time` is from the metadata of a Sentinel-2 tile.
        acquisition: the timing and geometry in a radar product's annotation.
    """

    name: str
    bands: list[Band]
    metadata: list[StoredFile] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    time: datetime | None = None
    rasters: dict[StoredFile, Raster] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict)
    is_rendering: bool = False
    layers: dict[str, StoredFile] = field(default_factory=dict)
    has_valid_zeros: bool = False
    has_tile_time: bool = False
    acquisition: Acquisition | None = None

    @property
    def is_single_file(self) -> bool:
        """Whether all bands are in the same file."""
        return len({band.file for band in self.bands}) == 1

    def get_raster(self, band: Band) -> Raster:
        """Return the raster that holds `band`, opening it on first use."""
        if band.file not in self.rasters:
            self.rasters[band.file] = Raster(band.file)
        return self.rasters[band.file]

    def get_dtype(self, band: Band) -> np.dtype:
        """Return the data type in which `band` is stored."""
        return self.get_raster(band).dtypes[band.index - 1]

    def find_metadata(self, regex: str) -> StoredFile | None:
        """Return the first metadata file whose path ends in a case-insensitive match of `regex`."""
        return next((file for file in self.metadata if re.search(f"{regex}$", file.path.as_posix(), re.I)), None)

    def close(self) -> None:
        """Close all rasters."""
        for raster in self.rasters.values():
            raster.close()
