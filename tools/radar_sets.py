"""Build the training sets of the sentinel1 model from public data. The output is deterministic."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from PIL import Image

from kcpnet.data.synthesis import radar_sources
from kcpnet.data.synthesis.coco_io import read_split, write_generated_dataset, write_split
from kcpnet.data.synthesis.command_line import DatasetCommands, add_generator_arguments
from kcpnet.data.synthesis.radar import RadarSceneGenerator
from kcpnet.data.synthesis.radar_chips import ChipSceneGenerator, read_chips
from kcpnet.imagery.discovery import get_scene_stem, list_scenes

# Quantizing to 33 gray levels halves the file size. The step grows with the level, and stays below the speckle.
_QUANTIZATION_TABLE = (np.sqrt(4 * np.arange(256)).round() ** 2 / 4).clip(max=255).round().astype(np.uint8)
_BOXES_FILENAME = "boxes.json"
_SIMULATED_SCENES_PER_CHIP_SCENE = 3


def extract_sources(args: argparse.Namespace) -> None:
    """Write DSSDD and the land scenes in 8 bits, as detection reads them. The output is small enough to transfer."""
    for split in ("train", "val"):
        _extract_dssdd_split(radar_sources.list_dssdd_annotations(args.dssdd, split), args.out / "dssdd" / split)
        negatives = [
            (f"{get_scene_stem(path)}_{polarization}", sample)
            for path in list_scenes(args.land / split)
            for polarization, sample in radar_sources.read_polarizations(path).items()
        ]
        write_split(args.out / "land" / split, negatives)


def _extract_dssdd_split(annotation_paths: list[Path], output_directory: Path) -> None:
    """Write each chip's VH and every second chip's VV as PNG files, and their published boxes by file stem."""
    output_directory.mkdir(parents=True)
    # Speckle has no redundancy for PNG's prediction filters or for string matching.
    options = [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
    options += [cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_HUFFMAN_ONLY]
    boxes = {}
    with TemporaryDirectory() as directory:
        for index, annotation_path in enumerate(annotation_paths):
            geotiff_path = Path(directory, f"{annotation_path.stem}.tif")
            radar_sources.convert_dssdd_chip(annotation_path, geotiff_path)
            for polarization, sample in radar_sources.read_polarizations(geotiff_path).items():
                if polarization == "VH" or index % 2:
                    name = f"{annotation_path.stem}_{polarization}"
                    cv2.imwrite(str(output_directory / f"{name}.png"), _QUANTIZATION_TABLE[sample.image], options)
                    boxes[name] = [rows.round(2).tolist() for rows in radar_sources.read_dssdd_boxes(annotation_path)]
    (output_directory / _BOXES_FILENAME).write_text(json.dumps(boxes))


def build_dssdd(args: argparse.Namespace) -> None:
    """Write DSSDD at a GSD of 10 m, with its boxes trimmed to the ships' size."""
    for split in ("train", "val"):
        directory = args.sources / "dssdd" / split
        samples = []
        for name, (box_rows, rotated_box_rows) in json.loads((directory / _BOXES_FILENAME).read_bytes()).items():
            image = np.array(Image.open(directory / f"{name}.png"))
            boxes, rotated_boxes = np.reshape(box_rows, (-1, 4)), np.reshape(rotated_box_rows, (-1, 5))
            samples.append((name, radar_sources.resample_dssdd_chip(image, boxes, rotated_boxes)))
        write_split(args.out / split, samples)


def build_ssdd(args: argparse.Namespace) -> None:
    """Write three variants of SSDD: ssdd/ as published, trimmed/ to the ships' size, and upright/."""
    for split, names in radar_sources.read_ssdd_splits(args.ssdd).items():
        if not names:
            continue
        samples = {name: radar_sources.read_ssdd_image(args.ssdd, args.yolo_labels, name) for name in names}
        trimmed = {name: radar_sources.trim_ssdd_boxes(sample) for name, sample in samples.items()}
        axis_aligned = {name: sample.drop_rotated_boxes() for name, sample in samples.items()}
        write_split(args.out / "trimmed" / split, trimmed.items())
        write_split(args.out / "ssdd" / split, samples.items())
        write_split(args.out / "upright" / split, axis_aligned.items())


def build_synthetic(args: argparse.Namespace) -> None:
    """Write simulated/ (simulated GRD imagery) and chips/ (scenes with real turbines, boats and farmland)."""
    generator = RadarSceneGenerator(list(read_split(args.sources / "land/train").values()))
    write_generated_dataset(generator, args.out / "simulated", args.count, args.seed, args.processes)
    chip_generator = ChipSceneGenerator(read_chips(args.chips, "train"))
    chip_scene_count = args.count // _SIMULATED_SCENES_PER_CHIP_SCENE
    write_generated_dataset(chip_generator, args.out / "chips", chip_scene_count, args.seed + 1, args.processes)


def main() -> None:
    """Parse the command line, and run the selected command."""
    commands = DatasetCommands(__doc__)

    command = commands.add_command("sources", extract_sources)
    command.add_argument("dssdd", type=Path, help="the root directory of DSSDD")
    command.add_argument("land", type=Path, help="a directory with train/ and val/ of ship-free VV and VH scenes")

    command = commands.add_command("dssdd", build_dssdd)
    command.add_argument("sources", type=Path, help="the output directory of the `sources` command")

    command = commands.add_command("ssdd", build_ssdd)
    command.add_argument("ssdd", type=Path, help="the root directory of SSDD, with rotated boxes")
    command.add_argument("yolo_labels", type=Path, help="a directory of SSDD's axis-aligned boxes, in YOLO format")

    command = commands.add_command("synthetic", build_synthetic)
    command.add_argument("sources", type=Path, help="the output directory of the `sources` command")
    command.add_argument("chips", type=Path, help="the examples/ directory of cs-windmill")
    add_generator_arguments(command, default_count=7500)
    commands.run_command()


if __name__ == "__main__":
    main()
