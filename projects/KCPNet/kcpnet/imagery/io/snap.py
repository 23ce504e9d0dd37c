"""Reading the band names of a GeoTIFF that ESA's SNAP has exported, which GDAL does not report."""

import re
import struct

from .storage import StoredFile
from .tiff import read_tiff_tags

_DIMAP_TAG = 65000  # A private TIFF tag that holds the product's BEAM-DIMAP header.


def read_snap_band_names(file: StoredFile) -> list[str]:
    """Return the names of the stored bands in order, or an empty list if `file` is not a SNAP export."""
    if file.detect_format() != "tiff":
        return []
    with file.open() as stream:
        try:
            header = str(read_tiff_tags(stream).get(_DIMAP_TAG, ""))
        except (OSError, OverflowError, SyntaxError, ValueError, struct.error):
            return []
    # Virtual and filtered bands are expressions, which are not written to the file.
    return [
        match[1]
        for entry in header.split("<Spectral_Band_Info>")[1:]
        if (match := re.search(r"<BAND_NAME>([^<]*)", entry)) and not re.search(r"<VIRTUAL_BAND>true|<Filter_", entry)
    ]
