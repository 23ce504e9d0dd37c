"""The chart of a run's zone table."""

import io
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from matplotlib import dates, ticker
from matplotlib.figure import Figure

from ..results.schema import Row

MAX_CHART_ZONES = 12

_SHIP_COLOR, _SEEN_COLOR, _UNSEEN_COLOR = "#0b4f8a", "#c9d6e0", "#b3261e"
_MIN_WELL_SEEN_FRACTION = 0.5
_MAX_TITLE_LENGTH = 70
_MIN_TIME_SPAN = timedelta(days=6)  # A shorter axis would have ticks at hours.


def render_zone_chart(rows: Sequence[Row]) -> bytes | None:
    """Return a PNG with a panel for each of the zones with the most ships, or None if no row has a time."""
    rows_by_zone: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row.get("time"):
            rows_by_zone[row["zone"]].append(row | {"time": datetime.fromisoformat(row["time"])})
    if not rows_by_zone:
        return None
    names = sorted(rows_by_zone, key=lambda name: -sum(row["ship_count"] or 0 for row in rows_by_zone[name]))
    shown_names = [name for name in rows_by_zone if name in names[:MAX_CHART_ZONES]]
    figure = Figure(figsize=(9, 0.9 + 1.7 * len(shown_names)), layout="constrained")
    panels = figure.subplots(len(shown_names), sharex=True, squeeze=False)[:, 0]
    for axes, name in zip(panels, shown_names, strict=True):
        handles = _draw_zone(axes, rows_by_zone[name])
        axes.set_title(name[:_MAX_TITLE_LENGTH], loc="left", parse_math=False)
    panels[-1].xaxis.set_major_formatter(dates.ConciseDateFormatter(panels[-1].xaxis.get_major_locator()))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    if len(names) > len(shown_names):
        figure.suptitle(f"The {len(shown_names)} of {len(names)} zones with the most ships")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _draw_zone(seen_axes: Any, rows: list[Row]) -> list[Any]:
    """Draw the ship counts over bars of the seen fraction, and return the legend's handles."""
    times = [row["time"] for row in rows]
    span, center = max(times[-1] - times[0], _MIN_TIME_SPAN), times[0] + (times[-1] - times[0]) / 2
    percentages = [100 * (row.get("seen_fraction") or 0) for row in rows]
    bars = seen_axes.bar(times, percentages, span / max(1.5 * len(rows), 20), color=_SEEN_COLOR, label="zone seen")
    seen_axes.set(ylim=(0, 105), ylabel="seen (%)", xlim=(center - 0.55 * span, center + 0.55 * span))
    ship_axes = seen_axes.twinx()
    for axes, side in ((ship_axes, "left"), (seen_axes, "right")):
        axes.yaxis.set_ticks_position(side)
        axes.yaxis.set_label_position(side)

    def plot_counts(selected_rows: list[Row], **style: Any) -> Any:
        counts = [row["ship_count"] or 0 for row in selected_rows]
        style |= {"linestyle": "", "clip_on": False, "in_layout": False}  # An empty line would break the layout.
        return ship_axes.plot([row["time"] for row in selected_rows], counts, **style)[0]

    counted = [row for row in rows if row["ship_count"] is not None]
    well_seen = [row for row in counted if row.get("seen_fraction", 1) >= _MIN_WELL_SEEN_FRACTION]
    partly_seen = [row for row in counted if row.get("seen_fraction", 1) < _MIN_WELL_SEEN_FRACTION]
    unseen = [row for row in rows if row["ship_count"] is None]
    handles = [
        plot_counts(well_seen, marker="o", color=_SHIP_COLOR, label="ships"),
        plot_counts(partly_seen, marker="o", color=_SHIP_COLOR, fillstyle="none", label="ships, under half seen"),
        plot_counts(unseen, marker="x", color=_UNSEEN_COLOR, label="not seen"),
    ]
    ship_axes.set(ylim=(0, 1.15 * max([1, *(row["ship_count"] for row in counted)])), ylabel="ships")
    ship_axes.yaxis.set_major_locator(ticker.MaxNLocator(4, integer=True))
    return [*handles, bars]
