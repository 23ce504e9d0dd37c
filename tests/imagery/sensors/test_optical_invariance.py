"""One scene gives the same ships in every container, unit and naming of Sentinel-2 and Landsat."""

import json
import math
import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from product_files import SENTINEL2_NAME, write_text
from rasters import make_utm_grid, write_raster
from scene_invariance import assert_same_ships, detect_scene, make_scene_reflectance, make_ship_coverage

from kcpnet.imagery.discovery import list_scenes

SEEDS = [0, 1]
SENTINEL2_WAVELENGTHS = {"B02": 490, "B03": 560, "B04": 665, "B08": 842, "B11": 1610, "B12": 2190}
OLI_WAVELENGTHS = {2: 490, 3: 560, 4: 665, 5: 842, 6: 1610, 7: 2190}
TM_WAVELENGTHS = {1: 490, 2: 560, 3: 665, 4: 842, 5: 1610, 7: 2190}
BROWSER_INTERVAL = "2023-08-21-00_00_2023-08-21-23_59"
LEVEL_1_NAME = "LC08_L1TP_190035_20170813_20170825_01_T1"
LEVEL_2_NAME = "LC08_L2SP_190035_20230821_20230826_02_T1"
SUN_ELEVATION = 25
SUN_FACTOR = math.sin(math.radians(SUN_ELEVATION))

# The gain, offset and data type that convert reflectance to stored values.
FLOAT = (1, 0, np.float32)
SCALED = (10_000, 0, np.uint16)
SCALED_SIGNED = (10_000, 0, np.int16)
SCALED_WITH_OFFSET = (10_000, 1000, np.uint16)
FULL_8_BIT = (255, 0, np.uint8)
FULL_16_BIT = (65_535, 0, np.uint16)
OLI_LEVEL_1 = (SUN_FACTOR / 2e-5, 5000, np.uint16)
LEVEL_2 = (1 / 2.75e-5, 0.2 / 2.75e-5, np.uint16)


def encode(seed, wavelength, gsd, unit):
    gain, offset, dtype = unit
    values = make_scene_reflectance(seed, wavelength, gsd) * gain + offset
    return (values if dtype == np.float32 else values.round()).astype(dtype)


def write_band_files(directory, seed, *, name_format, unit, wavelengths, gsd, extra_files=None):
    """Write one file per band, and `extra_files`, which maps a name to its text or to None for a constant raster."""
    for band, wavelength in wavelengths.items():
        write_raster(directory / name_format.format(band), encode(seed, wavelength, gsd, unit), **make_utm_grid(gsd))
    for name, text in (extra_files or {}).items():
        if text is None:
            write_raster(directory / name, np.ones((256, 256, 3), np.uint8), **make_utm_grid(gsd))
        else:
            write_text(directory / name, text)


def write_stack(directory, seed, *, label_format, unit, wavelengths, gsd):
    values = np.dstack([encode(seed, wavelength, gsd, unit) for wavelength in wavelengths.values()])
    labels = [label_format.format(band).replace("B0", "B") for band in wavelengths]
    write_raster(directory / "export.tif", values, labels, **make_utm_grid(gsd))


def write_archive(directory, seed, *, write_product, name, archive_format):
    write_product(directory / "contents", seed)
    shutil.make_archive(directory / name, archive_format, directory / "contents")
    shutil.rmtree(directory / "contents")


def write_stac_item(directory, seed, *, properties, band_fields=None, **options):
    write_band_files(directory, seed, **options)
    assets = {name: {"href": name, "roles": ["metadata"]} for name in options.get("extra_files", {})}
    for band in options["wavelengths"]:
        key = band if isinstance(band, str) else f"B{band}"
        assets[key] = {"href": options["name_format"].format(band), "raster:bands": [band_fields or {}]}
    properties = {"datetime": "2023-08-21T10:15:59Z", **properties}
    item = {"type": "Feature", "stac_version": "1.0.0", "id": "item", "geometry": None, "links": []}
    return write_text(directory / "item.json", json.dumps(item | {"properties": properties, "assets": assets}))


def write_snap_export(directory, seed):
    """Write three bands, in an order that only the DIMAP tag gives."""
    bands = {"B8": 842, "B4": 665, "B11": 1610}
    pages = [Image.fromarray(encode(seed, wavelength, 10, SCALED_WITH_OFFSET)) for wavelength in bands.values()]
    entries = [f"<BAND_NAME>{band}</BAND_NAME>" for band in bands]
    entries.insert(1, "<BAND_NAME>ndvi</BAND_NAME><VIRTUAL_BAND>true</VIRTUAL_BAND>")
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[65000] = "".join(f"<Spectral_Band_Info>{entry}</Spectral_Band_Info>" for entry in entries)
    directory.mkdir()
    pages[0].save(
        directory / f"subset_0_of_{SENTINEL2_NAME}.tif", save_all=True, append_images=pages[1:], tiffinfo=tags
    )


