"""Detection on many scenes: resuming, coverage, duplicates, zones, and the tables of a run."""

from .catalog import search_catalog
from .reporting import build_report
from .runner import run_survey

__all__ = ["build_report", "run_survey", "search_catalog"]
