"""Plot the simulated benchmark's results for its first workload."""

import io
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from tracebench.bench.simulation import Row

_STYLES = (("#777777", "x"), ("#0072b2", "s"), ("#e69f00", "^"), ("#cc79a7", "D"), ("#009e73", "o"))
_CAVEAT = (
    "Simulated. The vendor-named rows are controlled profiles, and say nothing of what those products can do."
)
_RETENTION_CAVEAT = (
    "Simulated. Artifacts are only named, and each version is kept for the retention after it is replaced."
)
_SHARES = {"replay_sufficient_pct": "Replay sufficient", "artifact_coverage_pct": "Artifact coverage"}


def draw(rows: Sequence[Row], sweep: Sequence[Row]) -> dict[str, bytes]:
    rows, sweep = ([row for row in each if row["workload"] == rows[0]["workload"]] for each in (rows, sweep))
    longest = max(row["horizon_days"] for row in rows)
    last_rows = [row for row in rows if row["horizon_days"] == longest]
    by_horizon = [(rows, "horizon_days", y, title) for y, title in _SHARES.items()]
    by_size = [(last_rows, "evidence_bytes", y, f"{title} at {longest} days") for y, title in _SHARES.items()]
    by_retention = [
        (sweep, x, "artifact_complete_pct", "Requests with all four artifacts")
        for x in ("retention_days", "held_bytes")
    ]
    return {
        "horizon.png": _render_png(by_horizon, "policy", _CAVEAT),
        "storage.png": _render_png(by_size, "policy", _CAVEAT),
        "retention.png": _render_png(by_retention, "horizon_days", _RETENTION_CAVEAT),
    }


def _render_png(panels: Sequence[tuple[Sequence[Row], str, str, str]], series: str, caveat: str) -> bytes:
    figure = Figure((10, 4.2), layout="constrained")
    for axes, (rows, x, y, title) in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        _draw_panel(axes, rows, x, y, series)
        axes.set_title(title, loc="left")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    figure.supxlabel(caveat, fontsize=9, color="#555555")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return picture.getvalue()


def _draw_panel(axes: Any, rows: Sequence[Row], x: str, y: str, series: str) -> None:
    names = list(dict.fromkeys(row[series] for row in rows))
    for at, (name, (colour, marker)) in enumerate(zip(names, cycle(_STYLES), strict=False)):
        points = [(row[x], row[y]) for row in rows if row[series] == name]
        # Series often coincide, so each has a smaller hollow marker than the one before.
        axes.plot(
            *zip(*points, strict=True),
            label=name if series == "policy" else f"audit at {name} days",
            color=colour,
            marker=marker,
            markersize=max(5, 14 - 2 * at),
            markerfacecolor="none",
            drawstyle="default" if series == "policy" else "steps-post",
        )
    if x.endswith("bytes"):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    labels = {"horizon_days": "Horizon, days", "retention_days": "Retention, days"}
    axes.set(xlabel=labels.get(x, "Storage"), ylim=(-6, 106))
    axes.yaxis.set_major_formatter("{x:.0f}%")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
