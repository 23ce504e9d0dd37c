"""Replace a shipped model with a float16 copy of a model file, or re-export the ONNX graphs of the shipped models."""

import argparse

from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.inference.runtimes.onnx_graph import build_manifest, export_without_weights
from kcpnet.model_file import ModelFile
from kcpnet.modeling.meta_arch.detection_network import DetectionNetwork


def replace_shipped_model(name: str, model_path: str, score_threshold: float | None) -> None:
    """Save a model file as the shipped model `name`, with `score_threshold` unless that is None."""
    model_file = ModelFile.load(model_path)
    if score_threshold is not None:
        model_file.score_threshold = score_threshold
    SHIPPED_MODELS[name].unlink(missing_ok=True)
    model_file.save(SHIPPED_MODELS[name], half=True)


def export_shipped_graphs() -> None:
    """Write NAME.onnx and NAME.json next to each shipped NAME.safetensors."""
    for path in SHIPPED_MODELS.values():
        model_file = ModelFile.load(path)
        model_file.cfg.MODEL.DEVICE = "cpu"
        model = model_file.build()
        path.with_suffix(".onnx").write_bytes(export_without_weights(DetectionNetwork(model)))
        path.with_suffix(".json").write_bytes(build_manifest(model_file, path.read_bytes(), model).to_bytes())


def main() -> None:
    """Parse the command line and update the package's weights directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*SHIPPED_MODELS, "graphs"], help="the shipped model to replace, or `graphs`")
    parser.add_argument("model", nargs="?", help="the model file; omit it with `graphs`")
    parser.add_argument("--threshold", type=float, help="replaces the score threshold of the model file")
    args = parser.parse_args()
    if (args.name == "graphs") == bool(args.model):
        parser.error("give the name of a shipped model and a model file, or only `graphs`")
    if args.model:
        replace_shipped_model(args.name, args.model, args.threshold)
    export_shipped_graphs()


if __name__ == "__main__":
    main()