def format_sentinel2_metadata():
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{band_id}">-1000</BOA_ADD_OFFSET>' for band_id in range(13))
    return f"<Product><BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>{offsets}</Product>"


def format_level_1_mtl():
    fields = {"GROUP": "L1_METADATA_FILE", "SPACECRAFT_ID": "LANDSAT_8", "SUN_ELEVATION": SUN_ELEVATION}
    for band in OLI_WAVELENGTHS:
        fields |= {f"REFLECTANCE_MULT_BAND_{band}": 2e-5, f"REFLECTANCE_ADD_BAND_{band}": -0.1}
    return "\n".join(f"{key} = {value}" for key, value in fields.items())


def make_sentinel2_writer(write=write_band_files, **options):
    return partial(write, **{"wavelengths": SENTINEL2_WAVELENGTHS, "gsd": 10} | options)


def make_landsat_writer(write=write_band_files, **options):
    return partial(write, **{"wavelengths": OLI_WAVELENGTHS, "gsd": 30} | options)


def make_browser_options(dataset, label_format, unit):
    prefix = f"{BROWSER_INTERVAL}_{dataset}"
    extra_files = {f"{prefix}_{layer}.tiff": None for layer in ("True_color", "NDVI", "Wildfires")}
    return {"name_format": f"{prefix}_{label_format}_(Raw).tiff", "unit": unit, "extra_files": extra_files}


def make_hls_options(product, label_format):
    prefix = f"HLS.{product}.T33SUB.2023233T094512.v2.0"
    extra_files = {f"{prefix}.{layer}.tif": None for layer in ("Fmask", "VZA", "SAA")}
    return {"name_format": f"{prefix}.{label_format}.tif", "unit": SCALED_SIGNED, "extra_files": extra_files}


SENTINEL2_METADATA = {"MTD_MSIL2A.xml": format_sentinel2_metadata()}
SENTINEL2_WRITERS = {
    "safe": make_sentinel2_writer(
        name_format="GRANULE/L2A/IMG_DATA/T33SUB_20230821T101559_{}.jp2",
        unit=SCALED_WITH_OFFSET,
        extra_files=SENTINEL2_METADATA,
    ),
    "band_files_with_offset": make_sentinel2_writer(name_format="{}.tif", unit=SCALED_WITH_OFFSET),
    "browser_8_bit": make_sentinel2_writer(**make_browser_options("Sentinel-2_L2A", "{}", FULL_8_BIT)),
    "browser_16_bit": make_sentinel2_writer(**make_browser_options("Sentinel-2_L1C", "{}", FULL_16_BIT)),
    "browser_float": make_sentinel2_writer(**make_browser_options("Sentinel-2_L2A", "{}", FLOAT)),
    "browser_mosaic": make_sentinel2_writer(**make_browser_options("Sentinel-2_Quarterly_Mosaics", "{}", SCALED)),
    "hls": make_sentinel2_writer(**make_hls_options("S30", "{}")),
    "earth_engine": make_sentinel2_writer(write_stack, label_format="{}", unit=SCALED),
    "snap": write_snap_export,
    "stac_baseline": make_sentinel2_writer(
        write_stac_item,
        name_format="{}.tif",
        unit=SCALED_WITH_OFFSET,
        properties={"platform": "Sentinel-2B", "s2:processing_baseline": "05.09"},
    ),
    "stac_offset_applied": make_sentinel2_writer(
        write_stac_item,
        name_format="{}.tif",
        unit=SCALED,
        properties={"platform": "sentinel-2b", "earthsearch:boa_offset_applied": True},
        band_fields={"scale": 1e-4, "offset": -0.1},
        extra_files=SENTINEL2_METADATA,
    ),
}
for key, name in (("safe", SENTINEL2_NAME), ("browser_16_bit", "Browser_images")):
    SENTINEL2_WRITERS[f"{key}_zip"] = partial(
        write_archive, write_product=SENTINEL2_WRITERS[key], name=name, archive_format="zip"
    )

