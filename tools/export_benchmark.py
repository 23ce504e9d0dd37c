"""Compare the CPU time and the detections of a model's float32, float16 and int8 exports on a dataset split."""

import argparse
import time
from pathlib import Path

import onnx
import onnxruntime

from kcpnet import Detector
from kcpnet.export.comparison import batch_samples, compare_with_detector, read_samples
from kcpnet.export.graph_forms import build_image_graph
from kcpnet.export.precision import convert_to_float16, quantize_to_int8
from kcpnet.export.sessions import create_session


def list_split(directory: Path, split: str) -> list[Path]:
    """Return the images of a split of a VOC dataset."""
    paths = {path.stem: path for path in (directory / "JPEGImages").iterdir()}
    return [paths[name] for name in (directory / "ImageSets" / "Main" / f"{split}.txt").read_text().split()]


def create_single_thread_session(graph: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Return a session that runs in the calling thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return create_session(graph, options)


def main() -> None:
    """Calibrate on images of the train split, and measure on the val split with one thread."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a VOC dataset, such as ISDD")
    parser.add_argument("--weights", default="infrared")
    parser.add_argument("--calibration-count", type=int, default=64)
    args = parser.parse_args()
    model = Detector(args.weights, device="cpu").model
    calibration_samples = read_samples(model, list_split(args.data, "train")[: args.calibration_count], None)
    samples = list(read_samples(model, list_split(args.data, "val"), None))
    graph = build_image_graph(model, model.preprocessing)
    graphs = {
        "float32": graph,
        "float16": convert_to_float16(graph),
        "int8": quantize_to_int8(graph, (sample.pixels for sample in calibration_samples), is_symmetric=False),
    }
    sessions = {precision: create_single_thread_session(graph) for precision, graph in graphs.items()}
    seconds = dict.fromkeys(graphs, 0.0)
    for sample in samples:  # The sessions alternate, so that other load on the machine affects them equally.
        for precision, session in sessions.items():
            start = time.thread_time()
            session.run(None, {"image": sample.pixels})
            seconds[precision] += time.thread_time() - start
    for precision, graph in graphs.items():
        milliseconds = seconds[precision] / len(samples) * 1000
        comparison = compare_with_detector(graph, model, model.preprocessing, batch_samples(samples, None))
        print(f"{precision}: {milliseconds:.1f} ms of CPU time per image. {comparison.format_report()}", flush=True)


if __name__ == "__main__":
    main()
