"""The optional baseline of the detection benchmark: Ultralytics' nano detector with random weights."""

import os
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import cv2
import numpy as np
import torch

ARCHITECTURE = "yolo26n.yaml"
_INPUT_SIZE = 512
_GPU_BATCH_SIZE = 64


def _get_tile_offsets(length: int) -> list[int]:
    """Return the offsets of adjacent tiles along one axis. The last tile is aligned with the image border."""
    return [*range(0, length - _INPUT_SIZE, _INPUT_SIZE), length - _INPUT_SIZE]


class YoloBaseline:
    """Runs the YOLO model on images and scenes.

    Args:
        device: "cpu" or a CUDA device, on which the model runs in float16.
        temporary_directory: the directory for Ultralytics' settings and the exported model.
    """

    def __init__(self, device: str, temporary_directory: Path) -> None:
        # Ultralytics must not access the network or write settings to the home directory.
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
        os.environ["YOLO_CONFIG_DIR"] = str(temporary_directory)
        torch_thread_count, opencv_thread_count = torch.get_num_threads(), cv2.getNumThreads()
        from ultralytics import YOLO  # noqa: PLC0415 (optional dependency)

        self._model = YOLO(ARCHITECTURE)
        self._export_model = YOLO(ARCHITECTURE)
        self._temporary_directory = temporary_directory
        self._options = {"imgsz": _INPUT_SIZE, "device": device, "half": device != "cpu", "verbose": False}
        self._batch_size = 1 if device == "cpu" else _GPU_BATCH_SIZE
        # Like `Detector`, the baseline warms up on a full batch while it loads.
        self.predict([np.zeros((_INPUT_SIZE, _INPUT_SIZE), np.uint8)] * self._batch_size)
        # Ultralytics lowers the thread counts, which would leave a core idle.
        torch.set_num_threads(torch_thread_count)
        cv2.setNumThreads(opencv_thread_count)

    def predict(self, images: list[np.ndarray]) -> object:
        """Run Ultralytics' `predict` on a batch of uint8 images of shape (H, W) or (H, W, 3)."""
        color_images = [cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image for image in images]
        return self._model.predict(color_images, **self._options)

    def predict_batches(self, images: list[np.ndarray]) -> None:
        """Run `predict` on any number of images, in batches of the size that suits the device."""
        for start in range(0, len(images), self._batch_size):
            self.predict(images[start : start + self._batch_size])

    def predict_directory(self, directory: Path) -> object:
        """Run Ultralytics' `predict` on the image files in `directory`, in the same batches."""
        return self._model.predict(str(directory), batch=self._batch_size, **self._options)

    def predict_tiled(self, scene: np.ndarray) -> None:
        """Run the model on the tiles of a uint8 scene of shape (H, W).

        The tiles do not overlap and detections are not merged, so the time is a lower bound for tiled inference.
        """
        tiles = [
            scene[y : y + _INPUT_SIZE, x : x + _INPUT_SIZE]
            for y in _get_tile_offsets(scene.shape[0])
            for x in _get_tile_offsets(scene.shape[1])
        ]
        self.predict_batches(tiles)

    def create_onnx_runner(self) -> Callable[[object], object]:
        """Export the network to ONNX Runtime on the CPU.

        Returns:
            A function that ignores its argument and runs the network on a constant input, without preprocessing or
            postprocessing.
        """
        import onnxruntime  # noqa: PLC0415 (optional on a GPU)

        thread_count = torch.get_num_threads()
        # Ultralytics exports to the directory of `pt_path`, or to the working directory if that is not set.
        self._export_model.model.pt_path = str(self._temporary_directory / "baseline.pt")
        with redirect_stdout(StringIO()):
            path = self._export_model.export(format="onnx", imgsz=_INPUT_SIZE, simplify=False, device="cpu")
        torch.set_num_threads(thread_count)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        images = np.random.default_rng(0).random((1, 3, _INPUT_SIZE, _INPUT_SIZE), np.float32)
        inputs = {session.get_inputs()[0].name: images}
        return lambda _: session.run(None, inputs)
