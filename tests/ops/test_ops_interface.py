"""Tests of the feature operator's PyTorch integration and argument validation."""

import subprocess
import sys

import pytest
import torch
from conftest import needs_gpu
from operator_cases import EDGE_CASES

from kcpnet.ops import CONTEXT_COLUMNS, FEATURE_NAMES, measure_hulls, native, visual_features

CASE = EDGE_CASES["padded"]
IMAGES, ROIS, IMAGE_SIZES = CASE.images, CASE.rois, CASE.image_sizes
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def test_column_counts():
    assert len(set(FEATURE_NAMES)) == 84
    assert len(CONTEXT_COLUMNS) == 48


@pytest.mark.parametrize("device", DEVICES)
def test_operator_passes_opcheck(device):
    case = CASE.to(device)
    for rois, image_sizes in [
        (case.rois, case.image_sizes),
        (case.rois.clone().requires_grad_(), None),
        (case.rois[:0], None),
    ]:
        results = torch.library.opcheck(torch.ops.kcpnet.visual_features.default, (case.images, rois, image_sizes, 2.0))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_operator_compiles_without_graph_breaks(dynamic):
    def compute_doubled_features(images, rois):
        return 2 * visual_features(images, rois, IMAGE_SIZES, beta=1.5)

    compiled = torch.compile(compute_doubled_features, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for roi_count in (7, 12):
        assert torch.equal(compiled(IMAGES, ROIS[:roi_count]), compute_doubled_features(IMAGES, ROIS[:roi_count]))


def test_operator_has_no_gradient_and_does_not_modify_images():
    images = IMAGES.clone()
    assert not visual_features(images, ROIS.clone().requires_grad_()).requires_grad
    assert torch.equal(images, IMAGES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "make_view",
    [
        pytest.param(lambda images: images[:, 5:90, 7:150], id="cropped"),
        pytest.param(lambda images: images.transpose(1, 2), id="transposed"),
        pytest.param(lambda images: images[:, ::2, ::2], id="subsampled"),
        pytest.param(lambda images: images[:1].expand(10, -1, -1), id="expanded"),
    ],
)
def test_strided_inputs_match_contiguous_inputs(make_view, device):
    case = CASE.to(device)
    images = make_view(case.images)
    column_major_rois = case.rois.T.contiguous().T
    column_major_sizes = case.image_sizes.int().T.contiguous().T
    expected = visual_features(images.contiguous(), case.rois, case.image_sizes)
    assert torch.equal(visual_features(images, column_major_rois, column_major_sizes), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_empty_inputs_are_accepted(device):
    case = CASE.to(device)
    assert visual_features(case.images, case.rois[:0]).shape == (0, 84)
    for images in (case.images[:0], case.images[:, :0], case.images[:, :, :0]):
        assert torch.equal(visual_features(images, case.rois).cpu(), torch.zeros(len(ROIS), 84))


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"images": IMAGES.float()}, TypeError, "uint8"),
        ({"images": IMAGES[0]}, ValueError, r"\(B, H, W\)"),
        ({"images": torch.zeros(1, 1, 40000, dtype=torch.uint8)}, ValueError, "32767"),
        ({"images": IMAGES.numpy()}, TypeError, r"images .* ndarray of shape \(10, "),
        ({"images": torch.zeros(2, 9, 8, 3, dtype=torch.uint8)}, ValueError, r"images .* not \(2, 9, 8, 3\)"),
        ({"images": torch.zeros(2, 3, 9, 8)}, TypeError, r"images .* torch.float32 of shape \(2, 3, 9, 8\)"),
        ({"rois": torch.zeros(7, 5, dtype=torch.int64)}, TypeError, r"rois .* torch.int64 of shape \(7, 5\)"),
        ({"rois": [torch.zeros(7, 4)]}, ValueError, "rois .* each of the 10 images, not 1"),
        ({"rois": [torch.zeros(7, 5)] * 10}, ValueError, r"rois\[0\] .* not \(7, 5\)"),
        ({"rois": [[0, 0, 5, 5]] * 10}, TypeError, r"rois\[0\] .* not list"),
        ({"rois": [torch.zeros(7, 4, device="meta")] * 10}, ValueError, r"rois\[0\] .* device"),
        ({"image_sizes": [(9, 9)] * 10}, TypeError, "image_sizes .* not list"),
        ({"rois": ROIS[:, :4]}, ValueError, r"\(N, 5\)"),
        ({"rois": ROIS[:1].expand(1 << 25, -1)}, ValueError, "at most"),
        ({"rois": ROIS.to("meta")}, ValueError, "device"),
        ({"image_sizes": IMAGE_SIZES.float()}, TypeError, "integer dtype"),
        ({"image_sizes": IMAGE_SIZES[:2]}, ValueError, r"\(10, 2\)"),
        ({"image_sizes": IMAGE_SIZES.to("meta")}, ValueError, "device"),
        ({"beta": 0.5}, ValueError, "beta"),
        ({"beta": float("nan")}, ValueError, "beta"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        visual_features(**{"images": IMAGES, "rois": ROIS, **arguments})


@pytest.mark.parametrize("operator", [visual_features, measure_hulls])
@pytest.mark.parametrize("device", DEVICES)
def test_roi_align_argument_forms_are_accepted(operator, device):
    colors = torch.randint(256, (3, 3, 40, 50), dtype=torch.uint8)
    red, green, blue = colors.float().unbind(dim=1)
    gray = (0.299 * red + 0.587 * green + 0.114 * blue).round().byte().to(device)
    colors = colors.to(device)
    rois = torch.tensor([[0, 3, 4, 20.5, 30], [2, 8, 2, 45, 11], [2, 1, 9, 17, 33]], device=device)
    expected = operator(gray, rois)
    box_lists = [rois[rois[:, 0] == index, 1:] for index in range(3)]
    assert torch.equal(operator(gray[:, None], box_lists), expected)
    assert torch.equal(operator(colors, tuple(box_lists)), expected)
    assert torch.equal(operator(colors.contiguous(memory_format=torch.channels_last), rois.double()), expected)
    assert torch.equal(operator(gray[:, None].expand(-1, 3, -1, -1) / 255, rois, value_range=(0, 1)), expected)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(device, dtype):
            assert torch.equal(operator(colors, rois.to(dtype)), expected)
            assert torch.equal(operator(gray, [boxes.to(dtype) for boxes in box_lists]), expected)
    assert len(operator(colors[:0], [])) == 0
    compiled = torch.compile(operator, fullgraph=True, backend="eager")
    assert torch.equal(compiled(colors, box_lists), expected)


def test_cpu_only_build_rejects_cuda_tensors_with_build_instructions(monkeypatch):
    monkeypatch.setattr(native, "CUDA_ARCHITECTURES", ())
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with pytest.raises(RuntimeError, match=r"built without CUDA.*pip install -e"):
        visual_features(IMAGES, ROIS)


def test_profiler_records_operator_name():
    with torch.profiler.profile(acc_events=True) as profile:
        visual_features(IMAGES, ROIS)
    assert "kcpnet::visual_features" in {event.name for event in profile.events()}


def test_operator_and_benchmark_import_with_only_pytorch():
    script = """
import sys
blocked_modules = ["detectron2", "torchvision", "timm", "cv2", "skimage", "scipy", "PIL", "rasterio"]
sys.modules.update(dict.fromkeys(blocked_modules))
import torch, kcpnet.ops, kcpnet.benchmark.sweeps
print(kcpnet.ops.visual_features(torch.zeros(1, 9, 9, dtype=torch.uint8), torch.tensor([[0.0, 1, 1, 5, 5]])).shape)
"""
    assert "[1, 84]" in subprocess.check_output([sys.executable, "-c", script], text=True)
