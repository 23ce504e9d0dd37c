"""The HTML report of a run: one self-contained file in which to review its detections."""

import html
import json
from pathlib import Path
from string import Template

from ..run import Run
from .page_data import build_page_data
from .preview import build_scene_preview, get_overview_size

__all__ = ["build_scene_preview", "get_overview_size", "render_report"]

# They share one scope, and are run in this order.
_SCRIPT_NAMES = (
    "elements",
    "results",
    "decisions",
    "filters",
    "downloads",
    "viewport",
    "map_grid",
    "map_scenes",
    "map_ships",
    "map",
    "rows",
    "list",
    "summary",
    "main",
)


def render_report(run: Run) -> str:
    """Return the HTML report."""
    # Escaping "<" prevents a file name or class name from closing the script element.
    data = json.dumps(build_page_data(run), separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(_read_asset(f"{name}.js") for name in _SCRIPT_NAMES)
    return Template(_read_asset("page.html")).substitute(
        title=html.escape(run.name), css=_read_asset("page.css"), js=script, data=data
    )


def _read_asset(filename: str) -> str:
    return (Path(__file__).parent / "assets" / filename).read_text("utf-8")
