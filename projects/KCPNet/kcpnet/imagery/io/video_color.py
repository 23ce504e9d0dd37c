"""The color tags of a video, and the conversion between its frames and 8-bit RGB with a standard dynamic range."""

from functools import cache
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

# Code points of ITU-T H.273, which FFmpeg uses.
_BT709, _UNSPECIFIED, _PQ, _HLG = 1, 2, 16, 18
# The name of each YUV matrix in PyAV. FFmpeg decodes an unspecified matrix as BT.601.
_MATRIX_NAMES = {
    _BT709: "ITU709",
    _UNSPECIFIED: "ITU601",
    4: "FCC",
    5: "ITU601",
    6: "ITU601",
    7: "SMPTE240M",
    9: "BT2020",
}
_LIMITED_RANGE = 1

_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408.
_PEAK_NITS = 1000  # The nominal peak of HLG, which becomes level 255. Brighter PQ highlights are clipped.
_KNEE = 0.5  # The fraction of reference white above which highlights are compressed.
_DISPLAY_GAMMA = 2.4  # ITU-R BT.1886.
_HDR_SIGNALS = np.linspace(0, 1, 2**16)


class ColorTags(NamedTuple):
    """How a video's samples represent color. The fields are named and coded as in FFmpeg."""

    colorspace: int
    color_range: int
    color_primaries: int
    color_trc: int

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> "ColorTags":
        """Return the tags with which `frame` can be encoded as YUV. An RGB frame gets the BT.709 matrix."""
        tags = cls(*(int(getattr(frame, name)) for name in cls._fields))
        if frame.format.is_rgb or frame.format.has_palette or tags.colorspace not in _MATRIX_NAMES:
            return tags._replace(colorspace=_BT709, color_range=_LIMITED_RANGE)
        return tags

    @property
    def is_hdr(self) -> bool:
        """Whether the transfer function is HLG or PQ."""
        return self.color_trc in (_HLG, _PQ)

    @property
    def pixel_format(self) -> str:
        """The output pixel format. HDR needs 10 bits to avoid banding."""
        return "yuv420p10le" if self.is_hdr else "yuv420p"


def convert_to_rgb(frame: av.VideoFrame, width: int, reformatter: VideoReformatter) -> np.ndarray:
    """Return `frame` as uint8 (H, `width`, 3) RGB in its own primaries. HDR is tone-mapped."""
    tags = ColorTags.from_frame(frame)
    rgb = reformatter.reformat(frame, width, frame.height, "rgb48le" if tags.is_hdr else "rgb24", threads=1)
    pixels: Any = rgb.to_ndarray()
    return _build_tone_luts(tags.color_trc)[0].take(pixels) if tags.is_hdr else pixels


def convert_to_yuv(pixels: np.ndarray, tags: ColorTags, reformatter: VideoReformatter) -> av.VideoFrame:
    """Invert `convert_to_rgb`: return uint8 (H, W, 3) `pixels` as a frame in `tags.pixel_format`."""
    if tags.is_hdr:
        signals: Any = cv2.LUT(pixels, _build_tone_luts(tags.color_trc)[1])
        rgb = av.VideoFrame.from_ndarray(signals, "rgb48le")
    else:
        rgb = av.VideoFrame.from_numpy_buffer(np.asarray(pixels, np.uint8), "rgb24")
    yuv = reformatter.reformat(
        rgb,
        format=tags.pixel_format,
        dst_colorspace=_MATRIX_NAMES[tags.colorspace],
        dst_color_range=tags.color_range or _LIMITED_RANGE,
        threads=1,
    )
    for name, value in tags._asdict().items():
        setattr(yuv, name, value)
    return yuv


@cache
def _build_tone_luts(color_trc: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (65536,) lookup table from 16-bit HDR signals to 8-bit levels, and its (256,) inverse."""
    light = _compute_display_nits(_HDR_SIGNALS, color_trc) / _REFERENCE_WHITE_NITS
    excess, max_excess = (
        np.maximum(value - _KNEE, 0) / (1 - _KNEE) for value in (light, _PEAK_NITS / _REFERENCE_WHITE_NITS)
    )
    compressed = excess * (1 + excess / max_excess**2) / (1 + excess)  # The extended Reinhard curve.
    levels = 255 * (np.minimum(light, _KNEE) + (1 - _KNEE) * compressed) ** (1 / _DISPLAY_GAMMA)
    signals = np.interp(np.arange(256), levels, np.arange(len(levels)))
    return levels.round().clip(max=255).astype(np.uint8), signals.round().astype(np.uint16)


def _compute_display_nits(signals: np.ndarray, color_trc: int) -> np.ndarray:
    """Apply the transfer function of ITU-R BT.2100 to signals in [0, 1]. HLG's system gamma is applied per channel."""
    if color_trc == _PQ:
        power = signals ** (1 / 78.84375)
        return 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    highlights = (np.exp((signals - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return _PEAK_NITS * np.where(signals <= 0.5, signals**2 / 3, highlights) ** 1.2
