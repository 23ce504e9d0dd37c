"""Loading of a run's data, from dataset directories or from Detectron2's `DatasetCatalog`."""

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..config.nodes import get_value
from ..data import Dataset
from ..data.catalog import get_registered_bands, load_catalog
from ..data.concatenation import load_datasets
from ..data.formats.detection_results import find_result_scene
from ..data.split_record import SplitRecord
from ..errors import ConfigError, KCPNetError
from ..imagery.discovery import list_scenes
from ..imagery.images import open_product
from ..imagery.preparation import PreprocessingConfig
from ..imagery.products.identification import identify_sensor
from ..inference.model_selection import DEFAULT_MODEL, select_shipped_model
from .request import RunRequest

# One dataset directory, or several. None selects the datasets in `DatasetCatalog` that the config names.
DataSource = str | Path | Sequence[str | Path] | None

DEFAULT_SPLITS = CfgNode({"DATASETS": {"TRAIN": ("train",), "TEST": ("val", "test")}})


def _list_directories(data: DataSource) -> list[Path]:
    if isinstance(data, str | Path):
        return [Path(data)]
    return [Path(directory) for directory in data or ()]


def find_first_scene(data: DataSource) -> Path:
    """Return the first scene of the first dataset, without loading it. Raises `IndexError` if there is none."""
    path = _list_directories(data)[0]
    directory = path.parent if path.is_file() else path
    scenes: list[Path] = []
    with suppress(KCPNetError):
        scenes = [scene for scene in list_scenes(directory) if not scene.name.endswith(".detections.jpg")]
    return (scenes or list(filter(None, map(find_result_scene, sorted(directory.rglob("*.geojson"))))))[0]


def select_model_for_data(data: DataSource, sensor: str | None) -> str:
    """Return the name of the shipped model that `kcpnet detect` would select for the first scene in `data`."""
    # Loading the dataset reports these errors with more context.
    with suppress(IndexError, KCPNetError), closing(open_product(find_first_scene(data))) as product:
        identification = identify_sensor(product, sensor)
        return select_shipped_model(product, identification.sensor.name if identification else None)
    return DEFAULT_MODEL


def _drop_inapplicable_weights(cfg: CfgNode, request: RunRequest, dataset_count: int) -> None:
    """Clear a packaged config's DATASETS.SHARES if it is for another number of datasets. The user's own is kept."""
    user_cfgs = [request.override_cfg, *(file.cfg for file in request.config_files if not file.is_packaged)]
    is_packaged = not any(get_value(user_cfg, "DATASETS.SHARES") for user_cfg in user_cfgs)
    if is_packaged and len(cfg.DATASETS.SHARES) != dataset_count:
        cfg.DATASETS.SHARES = []


def load_run_dataset(
    data: DataSource, cfg: CfgNode, request: RunRequest, split_record: SplitRecord | None, *, training: bool
) -> Dataset:
    """Load the dataset of a run.

    Args:
        data: the dataset directories, or None for `DatasetCatalog`.
        cfg: the run's complete config. Its sampling weights are updated, and for `DatasetCatalog` its splits and bands.
        request: the user's config. Bands that the command line names are never substituted with others.
        split_record: the split of an earlier run, whose held-out images stay held out.
        training: whether to load `DATASETS.TRAIN` from `DatasetCatalog` too.
    """
    datasets = cfg.DATASETS
    requested_bands = get_value(request.override_cfg, "INPUT.BANDS")
    read_options = PreprocessingConfig.from_config(cfg).get_read_options(requested_bands, request.sensor)
    if data:
        _drop_inapplicable_weights(cfg, request, len(_list_directories(data)) + len(datasets.SHIP_FREE))
        return load_datasets(
            _list_directories(data),
            read_options,
            cfg.INPUT.GSD,
            datasets.BACKGROUND_DIR,
            datasets.SHIP_FREE,
            annotation_formats=datasets.FORMATS,
            record=split_record,
        )
    if datasets.FORMATS:
        raise ConfigError("--format requires --data")
    if datasets.BACKGROUND_DIR or datasets.SHIP_FREE or get_value(request.override_cfg, "DATASETS.SHARES"):
        raise ConfigError(
            "--scenery, --ship-free and DATASETS.SHARES require --data. In DatasetCatalog, a negative image is a "
            "record without annotations."
        )
    datasets.SHARES = []
    if not training:
        return load_catalog((), datasets.TEST, read_options)
    if datasets.TEST == DEFAULT_SPLITS.DATASETS.TEST:
        datasets.TEST = tuple(name for name in datasets.TEST if name in DatasetCatalog)
    dataset = load_catalog(datasets.TRAIN, datasets.TEST, read_options)
    cfg.INPUT.BANDS = get_registered_bands(datasets.TRAIN) or cfg.INPUT.BANDS
    return dataset


def select_evaluation_splits(cfg: CfgNode, dataset: Dataset) -> tuple[str, ...]:
    """Return `DATASETS.TEST`, without "test" if `dataset` lacks that optional split. Other missing splits raise."""
    splits = tuple(split for split in cfg.DATASETS.TEST if split != "test" or split in dataset.splits)
    dataset.get_samples(*(splits or cfg.DATASETS.TEST))
    return splits
