"""Analyses the batch experiment: how often answers diverged in one bundle, and whether two bundles agree."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tracebench.bench.bundle import Bundle
from tracebench.bench.plan import PINNED_VARIANT
from tracebench.errors import BadInput
from tracebench.report.formats import csv_table, markdown_table
from tracebench.scoring.intervals import wilson_pct
from tracebench.store import durable

Row = dict[str, Any]
_CONDITIONS = {
    "uncontrolled_batch_variation": ("unpinned", ("baseline", "baseline", 0)),
    "capsule_pinned_replay": ("pinned_replay", ("unpinned", PINNED_VARIANT, 0)),
}


def _first_difference(left: list[int], right: list[int]) -> float:
    """Return the position of the first differing token, as a share of the longer sequence."""
    shared = next((at for at, pair in enumerate(zip(left, right, strict=False)) if pair[0] != pair[1]), None)
    return (min(len(left), len(right)) if shared is None else shared) / max(len(left), len(right))


def divergence_rows(bundle: Bundle) -> list[Row]:
    rows = []
    for mode in (mode.name for mode in bundle.plan.decoding_modes):
        for condition, (cell, reference) in _CONDITIONS.items():
            pairs = [
                (each.tokens, bundle.executions[(mode, *reference, each.request_id)].tokens)
                for each in bundle.executions.values()
                if (each.mode, each.cell) == (mode, cell)
            ]
            valid = [(left, right) for left, right in pairs if left is not None and right is not None]
            positions = [_first_difference(left, right) for left, right in valid if left != right]
            low, high = wilson_pct(len(positions), len(valid)) if valid else (None, None)
            rate = round(100 * len(positions) / len(valid), 3) if valid else None
            rows.append(
                {
                    "mode": mode,
                    "condition": condition,
                    "planned_comparisons": len(pairs),
                    "valid_comparisons": len(valid),
                    "invalid_comparisons": len(pairs) - len(valid),
                    "divergences": len(positions),
                    "sequence_divergence_rate_pct": rate,
                    "wilson_95_lower_pct": low,
                    "wilson_95_upper_pct": high,
                    "mean_normalized_first_difference": round(fmean(positions), 6) if positions else None,
                }
            )
    return rows


def replication_row(first: Bundle, second: Bundle) -> Row:
    for kind, values in (
        ("plans", [each.manifest["plan_sha256"] for each in (first, second)]),
        ("runtimes", [each.environment["runtime_digest"] for each in (first, second)]),
    ):
        if values[0] != values[1]:
            raise BadInput(f"the bundles have different {kind}: {values[0][:16]} and {values[1][:16]}")
    if any(
        first.manifest.get(name) == second.manifest.get(name) for name in ("started_at", "executions_sha256")
    ):
        raise BadInput("the bundles are copies of one run, not two runs")
    mismatches = sum(
        (each.status, each.tokens) != (second.executions[key].status, second.executions[key].tokens)
        for key, each in first.executions.items()
    )
    return {
        "execution_records_compared": len(first.executions),
        "outcome_mismatches": mismatches,
        "identical_execution_outcomes": not mismatches,
    }


def write_tables(folder: Path, stem: str, rows: Sequence[Row], document: Mapping[str, Any]) -> str:
    """Write STEM.csv, STEM.json and STEM.md, and return the Markdown."""
    cells = (["" if value is None else str(value) for value in row.values()] for row in rows)
    markdown = "\n".join(markdown_table(rows[0], cells))
    files = {"csv": csv_table(rows), "json": json.dumps(document, indent=2) + "\n", "md": markdown}
    for suffix, text in files.items():
        durable.write(folder / f"{stem}.{suffix}", text.encode())
    return markdown
