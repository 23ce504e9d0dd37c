"""The training loop, its hooks, and the multi-process launcher."""

from .hooks import build_trainer
from .launch import Cluster
from .trainer import Trainer

__all__ = ["Cluster", "Trainer", "build_trainer"]
