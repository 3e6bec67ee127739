"""Renders a run's or a fleet's report as one self-contained HTML page.

The templates escape all their input.
"""

import base64
import difflib
import hashlib
import re
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from tracebench.evidence.record import Component
from tracebench.report import fleet_words, formats
from tracebench.report.fleet_model import Fleet, Outlook, Rows
from tracebench.report.fleet_totals import Outlooks
from tracebench.report.model import Audit, Quoted
from tracebench.text.safe_text import counted, printable

MAX_ROWS = 2000
_MAX_REPLAYS = 20


class _Lane(NamedTuple):
    """One component's row in the timeline chart."""

    component: Component
    outlook: Outlook
    points: str
    """The share of runs that have the component, over time, as a polygon in a box of 100 by 100."""
    held_at_end: int


def _lanes(outlooks: Mapping[Component, Outlook], today: date, days: int) -> Iterator[_Lane]:
    for component, outlook in outlooks.items():
        held, points = outlook.held, ["0,100"]
        losses = [(100 * (day - today).days / days, runs) for day, runs in outlook.losses.items()]
        for x, runs in [(0, 0), *(each for each in losses if each[0] < 100), (100, 0)]:
            points += [
                f"{x:.1f},{100 - 100 * each / (outlook.needed or 1):.1f}" for each in (held, held - runs)
            ]
            held -= runs
        yield _Lane(component, outlook, " ".join([*points, "100,100"]), held)


def _timeline(outlooks: Mapping[Component, Outlook], today: date, days: int) -> dict[str, Any]:
    days = min(max(days, 1), (date.max - today).days or 1)
    ticks = [today + timedelta(min(days * half // 2, (date.max - today).days)) for half in range(3)]
    return {"lanes": list(_lanes(outlooks, today, days)), "ticks": ticks}


def marked(quoted: Quoted) -> list[list[tuple[str, bool]]]:
    """Split the recorded and the replayed output into spans, with True for each span that the other lacks."""
    recorded, replayed = (
        re.findall(r"\s+|[\w.+-]+|.", text, re.DOTALL) for text in (quoted.recorded, quoted.replayed)
    )
    steps = difflib.SequenceMatcher(None, recorded, replayed).get_opcodes()
    return [
        [("".join(recorded[start:end]), kind != "equal") for kind, start, end, _, _ in steps],
        [("".join(replayed[start:end]), kind != "equal") for kind, _, _, start, end in steps],
    ]


def _readable(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _asset(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text("utf-8")


@cache
def templates() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,}".format, readable=_readable)
    environment.filters.update(expiry_cells=fleet_words.expiry_cells)
    environment.globals.update(
        asset=_asset,
        digest=lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(),
        components=list(Component),
        formats=formats,
        words=fleet_words,
        counted=counted,
        marked=marked,
    )
    return environment


def as_html(audit: Audit) -> str:
    outlooks = Outlooks(today := audit.as_of.date())
    outlooks.add(audit)
    timeline = _timeline(outlooks.result(), today, audit.horizons[-1].days)
    return str(templates().get_template("run.html").render(audit=audit, **timeline))


def fleet_html(fleet: Fleet, rows: Rows) -> Iterator[str]:
    shown = fleet_words.worst_runs(rows(), fleet, MAX_ROWS)
    replayed = [
        row for row in shown if row.audit and row.audit.replay and row.audit.replay.verdict != "exact"
    ]
    timeline = _timeline(fleet.components, fleet.as_of.date(), fleet.horizons[-1].days)
    page = templates().get_template("fleet.html")
    yield from page.generate(
        fleet=fleet,
        training=fleet_words.training_cells(rows(), MAX_ROWS) if fleet.training_runs else [],
        rows=shown,
        replayed=replayed,
        most_replays=_MAX_REPLAYS,
        **timeline,
    )
