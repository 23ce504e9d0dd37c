"""The keys of `kcpnet detect`'s results that make them usable as labels: the scene, and the area that was searched."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import shapely

from ...errors import KCPNetError
from ...imagery.geo.georeference import Georeference
from ...imagery.geo.wgs84 import from_geojson_multipolygon
from .labels import ImageRecord, ParsedDataset
from .text import read_label_json


def _read_result_key(label_file: Path, key: str) -> Any:
    """Return a top-level value of a result, or None. If a GIS dropped the keys, the scene's JSON file has them."""
    for path in (label_file, label_file.with_suffix(".json")):
        with suppress(OSError, ValueError, KCPNetError):
            content = read_label_json(path)
            if isinstance(content, dict) and content.get("detector") == "kcpnet":
                return content.get(key)
    return None


def is_result_file(label_file: Path) -> bool:
    """Return whether `kcpnet detect` wrote the GeoJSON file, which may have been edited since."""
    return _read_result_key(label_file, "image") is not None


def find_result_scene(label_file: Path) -> Path | None:
    """Return the local scene that the `image` key of a result names, or None if there is none."""
    return find_local_scene(_read_result_key(label_file, "image"), label_file)


def find_local_scene(reference: object, label_file: Path) -> Path | None:
    """Return the local scene that the `image` value `reference` names, or None if there is none.

    A relative path is tried in each parent directory of `label_file`, and then in the working directory.
    """
    if not isinstance(reference, str) or not reference or "://" in reference:
        return None
    for directory in (*label_file.absolute().parents, Path.cwd()):
        path = directory / reference
        with suppress(OSError, ValueError):
            if path.exists() or ("*" in path.name and any(path.parent.glob(path.name))):
                return path
    return None


def pair_result_file(label_file: Path, pairs: dict[Path, Path], parsed: ParsedDataset) -> None:
    """Pair a result with the scene that it names.

    Args:
        label_file: a result that has no scene of the same name in its dataset.
        pairs: the label file of each scene. It receives the new pair.
        parsed: receives an error if the scene is missing, or has another label file.
    """
    scene_path = find_result_scene(label_file)
    if scene_path is None:
        reference = _read_result_key(label_file, "image")
        message = f"its scene {reference} is not a local file; correct its `image` key, or put the scene beside it"
        parsed.add_error(label_file, message)
    elif other_file := next((file for path, file in pairs.items() if path.resolve() == scene_path.resolve()), None):
        parsed.add_error(label_file, f"{other_file} labels the same scene; move one out of the dataset")
    else:
        pairs[scene_path] = label_file


def read_labeled_area(image: ImageRecord, georeference: Georeference) -> shapely.Geometry | None:
    """Return the `searched_area` of a result in pixels, or None if the whole scene was searched.

    The area is extended around each of `image.labels`, which may cross its boundary or have been added outside it.
    """
    assert image.label_file
    searched_area = _read_result_key(image.label_file, "searched_area")
    if searched_area is None or _read_result_key(image.label_file, "is_restricted") is False:
        return None
    return project_labeled_area(
        from_geojson_multipolygon(searched_area), georeference, [label.xyxy for label in image.labels]
    )


def project_labeled_area(
    searched_area: shapely.Geometry, georeference: Georeference, boxes: Iterable[Sequence[float]]
) -> shapely.Geometry:
    """Convert a WGS84 `searched_area` to pixels, and extend it around each (x0, y0, x1, y1) of `boxes`."""
    polygons = [part.buffer(0) for part in shapely.get_parts(shapely.transform(searched_area, georeference.to_pixels))]
    for x0, y0, x1, y1 in boxes:
        margin = max(x1 - x0, y1 - y0) / 4
        polygons.append(shapely.box(x0 - margin, y0 - margin, x1 + margin, y1 + margin))
    return shapely.union_all(polygons)
