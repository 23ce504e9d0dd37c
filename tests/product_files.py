"""Small synthetic satellite products with their providers' directory structure and metadata."""

import json
import shutil
import zipfile

import cv2
import numpy as np
from rasters import make_utm_grid, write_raster

from kcpnet.imagery.geo.sea_level import compute_geoid_heights

SHIP_SLICES = np.s_[40:46, 60:90]
SENTINEL2_NAME = "S2B_MSIL2A_20230821T101559_N0509_R065_T33SUB_20230821T132000"
SENTINEL1_NAME = "S1A_IW_GRDH_1SDV_20220612T173329_20220612T173354_043633_05359A_EA25"
SENTINEL1_STEM_FORMAT = "s1a-iw-grd-{}-20220612t173329-20220612t173354-043633-05359a-00{}"


def assert_levels_close(image, expected, tolerance=1):
    """Assert that a uint8 image equals unrounded, unclipped `expected` levels to within `tolerance`."""
    assert image.shape == expected.shape
    assert np.abs(image - expected.clip(0, 255)).max() <= tolerance


def write_text(path, text):
    """Write a text file, creating its directory if necessary, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def zip_product(root, compression):
    """Replace a product directory by a zip archive that includes macOS metadata, and return the archive's path."""
    archive_path = root.with_name(f"{root.name}.zip")
    with zipfile.ZipFile(archive_path, "w", compression) as archive:
        for path in root.rglob("*"):
            archive.write(path, path.relative_to(root.parent))
        archive.writestr(f"__MACOSX/{root.name}/._manifest.safe", "")
    shutil.rmtree(root)
    return archive_path


def make_reflectance(band):
    """Return the (120, 180) reflectance of sea with one ship. Each Sentinel-2 `band` has a different level."""
    sea_reflectance = {"B02": 0.05, "B03": 0.04, "B04": 0.03, "B08": 0.02, "B11": 0.01}[band]
    values = np.random.default_rng(int(band[1:])).normal(sea_reflectance, 0.0003, (120, 180))
    values[SHIP_SLICES] = 8 * sea_reflectance
    return values


def make_sentinel2_band(band, offset=0):
    """Return the uint16 digital numbers of `band` at its native resolution, and the options of its grid."""
    values = make_reflectance(band)
    if band == "B11":
        values = cv2.resize(values, (90, 60), interpolation=cv2.INTER_AREA)
    return (values * 10_000 + offset).round().astype(np.uint16), make_utm_grid(20 if band == "B11" else 10)


def write_sentinel2(directory, level="2A", offset=1000):
    """Write a Sentinel-2 SAFE product that includes masks and previews, and return its root directory.

    Args:
        directory: the parent directory.
        level: the processing level, "1C" or "2A".
        offset: the value that is added to the digital numbers and declared in the metadata.
    """
    root = directory / f"{SENTINEL2_NAME.replace('2A', level)}.SAFE"
    granule = root / f"GRANULE/L{level}_T33SUB_A033729_20230821T101600"
    prefix = "T33SUB_20230821T101559"
    for band in ("B02", "B04", "B08", "B11"):
        values, grid = make_sentinel2_band(band, offset)
        resolution = f"{grid['transform'].a:.0f}m"
        name = f"R{resolution}/{prefix}_{band}_{resolution}" if level == "2A" else f"{prefix}_{band}"
        write_raster(granule / f"IMG_DATA/{name}.jp2", values, **grid)
    ignored_names = [f"IMG_DATA/{prefix}_TCI", "QI_DATA/MSK_DETFOO_B04", f"QI_DATA/{prefix}_PVI"]
    if level == "2A":
        ignored_names.append(f"IMG_DATA/R20m/{prefix}_B04_20m")
    for name in ignored_names:
        write_raster(granule / f"{name}.jp2", np.full((60, 90), 9, np.uint8), **make_utm_grid(20))
    offset_tag = "BOA_ADD_OFFSET" if level == "2A" else "RADIO_ADD_OFFSET"
    offsets = "".join(f'<{offset_tag} band_id="{band_id}">{-offset}</{offset_tag}>' for band_id in range(13))
    quantification = _to_xml({"BOA_QUANTIFICATION_VALUE" if level == "2A" else "QUANTIFICATION_VALUE": 10_000})
    write_text(root / f"MTD_MSIL{level}.xml", f"<Product>{quantification}{offsets if offset else ''}</Product>")
    write_text(granule / "MTD_TL.xml", "<Tile><SENSING_TIME>2023-08-21T10:20:45.5Z</SENSING_TIME></Tile>")
    write_text(root / "manifest.safe", "<XFDU/>")
    return root


def make_backscatter(sea_db, looks=4.4, shape=(240, 300)):
    """Return the sigma nought, in linear power, of speckled sea with one ship."""
    values = np.random.default_rng(0).gamma(looks, 10 ** (sea_db / 10) / looks, shape)
    values[SHIP_SLICES] *= 25
    return values


def get_radar_lonlat(column, row, origin_longitude=2.0):
    """Return the longitude and the latitude of a pixel's center in a rotated, curved swath."""
    longitude = (origin_longitude + 1.4e-4 * column - 3e-5 * row + 180) % 360 - 180
    return longitude, 51 + 9e-5 * row + 2e-5 * column + 2e-9 * column**2


