"""Reading and writing videos frame by frame with PyAV."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from ...errors import ImageryError, wrap_errors
from ...utils.progress import create_progress_bar
from .video_color import ColorTags, convert_to_rgb, convert_to_yuv

logger = logging.getLogger(__name__)

# FFmpeg detects the format from the content, and its playlist formats would open other files and URLs.
_DEMUXER_OPTIONS = {"format_whitelist": "asf,avi,flv,matroska,mov,mpeg,mpegts,mpegvideo,ogg"}
_ENCODER_OPTIONS = {"preset": "superfast", "crf": "21"}
_MAX_FRAME_PIXELS = 8192 * 4352  # The H.264 limit.
_TIME_BASE_SECONDS = Fraction(1, 90_000)
_DEFAULT_FRAME_RATE = Fraction(25)
_DURATION_TOLERANCE_SECONDS = 0.25  # An intact file may be this much shorter than its declared duration.
_MP4_AUDIO_CODECS = ("aac", "ac3", "alac", "eac3", "flac", "mp2", "mp3", "opus")


class Frame(NamedTuple):
    """A decoded video frame.

    Attributes:
        pixels: uint8 (H, W, 3) RGB, with the display matrix and the sample aspect ratio applied. HDR is tone-mapped.
        time: the presentation time in seconds from the start of the video.
    """

    pixels: np.ndarray
    time: float


class Video:
    """An open video; see `open_video`. Iterating yields each `Frame` once, and raises `ImageryError` at any damage.

    The exception is an incomplete last frame, as an interrupted recording leaves, which is skipped with a warning.

    Attributes:
        path: the video's path.
        frame_rate: the average number of frames per second.
        start_time: the first timestamp in seconds.
        audio_stream: the first audio stream, or None.
        audio_callback: if set, it is called with each packet of `audio_stream` during iteration.
        color_tags: those of the first frame, or None until it has been read.
    """

    def __init__(self, path: Path, container: Any) -> None:
        self.path, self._container = path, container
        cover_art = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if cover_art not in stream.disposition]
        if not streams:
            raise ImageryError(f"{path} has no video stream")
        self._stream = streams[0]
        codec = self._stream.codec_context
        codec.thread_type = "SLICE"  # Frame threading loses the corruption flags.
        if codec.width * codec.height > _MAX_FRAME_PIXELS:
            raise ImageryError(f"{path}: its frames exceed the limit of {_MAX_FRAME_PIXELS:,} pixels")
        self.frame_rate: Fraction = self._stream.average_rate or self._stream.guessed_rate or _DEFAULT_FRAME_RATE
        self.start_time = (container.start_time or 0) / av.time_base
        self.audio_stream = next(iter(container.streams.audio), None)
        self.audio_callback: Callable[[av.Packet], None] | None = None
        self.color_tags: ColorTags | None = None

    def __iter__(self) -> Iterator[Frame]:
        reformatter, shape, time = VideoReformatter(), None, None
        aspect_ratio = self._stream.sample_aspect_ratio or 1
        with (
            wrap_errors(f"{self.path} is damaged", ImageryError),
            create_progress_bar(self.path.name, total=self._stream.frames or None) as progress_bar,
        ):
            for frame in self._decode_frames():
                self.color_tags = self.color_tags or ColorTags.from_frame(frame)
                rgb = convert_to_rgb(frame, round(frame.width * aspect_ratio), reformatter)
                pixels = _apply_display_matrix(rgb, frame)
                shape = shape or pixels.shape
                if pixels.shape != shape:  # The resolution may change mid-stream.
                    pixels = cv2.resize(pixels, shape[1::-1])
                timestamp = max((frame.time or 0) - self.start_time, 0)
                # Timestamps may be missing, or restart where recordings were concatenated.
                if time is None or timestamp > time + _TIME_BASE_SECONDS:
                    time = timestamp
                else:
                    time += 1 / self.frame_rate
                yield Frame(pixels, float(time))
                progress_bar.update()
        if time is None:
            raise ImageryError(f"{self.path} has no decodable frame")

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        packet, packet_count = None, 0
        for next_packet in self._demux_packets():  # One packet of lookahead identifies the last one.
            if packet is not None:
                frames = packet.decode()
                if self._is_corrupt(packet) or any(frame.is_corrupt for frame in frames):
                    raise self._make_damage_error(packet)
                yield from frames
            packet, packet_count = next_packet, packet_count + 1
        if packet is not None:
            yield from self._decode_last_packet(packet, packet_count)

    def _decode_last_packet(self, packet: av.Packet, packet_count: int) -> list[av.VideoFrame]:
        """Return the frame of `packet` unless it is incomplete, and the frames that the decoder has delayed."""
        frames, is_incomplete = [], self._is_corrupt(packet)
        try:
            frames += [] if is_incomplete else packet.decode()
        except av.InvalidDataError:
            is_incomplete = True
        frames += self._stream.codec_context.decode(None)
        corrupt_timestamps = [frame.pts for frame in frames if frame.is_corrupt]
        if corrupt_timestamps and (is_incomplete or corrupt_timestamps != [packet.pts]):
            raise self._make_damage_error(packet)
        if is_incomplete or corrupt_timestamps:
            if packet_count < self._stream.frames:  # The header declares further frames.
                raise self._make_damage_error(packet)
            self._warn_incomplete_frame()
        for frame in frames:
            frame.time_base = self._stream.time_base  # Flushing does not set it.
        return [frame for frame in frames if not frame.is_corrupt]

    def _warn_incomplete_frame(self) -> None:
        logger.warning(f"{self.path} is truncated: its last frame is incomplete and is skipped")

    def _is_corrupt(self, packet: av.Packet) -> bool:
        # A transport stream flags a packet wherever two recordings were concatenated.
        return packet.is_corrupt and self._container.format.name != "mpegts"

    def _make_damage_error(self, packet: av.Packet) -> ImageryError:
        time = max(float((packet.pts or packet.dts or 0) * self._stream.time_base) - self.start_time, 0)
        return ImageryError(f"{self.path} is damaged at about {time:.1f} s")

    def _demux_packets(self) -> Iterator[av.Packet]:
        """Yield the nonempty video packets, pass on the audio, and then check that the file is complete."""
        end_time, missing_count = self.start_time, len(self._stream.index_entries)
        for packet in self._container.demux():
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:
                end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is self._stream and packet.size:
                missing_count -= 1
                yield packet
            elif packet.stream is self.audio_stream and self.audio_callback and packet.dts is not None:
                self.audio_callback(packet)
        duration = end_time - self.start_time
        # Some formats declare their duration, and others their end time.
        declared = (self._container.duration or 0) / av.time_base
        if max(end_time, duration) < declared - max(_DURATION_TOLERANCE_SECONDS, 1.5 / self.frame_rate):
            raise ImageryError(f"{self.path} is damaged: it is truncated at {duration:.1f} s of {declared:.1f} s")
        if missing_count == 1 and self._stream.index_entries[-1].pos >= self._container.size:
            self._warn_incomplete_frame()
        elif missing_count > 0:  # FFmpeg skips data that it cannot parse.
            raise ImageryError(f"{self.path} is damaged: {missing_count} of its indexed frames are missing")


@contextmanager
def open_video(path: str | Path) -> Iterator[Video]:
    """Open a video as a context manager. Raise `ImageryError` if the file is missing or is not a video."""
    with ExitStack() as stack:
        with wrap_errors(f"cannot read {path} as a video: it is missing, damaged or in another format", ImageryError):
            file = stack.enter_context(Path(path).open("rb"))
            container = stack.enter_context(av.open(file, "r", container_options=_DEMUXER_OPTIONS))
            video = Video(Path(path), container)
        yield video


class VideoWriter:
    """A context manager that writes frames as H.264 in MP4, with the timing, color tags and audio of their source.

    Args:
        file: the binary output stream.
        source: the source video, of which no frame has been read yet.
    """

    def __init__(self, file: IO[bytes], source: Video) -> None:
        self._container: Any = av.open(file, "w", format="mp4")
        self._source, self._reformatter = source, VideoReformatter()
        self._stream = self._container.add_stream("libx264", source.frame_rate, _ENCODER_OPTIONS)
        codec = self._stream.codec_context
        codec.time_base, codec.thread_type = _TIME_BASE_SECONDS, "FRAME"
        self._audio_queue: deque[av.Packet] = deque()
        self._last_audio_dts = -math.inf
        audio = source.audio_stream
        if audio and audio.codec_context and audio.codec_context.codec.canonical_name in _MP4_AUDIO_CODECS:
            self._audio_stream = self._container.add_stream_from_template(audio)
            source.audio_callback = self._audio_queue.append
        elif audio:
            logger.warning(f"{source.path}: the audio is omitted because MP4 does not support its codec")

    def write(self, frame: Frame) -> None:
        """Encode `frame`, and write the audio that has been read so far."""
        # Players require even dimensions, so an odd dimension is padded by replicating the edge.
        height, width, _ = frame.pixels.shape
        pixels = cv2.copyMakeBorder(frame.pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        codec, tags = self._stream.codec_context, self._source.color_tags
        assert tags
        if not codec.is_open:
            codec.height, codec.width, _ = pixels.shape
            codec.pix_fmt = tags.pixel_format
            codec.colorspace, codec.color_range, codec.color_primaries, codec.color_trc = tags
        yuv = convert_to_yuv(pixels, tags, self._reformatter)
        yuv.pts, yuv.time_base = round(frame.time / _TIME_BASE_SECONDS), _TIME_BASE_SECONDS
        self._container.mux(self._stream.encode(yuv))
        self._flush_audio()

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._container:
            if error_type is None:
                self._container.mux(self._stream.encode())
                self._flush_audio()

    def _flush_audio(self) -> None:
        while self._audio_queue:
            packet: Any = self._audio_queue.popleft()
            timestamp = packet.dts - round(self._source.start_time / packet.time_base)
            packet.stream, packet.pts, packet.dts = self._audio_stream, timestamp, timestamp
            if packet.dts > self._last_audio_dts:  # MP4 requires increasing timestamps.
                self._last_audio_dts = packet.dts
                self._container.mux(packet)


def _apply_display_matrix(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Rotate or mirror `pixels` as the frame's display matrix specifies. Phones store frames in sensor orientation."""
    matrix = frame.side_data.get("DISPLAYMATRIX")  # type: ignore[call-overload]
    if matrix is None:
        return pixels
    (x_to_x, x_to_y, _), (y_to_x, y_to_y, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    x_scale, y_scale = x_to_x, y_to_y
    if abs(x_to_y) > abs(x_to_x):
        pixels, x_scale, y_scale = cv2.transpose(pixels), y_to_x, x_to_y
    if x_scale < 0:
        pixels = cv2.flip(pixels, 1)
    return cv2.flip(pixels, 0) if y_scale < 0 else pixels
