"""`kcpnet defog`."""

from argparse import Namespace
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from ...imagery.defogging import Defogger, defog
from ...imagery.images import check_pixel_count, convert_format, open_scene
from ...imagery.io.geotiff_writer import encode_geotiff
from ...imagery.io.image_header import MAX_PIXELS
from ...imagery.radiometry.nodata import is_all_valid
from ...imagery.reading import Reading
from ...imagery.scene import RasterScene, Scene
from ...results.output_paths import StemAllocator, StemOwnership, capture_error, list_inputs
from ...utils.files import open_output, write_output
from ..batch import iter_successful_results

_IMAGE_SUFFIX = ".defogged.png"
_GEOTIFF_SUFFIX = ".defogged.tif"
_VIDEO_SUFFIX = ".defogged.mp4"
_IMAGE_OWNERSHIP = StemOwnership((_IMAGE_SUFFIX, _GEOTIFF_SUFFIX), ".defog")
_VIDEO_OWNERSHIP = StemOwnership((_VIDEO_SUFFIX,), ".defog-video")


def _defog_image(source: str | Path, output_stem: Path, read_options: Reading) -> Path:
    with open_scene(source, read_options) as scene:
        check_pixel_count(scene.name, scene, MAX_PIXELS)
        image, valid = scene.read()
    if not is_all_valid(valid):
        image = image.copy()
        image[~valid] = 0  # `defog` ignores black pixels, whereas the level of nodata would count as a haze-free one.
    image = defog(image)
    if scene.georeference:
        geotiff = encode_geotiff(image, scene.georeference, valid, _select_nodata_value(scene, valid))
        return write_output(Path(f"{output_stem}{_GEOTIFF_SUFFIX}"), geotiff)
    _, content = cv2.imencode(".png", convert_format(image, "BGR" if image.ndim == 3 else "L"))
    return write_output(Path(f"{output_stem}{_IMAGE_SUFFIX}"), content.tobytes())


def _select_nodata_value(scene: Scene, valid: np.ndarray) -> int | None:
    """Return the nodata value of an 8-bit source. Deeper sources are rescaled, so theirs becomes 0."""
    nodata = scene.raster.nodata[scene.bands[0] - 1] if isinstance(scene, RasterScene) else None
    if scene.is_8_bit:
        return int(nodata) if nodata is not None and nodata in range(256) else None
    return None if nodata is None and valid.all() else 0


def _defog_video(source: Path, output_stem: Path) -> Path:
    from ...imagery.io.video import VideoWriter, open_video  # noqa: PLC0415 - Only video needs PyAV and FFmpeg.

    output_path = Path(f"{output_stem}{_VIDEO_SUFFIX}")
    with open_video(source) as video, open_output(output_path) as file, VideoWriter(file, video) as writer:
        defogger = Defogger(float(video.frame_rate))
        for frame in video:
            writer.write(frame._replace(pixels=defogger(frame.pixels)))
    return output_path


def run_command(args: Namespace) -> int:
    """Dehaze every input. The exit status is 1 if any of them failed."""
    listing = list_inputs(args.inputs, args.out, _IMAGE_OWNERSHIP.suffixes + _VIDEO_OWNERSHIP.suffixes)
    args.out.mkdir(parents=True, exist_ok=True)
    allocator = StemAllocator(listing)
    image_stems = _IMAGE_OWNERSHIP.assign_stems(listing.scene_stems, allocator)
    video_stems = _VIDEO_OWNERSHIP.assign_stems(listing.video_stems, allocator)
    allocator.log_user_files()
    read_options = Reading(args.bands, "photograph", args.sensor)
    results = chain(
        listing.failures.values(),
        (capture_error(path, partial(_defog_image, path, stem, read_options)) for path, stem in image_stems.items()),
        (capture_error(path, partial(_defog_video, path, stem)) for path, stem in video_stems.items()),
    )
    input_count = len(listing.failures) + len(image_stems) + len(video_stems)
    try:
        paths = list(iter_successful_results("defog", results, input_count, "Files"))
    finally:
        _IMAGE_OWNERSHIP.release_unused_claims(image_stems.values())
        _VIDEO_OWNERSHIP.release_unused_claims(video_stems.values())
    print(f"{len(paths)} {'files' if video_stems else 'images'} written to {args.out}")
    return int(len(paths) < input_count)