LEVEL_1_MTL = {f"{LEVEL_1_NAME}_MTL.txt": format_level_1_mtl()}
LEVEL_1_OPTIONS = {"name_format": f"{LEVEL_1_NAME}_B{{}}.TIF", "unit": OLI_LEVEL_1}
COLLECTION_1_LAYERS = ("pixel_qa", "radsat_qa", "sr_aerosol", "sr_ndvi", "solar_zenith_band4")
LANDSAT_WRITERS = {
    "level_1": make_landsat_writer(**LEVEL_1_OPTIONS, extra_files=LEVEL_1_MTL),
    "level_2": make_landsat_writer(name_format=f"{LEVEL_2_NAME}_SR_B{{}}.TIF", unit=LEVEL_2),
    **{
        f"collection_1_{kind}": make_landsat_writer(
            name_format=f"{LEVEL_1_NAME}_{kind}_band{{}}.tif",
            unit=SCALED_SIGNED,
            extra_files=LEVEL_1_MTL | {f"{LEVEL_1_NAME}_{layer}.tif": None for layer in COLLECTION_1_LAYERS},
        )
        for kind in ("sr", "toa")
    },
    "zero_padded": make_landsat_writer(name_format="B{:02}.tif", unit=SCALED),
    "browser_8_bit": make_landsat_writer(**make_browser_options("Landsat_8-9_L2", "B{:02}", FULL_8_BIT)),
    "browser_16_bit": make_landsat_writer(**make_browser_options("Landsat_8-9_L1", "B{:02}", FULL_16_BIT)),
    "browser_float_tm": make_landsat_writer(
        **make_browser_options("Landsat_4-5_TM_L2", "B{:02}", FLOAT), wavelengths=TM_WAVELENGTHS
    ),
    "hls": make_landsat_writer(**make_hls_options("L30", "B{:02}")),
    "earth_engine_level_2": make_landsat_writer(write_stack, label_format="SR_B{}", unit=LEVEL_2),
    "earth_engine_toa": make_landsat_writer(write_stack, label_format="B{}", unit=FLOAT),
    "earth_engine_tm": make_landsat_writer(
        write_stack, label_format="SR_B{}", unit=LEVEL_2, wavelengths=TM_WAVELENGTHS
    ),
    "stac_mtl": make_landsat_writer(write_stac_item, **LEVEL_1_OPTIONS, properties={}, extra_files=LEVEL_1_MTL),
    **{
        f"stac_{quantity}_scale": make_landsat_writer(
            write_stac_item,
            **LEVEL_1_OPTIONS,
            properties={"view:sun_elevation": SUN_ELEVATION},
            band_fields={"scale": scale, "offset": offset},
        )
        for quantity, scale, offset in (("reflectance", 2e-5, -0.1), ("radiance", 0.0098, -49))
    },
}
LANDSAT_WRITERS["collection_1_tar"] = partial(
    write_archive, write_product=LANDSAT_WRITERS["collection_1_sr"], name=LEVEL_1_NAME, archive_format="gztar"
)


def write_single_scene(write, directory, seed):
    """Return the STAC item that `write` returns, or else the only scene that it writes."""
    (source,) = [item] if (item := write(directory, seed)) else list_scenes(directory)
    return source


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("encoding", SENTINEL2_WRITERS)
def test_sentinel2_encoding_gives_same_ships(tmp_path_factory, encoding, seed):
    directory = tmp_path_factory.mktemp("scene")
    source = write_single_scene(SENTINEL2_WRITERS[encoding], directory / "encoded", seed)
    write_reference = make_sentinel2_writer(write_stack, label_format="{}", unit=FLOAT)
    assert_same_ships(source, write_single_scene(write_reference, directory / "reference", seed), seed, 10)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("encoding", LANDSAT_WRITERS)
def test_landsat_encoding_gives_same_ships(tmp_path_factory, encoding, seed):
    directory = tmp_path_factory.mktemp("scene")
    source = write_single_scene(LANDSAT_WRITERS[encoding], directory / "encoded", seed)
    write_reference = make_landsat_writer(name_format=f"{LEVEL_2_NAME}_B{{}}.TIF", unit=FLOAT)
    assert_same_ships(source, write_single_scene(write_reference, directory / "reference", seed), seed, 30)


@pytest.mark.parametrize("seed", SEEDS)
def test_hls_sentinel2_at_native_gsd_gives_all_ships(tmp_path, seed):
    write_hls = make_sentinel2_writer(**make_hls_options("S30", "{}"), gsd=30)
    result = detect_scene(write_single_scene(write_hls, tmp_path, seed))
    boxes = result.detections.boxes
    assert (result.scene.sensor, len(boxes)) == ("sentinel2", 4)
    for center in make_ship_coverage(seed, 30)[1]:
        assert ((boxes[:, :2] < center) & (center < boxes[:, 2:])).all(axis=1).any()
