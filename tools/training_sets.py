"""Build the training sets of the shipped optical models from public data. The output is deterministic."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from kcpnet.data.synthesis import marida, optical_sources
from kcpnet.data.synthesis.coco_io import write_generated_dataset, write_split
from kcpnet.data.synthesis.command_line import DatasetCommands, add_generator_arguments
from kcpnet.data.synthesis.labeled_image import LabeledImage
from kcpnet.data.synthesis.optical import OpticalSceneGenerator
from kcpnet.data.synthesis.optical_clutter import add_ponds
from kcpnet.data.synthesis.optical_rendering import (
    Renderer,
    drop_invisible_boats,
    render_infrared_bands,
    render_true_color,
)
from kcpnet.data.synthesis.optical_sources import normalize_reflectance, to_reflectance
from kcpnet.imagery.discovery import get_scene_stem, list_scenes
from kcpnet.imagery.images import convert_format, open_scene
from kcpnet.imagery.resampling import resize

_INFRARED_GSD_METERS = 15
_LANDSAT_GSD_METERS = 30.0
_VAL_INTERVAL = 100  # Every Nth real tile goes to `val`, so that training does not hold out a larger split.

NamedImages = Iterable[tuple[str, LabeledImage]]


def _list_scene_paths(directories: list[Path], excluded_stems: list[str]) -> list[Path]:
    paths = [path for directory in directories for path in list_scenes(directory)]
    unknown_stems = set(excluded_stems).difference(map(get_scene_stem, paths))
    if unknown_stems:
        raise SystemExit(f"--without: there is no scene named {min(unknown_stems)}")
    return [path for path in paths if get_scene_stem(path) not in excluded_stems]


def _assign_names(prefix: str, samples: Iterable[LabeledImage]) -> Iterator[tuple[str, LabeledImage]]:
    return ((f"{prefix}_{index}", sample) for index, sample in enumerate(samples))


def _write_sources(directory: Path, named_images: NamedImages) -> None:
    directory.mkdir(parents=True)
    for name, sample in named_images:
        np.savez(directory / f"{name}.npz", **vars(sample))


def _read_sources(directory: Path) -> dict[str, LabeledImage]:
    return {path.stem: LabeledImage(**np.load(path)) for path in sorted(directory.glob("*.npz"))}


def _rank_patch(sample: LabeledImage) -> tuple[bool, int]:
    """Return a sort key that is highest for patches with ships, and then for those with the most clutter."""
    clutter_count, _ = cv2.connectedComponents(optical_sources.find_sea_clutter(sample).view(np.uint8))
    return len(sample.boxes) > 0, clutter_count


def build_sources(args: argparse.Namespace) -> None:
    """Write the real training imagery at 10 m, in five bands: scenes/, sea/ from MARIDA, and land/ from the chips."""
    paths = _list_scene_paths(args.scenes, args.without)
    _write_sources(
        args.out / "scenes", ((get_scene_stem(path), optical_sources.read_labeled_scene(path)) for path in paths)
    )

    unlabeled_ships = marida.read_unlabeled_ships(args.unlabeled_ships)
    patches_by_tile = defaultdict(list)
    for path in marida.list_patches(args.marida)["train"]:
        sample = optical_sources.read_marida_patch(path, unlabeled_ships.get(path.stem, []))
        patches_by_tile[marida.get_tile_name(path)].append((path.stem, sample))
    for patches in patches_by_tile.values():
        patches.sort(key=lambda patch: _rank_patch(patch[1]), reverse=True)
    _write_sources(
        args.out / "sea", (patch for patches in patches_by_tile.values() for patch in patches[: args.patches])
    )

    mosaics = optical_sources.iter_chip_mosaics(optical_sources.list_land_chips(args.chips)["train"])
    _write_sources(args.out / "land", _assign_names("land", mosaics))


def _build_model_sets(args: argparse.Namespace, render: Renderer) -> None:
    scenes = _read_sources(args.sources / "scenes")
    backgrounds = _read_sources(args.sources / "sea") | _read_sources(args.sources / "land")
    tiles = [tile for stem, scene in scenes.items() for tile in _assign_names(stem, scene.iter_tiles(256, 32))]
    rng = np.random.default_rng(args.seed)
    real = [
        (name, drop_invisible_boats(replace(sample, image=render(rng, to_reflectance(sample.image)))))
        for name, sample in [*tiles, *backgrounds.items()]
    ]
    write_split(args.out / "real/train", (item for index, item in enumerate(real, 1) if index % _VAL_INTERVAL))
    write_split(args.out / "real/val", real[_VAL_INTERVAL - 1 :: _VAL_INTERVAL])
    ports = [scene for scene in scenes.values() if len(scene.boxes)]
    negatives = [scene for scene in scenes.values() if not len(scene.boxes)]
    generator = OpticalSceneGenerator(ports, [*negatives, *backgrounds.values()], render)
    write_generated_dataset(generator, args.out / "composed", args.count, args.seed, args.processes)


def build_sentinel2(args: argparse.Namespace) -> None:
    """Write real/ (tiles of the sources) and composed/ (scenes that are generated from them) in B11, B08 and B04."""
    _build_model_sets(args, render_infrared_bands)


def build_true_color(args: argparse.Namespace) -> None:
    """Write real/ and composed/ as `sentinel2` does, in true color with random renderings."""
    _build_model_sets(args, render_true_color)


def build_grayscale_negatives(args: argparse.Namespace) -> None:
    """Write Landsat and Sentinel-2 imagery without ships as 15 m grayscale images, for the infrared model."""
    args.out.mkdir(parents=True)
    for path in _list_scene_paths(args.scenes, args.without):
        with open_scene(path) as scene:
            # A Landsat product that has lost its CRS reports no GSD.
            gsd = scene.gsd[0] if scene.gsd else _LANDSAT_GSD_METERS
            image = resize(convert_format(scene.read()[0], "L"), gsd / _INFRARED_GSD_METERS)
        cv2.imwrite(str(args.out / f"{get_scene_stem(path)}.png"), image)
    rng = np.random.default_rng(0)
    for name, sample in _read_sources(args.sources / "land").items():
        reflectance = to_reflectance(sample.image)
        for _ in range(3):
            add_ponds(rng, reflectance, np.ones(reflectance.shape[:2], bool), psf_sigma=0.6)
        image = convert_format(normalize_reflectance(reflectance[..., :3]), "L")
        # Landsat's pixels are upsampled 2 times. The land is enlarged, so that farms and ponds have the size of ships.
        cv2.imwrite(str(args.out / f"{name}.png"), resize(resize(image, 0.5), 2))


def _add_scene_arguments(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("scenes", type=Path, nargs="+", help=help_text)
    parser.add_argument("--without", nargs="+", default=[], metavar="SCENE", help="names of scenes to exclude")


def main() -> None:
    """Parse the command line, and run the selected command."""
    commands = DatasetCommands(__doc__)
    sources_help = "the output directory of the `sources` command"

    command = commands.add_command("sources", build_sources)
    command.add_argument("marida", type=Path, help="the root directory of MARIDA")
    command.add_argument("chips", type=Path, help="a directory of 64 × 64 Sentinel-2 land chips, as .npy files")
    _add_scene_arguments(command, "directories of scenes. Those without a GeoJSON sidecar file have no ships")
    command.add_argument("--unlabeled-ships", type=Path, help="a JSON file of ships to erase, as {patch: [[x, y]]}")
    command.add_argument("--patches", type=int, default=150, help="MARIDA patches per tile (default: %(default)s)")

    for name, handler in (("sentinel2", build_sentinel2), ("true_color", build_true_color)):
        command = commands.add_command(name, handler)
        command.add_argument("sources", type=Path, help=sources_help)
        add_generator_arguments(command, default_count=14000)

    command = commands.add_command("grey", build_grayscale_negatives)
    command.add_argument("sources", type=Path, help=sources_help)
    _add_scene_arguments(command, "directories of scenes without ships")
    commands.run_command()


if __name__ == "__main__":
    main()
