"""Compares batched float16 detection on a GPU with float32 detection on the CPU."""

import numpy as np
import pytest
import torch
from conftest import needs_gpu

pytest.importorskip("detectron2")
pytest.importorskip("rasterio")

from tiny import make_sea_image

from kcpnet import Detector
from kcpnet.benchmark.detection import load_images, make_mosaic
from kcpnet.inference.runtimes.torch_runtime import TorchRuntime
from kcpnet.structures.iou import box_iou

pytestmark = needs_gpu

SCORE_THRESHOLD = 0.3
# Only detections well above the threshold must have a match, since rounding can move the others across it.
MIN_COMPARED_SCORE = 0.5
MAX_SCORE_DIFFERENCE = 0.05
MIN_IOU = 0.9


def match_detections(detections, candidates):
    """Assert that each high-scoring detection has a match in `candidates`, and return the number of matches."""
    detections = detections[detections.scores > MIN_COMPARED_SCORE]
    if len(detections):
        ious, indices = box_iou(detections.pred_boxes.tensor[:, None], candidates.pred_boxes.tensor).max(dim=1)
        assert ious.min() > MIN_IOU
        assert (detections.scores - candidates.scores[indices]).abs().max() < MAX_SCORE_DIFFERENCE
    return len(detections)


def test_float16_detections_match_cpu():
    images = load_images(None)
    images.append(make_mosaic(images, 2500))
    gpu_detector = Detector(score_threshold=SCORE_THRESHOLD, device="cuda", runtime="pytorch")
    cpu_detector = Detector(score_threshold=SCORE_THRESHOLD, device="cpu", runtime="pytorch")

    match_count = 0
    for gpu_detections, cpu_detections in zip(gpu_detector.each(images), cpu_detector.each(images), strict=True):
        match_count += match_detections(gpu_detections, cpu_detections)
        match_count += match_detections(cpu_detections, gpu_detections)
    assert match_count > 100


@pytest.fixture(scope="module")
def detectors():
    """A detector on the GPU and one on the CPU."""
    return [Detector(score_threshold=SCORE_THRESHOLD, device=device, runtime="pytorch") for device in ("cuda", "cpu")]


def test_graph_replays_match_cpu_without_other_synchronization(detectors):
    gpu_detector, cpu_detector = detectors
    runtime, images = gpu_detector.model.predictor.runtime, load_images(None, max_count=6)
    results = [gpu_detector(image) for image in images[:2]]
    assert (1, 512, 512) in [shape[:3] for shape in runtime.graphs.programs]
    torch.cuda.set_sync_debug_mode("error")  # Waiting for an event is exempt.
    try:
        results += [gpu_detector(image) for image in images[2:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(map(match_detections, cpu_detector.each(images), results)) > 10


@pytest.mark.parametrize("spacing", [70, 40])
def test_crowd_beyond_capacities_matches_cpu(detectors, spacing):
    gpu_detector, cpu_detector = detectors
    rerun_counts = gpu_detector.model.predictor.runtime.rerun_counts
    rerun_counts.clear()
    image = make_sea_image(1024, 1024, np.mgrid[30:1000:spacing, 30:1000:spacing].reshape(2, -1).T)
    assert match_detections(cpu_detector(image), gpu_detector(image)) > 50
    assert rerun_counts["larger capacities"] == 1


def test_dynamic_shapes_match_cpu(detectors):
    gpu_detector, images = Detector(score_threshold=SCORE_THRESHOLD, device="cuda"), load_images(None, max_count=6)
    predictor = gpu_detector.model.predictor
    predictor.runtime = TorchRuntime(predictor.runtime.network)
    assert sum(map(match_detections, detectors[1].each(images), gpu_detector.each(images))) > 10
