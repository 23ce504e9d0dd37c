"""Detection on the frames of a video, with an annotated video and a JSON Lines file as output."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from ..errors import KCPNetError
from ..imagery.io.video import Frame, Video, VideoWriter, open_video
from ..imagery.regions import Area, make_region_factory
from ..inference.detector import Detector
from ..inference.measurements import Measurements
from ..inference.scene_job import RegionFactory, SceneResult
from ..utils.files import convert_storage_errors, open_output
from .drawing import draw_detections
from .writers import VIDEO_SUFFIXES

_MAX_BATCH_BYTES = 48 << 20
_MIN_BATCH_FRAMES = 2
_MAX_BATCH_FRAMES = 32


@dataclass(frozen=True)
class VideoSummary:
    """The totals of one processed video."""

    frame_count: int
    detection_count: int


def predict_frames(
    detector: Detector, video: Video, create_region: RegionFactory = lambda _: None
) -> Iterator[tuple[Frame, SceneResult]]:
    """Run `detector` on each frame as an independent image. Only one batch of frames is in memory at a time.

    Args:
        detector: the detector.
        video: an open video.
        create_region: see `Detector.scan_each`.

    Yields:
        Each frame and its result, in order.
    """
    frames = iter(video)
    for first_frame in frames:
        batch_size = min(max(_MAX_BATCH_BYTES // first_frame.pixels.nbytes, _MIN_BATCH_FRAMES), _MAX_BATCH_FRAMES)
        batch = [first_frame, *islice(frames, batch_size - 1)]
        results = detector.scan_each([frame.pixels for frame in batch], create_region, log_blank_scenes=False)
        for frame, result in zip(batch, results, strict=True):
            if isinstance(result, KCPNetError):
                raise type(result)(f"{video.path}, at {frame.time:.1f} s: {result}") from result
            yield frame, result


def detect_video(
    detector: Detector, source: Path, stem: Path, aoi: Area | None, water_mask: Area | None
) -> VideoSummary:
    """Write one JSON line per frame and a copy of the video with the detections drawn. An error leaves neither file.

    Args:
        detector: the detector.
        source: the video file.
        stem: the path of the output files without their `VIDEO_SUFFIXES`.
        aoi: see `SceneRegion`.
        water_mask: see `SceneRegion`.

    Returns:
        The numbers of frames and detections.
    """
    jsonl_path, video_path = (Path(f"{stem}{suffix}") for suffix in VIDEO_SUFFIXES)
    frame_count = detection_count = 0
    with (
        open_video(source) as video,
        convert_storage_errors(stem.parent),
        open_output(jsonl_path) as jsonl_file,
        open_output(video_path) as video_file,
        VideoWriter(video_file, video) as video_writer,
    ):
        for frame, result in predict_frames(detector, video, make_region_factory(aoi, water_mask)):
            detections, class_names = result.detections, result.model.class_names
            records = Measurements(detections, result.scene).to_records(class_names)
            line = json.dumps({"frame": frame_count, "time": round(frame.time, 4), "detections": records})
            jsonl_file.write(f"{line}\n".encode())
            if len(detections):
                frame = frame._replace(pixels=np.asarray(draw_detections(frame.pixels, detections, class_names)))
            video_writer.write(frame)
            frame_count += 1
            detection_count += len(detections)
    return VideoSummary(frame_count, detection_count)
