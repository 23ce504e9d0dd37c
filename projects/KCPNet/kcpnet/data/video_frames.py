"""Recognize the image files that are frames of one video, by their names or else by their content."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..errors import KCPNetError
from ..imagery.io.image_header import open_image

_VIDEO_EXTENSION = r"[._-](?:mp4|m4v|mov|avi|mkv|webm|wmv|flv|mpe?g|mts|m2ts)"
_VIDEO_WORD = r"(?<![a-z])(?:video|vid|clip|seq|sequence|movie|mvi|youtube)(?![a-z])"
_FRAME_WORD = r"(?:frame|(?<![a-z])frm)s?[ _-]?"
# Names that only frames have, in order of precedence.
_FRAME_NAME_PATTERNS = tuple(
    map(
        re.compile,
        (
            # Roboflow's bay_mp4-12, VoTT's bay.mp4#t=1.5, and bay.mp4_frame_12.
            rf"(?P<video>.+{_VIDEO_EXTENSION})[ ._#-]+(?:t=|{_FRAME_WORD})?(?P<index>\d+(?:\.\d+)?).*",
            # The video's name follows the index, as in frame12_bay. A time, as in frame12_t0.4s, is not a name.
            rf"{_FRAME_WORD}(?P<index>\d+)[ _-]+(?P<video>[a-z]{{3}}.*)",
            # bay_frame_000012, and CVAT's frame_000012.
            rf"(?P<video>.*?)[ ._-]*{_FRAME_WORD}(?P<index>\d+).*",
            # clip3_0012 and Roboflow's youtube-12. In clip_3, the number may identify the clip.
            rf"(?P<video>.*{_VIDEO_WORD}.*?[a-z\d]|youtube)[ ._-]+(?P<index>\d+)",
        ),
    )
)
_NUMBERED_NAME = re.compile(r"(?P<video>.*?)(?P<index>\d+)\)?")
_VIDEO_DIRECTORY = re.compile(rf"{_VIDEO_WORD}[ _-]?\d|{_VIDEO_EXTENSION}$")
# These directories do not identify a video, as in MOT's bay/img1/ and CVAT's bay/obj_train_data/.
_GENERIC_DIRECTORY = re.compile(r"img1?|imgs|images|jpegimages|frames|data|default|obj_\w+_data|train|val|test")
_COMPARED_PAIR_COUNT = 5
_THUMBNAIL_SIZE = 32
_MIN_FRAME_CORRELATION = 0.5  # One pair in 300 reaches this among ISDD's images, and among side views of ships.


class VideoFrame(NamedTuple):
    """The position of an image in a video.

    Attributes:
        video_name: identifies the video, and does not change when the dataset is moved.
        frame_index: the frame's number or time.
    """

    video_name: str
    frame_index: float


def _get_directory_name(path: Path, root: Path) -> str:
    """Return the directory of `path` relative to `root`, without the components that many videos share."""
    parts = path.parent.relative_to(root).parts if path.is_relative_to(root) else path.parent.parts[-2:]
    return "/".join(part for part in map(str.lower, parts) if not _GENERIC_DIRECTORY.fullmatch(part))


def _read_thumbnail(path: Path) -> np.ndarray:
    """Return a flat unit vector of the image's structure, or zeros if it has none or Pillow cannot read it."""
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    try:
        with path.open("rb") as file, open_image(file, ["JPEG", "PNG", "BMP", "WEBP"]) as image:
            image.draft("L", size)
            thumbnail = np.array(image.convert("F").resize(size, Image.Resampling.BOX))
    except (KCPNetError, OSError, SyntaxError, ValueError):
        return np.zeros(_THUMBNAIL_SIZE**2)
    # Unrelated photos share a horizon and a brightness gradient.
    thumbnail -= thumbnail.mean(axis=1, keepdims=True)
    thumbnail -= thumbnail.mean(axis=0, keepdims=True)
    return thumbnail.ravel() / max(np.linalg.norm(thumbnail), 1.0)


def _has_similar_neighbors(paths: list[Path]) -> bool:
    """Return whether most of a sample of consecutive images in `paths` are near-duplicates."""
    pair_count = min(_COMPARED_PAIR_COUNT, len(paths) - 1)
    similar_count = dissimilar_count = 0
    for index in np.linspace(0, len(paths) - 2, pair_count).round().astype(int):
        if _read_thumbnail(paths[index]) @ _read_thumbnail(paths[index + 1]) >= _MIN_FRAME_CORRELATION:
            similar_count += 1
        else:
            dissimilar_count += 1
        if 2 * dissimilar_count >= pair_count or 2 * similar_count > pair_count:
            break
    return similar_count > dissimilar_count


def find_video_frames(names: Mapping[Path, str], root: Path, chip_paths: Container[Path]) -> dict[Path, VideoFrame]:
    """Find the files that are video frames.

    A name such as bay_0012 can be that of a frame or of a photo, so a few consecutive images of each such series are
    decoded and compared.

    Args:
        names: the lowercase stem of each image file, without the suffix of an augmented copy.
        root: the dataset's directory.
        chip_paths: the files that are named like chips of a scene. They are frames only if their names say so.
    """
    frames = {}
    numbered_series: dict[str, dict[Path, VideoFrame]] = defaultdict(dict)
    directory_names: dict[Path, str] = {}
    for path, name in names.items():
        if path.parent not in directory_names:
            directory_names[path.parent] = _get_directory_name(path, root)
        directory_name = directory_names[path.parent]
        if match := next(filter(None, (pattern.fullmatch(name) for pattern in _FRAME_NAME_PATTERNS)), None):
            frames[path] = VideoFrame(match["video"] or f"{directory_name}/", float(match["index"]))
        elif path not in chip_paths and (match := _NUMBERED_NAME.fullmatch(name)):
            frame = VideoFrame(f"{directory_name}/{match['video']}", float(match["index"]))
            if _VIDEO_DIRECTORY.search(directory_name):
                frames[path] = frame
            else:
                numbered_series[frame.video_name][path] = frame
    for series in numbered_series.values():
        paths_by_index = {frame.frame_index: path for path, frame in series.items()}  # One copy of each image.
        if _has_similar_neighbors([paths_by_index[index] for index in sorted(paths_by_index)]):
            frames |= series
    return frames
