"""Per-process setup of a run: logging and random seeds."""

import logging
import os
import re
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.logger import setup_logger

from ..data import Dataset
from ..utils.files import iter_numbered_paths

logger = logging.getLogger(__name__)

_LOG_FORMATTER = logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", "%m/%d %H:%M:%S")
_LOG_START_PATTERN = re.compile(rb"\Z|\[\d\d/\d\d \d\d:\d\d:\d\d\] kcpnet")


def _can_append_log(path: Path) -> bool:
    """Return whether `path` does not exist, is empty, or is a log that KCPNet wrote."""
    if not path.is_file():
        return not os.path.lexists(path)
    with path.open("rb") as file:
        return bool(_LOG_START_PATTERN.match(file.read(32)))


def _setup_logging(output_directory: Path, rank: int) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    filename = f"log.txt.rank{rank}" if rank else "log.txt"
    path = next(filter(_can_append_log, iter_numbered_paths(output_directory / filename)))
    file_handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file_handler.setFormatter(_LOG_FORMATTER)
    for name in ("detectron2", "fvcore", "kcpnet"):
        package_logger = logging.getLogger(name)
        while package_logger.handlers:
            package_logger.handlers.pop().close()
        # Bypass setup_logger's cache, which would leave a second run in this process without a console handler.
        setup_logger.__wrapped__(None, rank, name=name, abbrev_name=name.replace("detectron2", "d2"))
        package_logger.addHandler(file_handler)


def setup_process(cfg: CfgNode, dataset: Dataset) -> None:
    """Log to the console and `OUTPUT_DIR`/log.txt, seed this process with `SEED` + rank, and summarize `dataset`."""
    rank = comm.get_rank()
    _setup_logging(Path(cfg.OUTPUT_DIR), rank)
    seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + rank)
    split_sizes = ", ".join(f"{len(samples)} {name}" for name, samples in dataset.splits.items())
    logger.info(f"{dataset.root}: {split_sizes} images; classes {dataset.class_names}")
    for note in dataset.notes:
        logger.warning(note)