def write_sentinel1(directory, polarizations=("vv", "vh"), origin_longitude=2.0, terrain_height=0.0):
    """Write a Sentinel-1 GRD product whose gain varies across the swath, and return its root directory.

    Args:
        directory: the parent directory.
        polarizations: the lowercase polarizations.
        origin_longitude: the longitude of the first pixel.
        terrain_height: the height in meters of the last column of grid points. All others are at sea level.
    """
    root = directory / f"{SENTINEL1_NAME}.SAFE"
    grid_points = ""
    for row, column in np.reshape(np.meshgrid([0, 120, 239], [0, 100, 200, 299]), (2, -1)).T:
        height = terrain_height if column == 299 else 0.0
        # At 45° incidence, terrain is displaced toward the radar by its height.
        longitude, latitude = get_radar_lonlat(column + height / 10, row, origin_longitude)
        height += compute_geoid_heights(np.array([[longitude, latitude]]))[0]
        fields = {"line": row, "pixel": column, "latitude": latitude, "longitude": longitude, "height": height}
        grid_points += _to_xml({"geolocationGridPoint": fields | {"incidenceAngle": 45}})
    geometry = {"rangePixelSpacing": 10, "azimuthPixelSpacing": 10, "numberOfSamples": 300, "numberOfLines": 240}
    annotation = f"<product>{_to_xml({'imageInformation': geometry})}{grid_points}</product>"
    header = _to_xml({"adsHeader": {"startTime": "2022-06-12T17:33:29.384150"}})
    vector = _to_xml({"calibrationVector": {"pixel": "0 299", "sigmaNought": "900 500"}})
    calibration = f"<calibration>{header}{vector * 2}</calibration>"
    for number, polarization in enumerate(polarizations, 1):
        stem = SENTINEL1_STEM_FORMAT.format(polarization, number)
        power = make_backscatter(-24 if polarization in ("vh", "hv") else -16)
        digital_numbers = np.sqrt(power) * np.linspace(900, 500, 300)
        write_raster(root / f"measurement/{stem}.tiff", digital_numbers.round().astype(np.uint16))
        write_text(root / f"annotation/calibration/calibration-{stem}.xml", calibration)
        write_text(root / f"annotation/{stem}.xml", annotation)
    write_text(root / "manifest.safe", "<XFDU/>")
    (root / "preview").mkdir()
    cv2.imwrite(root / "preview/quick-look.png", np.zeros((9, 9), np.uint8))
    return root


def write_landsat(directory, satellite=9, level=1, metadata_format="txt", sun_elevation=30.0):
    """Write a Landsat product whose default bands are B11, B08 and B04 of `make_reflectance`, and return its name.

    Args:
        directory: the directory of the product's files.
        satellite: the satellite's number.
        level: the processing level, 1 or 2. In Level 1, each band has its own gain.
        metadata_format: "txt", "xml" or "json", or None to omit the MTL file.
        sun_elevation: the declared elevation in degrees. The pixel values always assume 30°.
    """
    sensor_code = {7: "E", 8: "C", 9: "C"}.get(satellite, "T")
    name = f"L{sensor_code}0{satellite}_{'L2SP' if level == 2 else 'L1TP'}_204033_20210525_20210529_02_T1"
    band_numbers = (7, 5, 4) if satellite > 7 else (7, 4, 3)
    coefficients = {}
    for number, band in zip(band_numbers, ("B11", "B08", "B04"), strict=True):
        if level == 2:
            gain, offset, dtype = 2.75e-5, -0.2, np.uint16
        elif satellite < 8:
            gain, offset, dtype = number * 2e-4, -0.004, np.uint8
        else:
            gain, offset, dtype = number * 4e-6, -0.1, np.uint16
        digital_numbers = (make_reflectance(band) * (0.5 if level == 1 else 1) - offset) / gain
        label = f"SR_B{number}" if level == 2 else f"B{number}"
        write_raster(directory / f"{name}_{label}.TIF", digital_numbers.round().astype(dtype), **make_utm_grid(30))
        coefficients |= {f"REFLECTANCE_MULT_BAND_{number}": gain, f"REFLECTANCE_ADD_BAND_{number}": offset}
    write_raster(directory / f"{name}_QA_PIXEL.TIF", np.ones((120, 180), np.uint16), **make_utm_grid(30))
    cv2.imwrite(directory / f"{name}_thumb_large.jpeg", np.zeros((9, 9), np.uint8))

    groups = {
        "IMAGE_ATTRIBUTES": {
            "SPACECRAFT_ID": f"LANDSAT_{satellite}",
            "SUN_ELEVATION": sun_elevation,
            "DATE_ACQUIRED": "2021-05-25",
            "SCENE_CENTER_TIME": "11:14:12.4150250Z",
        }
    }
    if level == 2:
        groups["LEVEL2_SURFACE_REFLECTANCE_PARAMETERS"] = coefficients
    # In Level 2, the Level 1 group repeats the keys with values that must be ignored.
    groups["LEVEL1_RADIOMETRIC_RESCALING"] = dict.fromkeys(coefficients, 9) if level == 2 else coefficients
    if metadata_format:
        write_text(directory / f"{name}_MTL.{metadata_format}", _format_mtl(groups, metadata_format))
    return name


def _format_mtl(groups, metadata_format):
    if metadata_format == "xml":
        return _to_xml({"FILE": groups})
    if metadata_format == "json":
        return json.dumps({"LANDSAT_METADATA_FILE": groups})
    lines = []
    for group, fields in groups.items():
        lines += [f"GROUP = {group}", *(f'{key} = "{value}"' for key, value in fields.items()), f"END_GROUP = {group}"]
    return "\r\n  ".join(lines)


def _to_xml(fields):
    """Format a possibly nested dictionary as XML elements."""
    return "".join(
        f"<{key}>{_to_xml(value) if isinstance(value, dict) else value}</{key}>" for key, value in fields.items()
    )
