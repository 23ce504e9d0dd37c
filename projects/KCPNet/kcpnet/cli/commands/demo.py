"""`kcpnet demo`."""

import io
import os
import tempfile
from argparse import Namespace
from pathlib import Path

from ...checkpoint.header import MODEL_FILENAME
from ...checkpoint.training_checkpoint import list_checkpoints
from ...data.loading import load_dataset
from ...data.synthesis.demo_scenes import write_demo_dataset
from ...inference.detector import Detector
from ...jobs import train
from ...jobs.workspace import list_model_files
from ...results.drawing import draw_detections, make_contact_sheet
from ...utils.files import (
    is_unmodified_output,
    iter_numbered_paths,
    remove_unmodified_output,
    write_output,
)
from ...utils.locking import lock_directory
from .. import options

_DRAWN_IMAGE_COUNT = 4


def _can_train_in(directory: Path) -> bool:
    """Return whether `directory` holds at most an earlier demo. A demo leaves no checkpoint, and a user's run does."""
    if os.path.lexists(directory) and not directory.is_dir():
        return False
    return all(path.name == MODEL_FILENAME and is_unmodified_output(path) for path in list_model_files(directory))


def _write_comparison(dataset_root: Path, model_path: Path, args: Namespace) -> Path:
    """Draw both models' detections on validation images, preferring images with several ships."""
    samples = load_dataset(dataset_root, options.get_read_options(args)).get_samples("val")
    samples.sort(key=lambda sample: len(sample.boxes) < 2)
    images = [sample.read() for sample in samples[:_DRAWN_IMAGE_COUNT]]
    rows = {}
    for title, weights in {"just trained": str(model_path), "the shipped infrared model": "infrared"}.items():
        detector = Detector(weights, runtime="pytorch")
        results = zip(images, detector.model.predictor.predict_images(images), strict=True)
        rows[title] = [draw_detections(image, detections, detector.class_names) for image, detections in results]
    buffer = io.BytesIO()
    make_contact_sheet(rows).save(buffer, "PNG")
    return write_output(args.out / "detections.png", buffer.getvalue())


def run_command(args: Namespace) -> None:
    """Train on --data or on generated scenes, print the AP on val, and write detections.png."""
    with lock_directory(args.out), tempfile.TemporaryDirectory(prefix="kcpnet-scenes-") as generated_directory:
        dataset_root = args.data or Path(generated_directory)
        if args.data is None:
            write_demo_dataset(dataset_root, {"train": 240, "val": 60})
        run_directory = next(filter(_can_train_in, iter_numbered_paths(args.out / "demo-run")))
        overrides = [
            *f"SOLVER.MAX_ITER {args.steps} SOLVER.WARMUP_ITERS {args.steps // 10} INPUT.MINING.AT []".split(),
            *options.get_config_overrides(args),
            *["SEED", "0", "DATASETS.TEST", "['val']", "OUTPUT_DIR", repr(str(run_directory))],
        ]
        results = train(dataset_root, None, overrides, overwrite=True, sensor=args.sensor)
        for checkpoint_path in list_checkpoints(run_directory):
            remove_unmodified_output(checkpoint_path)
        image_path = _write_comparison(dataset_root, run_directory / MODEL_FILENAME, args)
    assert results
    metrics = results["val"]["bbox"]
    print(f"\nAfter {args.steps} steps, on val: AP50 {metrics.get('AP50', 0):.1f}, AP50:95 {metrics.get('AP', 0):.1f}")
    print(f"Detections: {image_path}")
