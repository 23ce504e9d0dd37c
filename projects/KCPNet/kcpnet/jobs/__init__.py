"""End-to-end training and evaluation runs, from a dataset to an output directory."""

from .evaluation import evaluate
from .training import train

__all__ = ["evaluate", "train"]
