"""Decisions as a page for someone who will not read a terminal. The template escapes all its input."""

import json
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from tracebench.capsule.format.entry import WITH_VALUE
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.dossier import Dossier, Dossiers, Names, PayloadReport, StepReport
from tracebench.evidence.record import Component, State
from tracebench.report.page import templates
from tracebench.report.steps import gist
from tracebench.store import instants
from tracebench.text.safe_text import shorten

_FOLDED_FROM, _CUT_AT, _DEEPEST, _MOST_COLUMNS = 700, 200_000, 6, 8
_STEPS = {
    "model": "Ran a model",
    "http": "Asked a server",
    "sql": "Queried a database",
    "tool": "Used a tool",
    "retrieval": "Searched for documents",
    "memory": "Used the conversation's memory",
    "file": "Read a file",
    "clock": "Read the clock",
    "random": "Drew a random value",
    "uuid": "Made a random identifier",
}
_COMPONENTS = {
    Component.MODEL: "Model or program",
    Component.PROMPT: "Instructions to the model",
    Component.CONFIG: "Settings",
    Component.INDEX: "Document collection",
    Component.SEED: "Random state",
    Component.BATCH: "Batch",
    Component.RUNTIME: "Software",
}
_STATES = {
    State.PRESERVED: "Copy kept",
    State.STORED: "Copy kept, under a signature that is not trusted",
    State.PINNED: "Exact version named; no copy kept",
    State.REFERENCE: "Named only; may have changed",
    State.UNKNOWN: "Could not be checked",
    State.MISSING: "Not recorded",
    State.LOST: "Lost",
}
_FORMS = {
    "partial": "Part of it could not be recorded.",
    "redacted": "It was redacted before it was recorded, so it is not all that the system saw or gave.",
    "digest": "Only a fingerprint of it was recorded.",
    "none": "It was not recorded.",
    "erased": "It has been erased.",
    "damaged": "Its record is damaged.",
}
_REPLAYS = {
    "passed": ("Same answer", "It was run again from the record alone, and gave the same answer."),
    "diverged": ("DIFFERENT answer", "It was run again from the record, and gave a different answer."),
    "not_replayable": ("Attempt FAILED", "An attempt to run it again from the record failed."),
}


class Shown(NamedTuple):
    """A value as the page draws it: `text`, named `fields`, a `table` of rows, or a `list`."""

    kind: str
    content: Any
    folded: str | None = None
    """The start of a long value, which is shown while it is closed."""


def _text(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return {True: "yes (true)", False: "no (false)", None: "(none)"}[value]
    if isinstance(value, str | float):
        return (
            format(Decimal(repr(value)), "f")
            if isinstance(value, float) and 1e-12 < abs(value) < 1e-3
            else str(value)
        )
    return json.dumps(value, ensure_ascii=False)


def _is_plain(value: Any) -> bool:
    return not (isinstance(value, dict | list) and value)


def _label(name: str) -> str:
    return name.replace("_", " ").strip() or name


def shown(value: Any, depth: int = 0) -> Shown:
    text = _text(value)
    if len(text) > _CUT_AT:
        return Shown(
            "text", f"{text[:_CUT_AT]}\n[Cut here. The exported file has all of it.]", _preview(text)
        )
    drawn = Shown("text", text) if _is_plain(value) or depth > _DEEPEST else _drawn(value, depth + 1)
    # Fold the long fields of a record, and not the record, so that its short fields stay in sight.
    is_long = len(text) > _FOLDED_FROM and (drawn.kind != "fields" or len(value) > 4 * _MOST_COLUMNS)
    return drawn._replace(folded=_preview(text)) if is_long else drawn


def _preview(text: str) -> str:
    return f"{shorten(' '.join(text[:400].split()), 90)} ({len(text):,} characters)"


def _drawn(value: Any, depth: int) -> Shown:
    if isinstance(value, dict):
        return Shown("fields", [(_label(name), shown(each, depth)) for name, each in value.items()])
    if len(value) == 1:
        return shown(value[0], depth)._replace(folded=None)
    if all(_is_plain(each) and not isinstance(each, str) for each in value):
        return Shown("text", ", ".join(map(_text, value)))
    columns = list(value[0]) if isinstance(value[0], dict) else []
    if 0 < len(columns) <= _MOST_COLUMNS and all(
        isinstance(row, dict) and list(row) == columns and all(map(_is_plain, row.values())) for row in value
    ):
        return Shown(
            "table", [list(map(_label, columns)), *(list(map(_text, row.values())) for row in value)]
        )
    return Shown("list", [shown(each, depth) for each in value])


def _named(value: Any, names: list[Any] | None, prefix: str = "") -> Any:
    """Put names to a row of bare values, or to each of several rows."""
    if not (names and isinstance(value, list) and value):
        return value
    if all(isinstance(each, list) for each in value):
        return [_named(each, names, prefix) for each in value]
    labels = [f"{prefix}{each}" for each in names]
    is_row = len(value) == len(set(labels)) and all(map(_is_plain, value))
    return dict(zip(labels, value, strict=True)) if is_row else value


def asked(value: Any, names: Names | None) -> Shown:
    return shown(_named(value, names.features if names else None))


def _with_classes(value: Any, names: Names | None) -> Any:
    kinds = {"predict_proba": "probability of class ", "predict_log_proba": "log probability of class "}
    prefix = {**kinds, "decision_function": "score of class "}.get((names and names.method) or "")
    return _named(value, names.classes, prefix) if names and prefix else value


def answered(value: Any, names: Names | None) -> Shown:
    return shown(_with_classes(value, names))


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{_label(name)}: {_brief(each)}" for name, each in list(value.items())[:6])
    return ", ".join(map(_brief, value[:6])) if isinstance(value, list) and value else _text(value)


def brief_request(dossier: Dossier) -> str:
    if dossier.request.form not in WITH_VALUE:
        return caveat(dossier.request) or ""
    return shorten(
        _brief(_named(dossier.request.value, dossier.names.features if dossier.names else None)), 100
    )


def brief_answer(dossier: Dossier) -> str:
    if dossier.output.form not in WITH_VALUE:
        return caveat(dossier.output) or ""
    failed = "It failed: " if dossier.ending == "raised" else ""
    return failed + shorten(_brief(_with_classes(dossier.output.value, dossier.names)), 140)


def caveat(payload: PayloadReport) -> str | None:
    return None if payload.form == "full" else _FORMS.get(payload.form, "It could not be read.")


def step_title(step: StepReport) -> str:
    return _STEPS.get(step.kind, "Step")


def versions(dossier: Dossier) -> Iterator[tuple[str, str, str, str | None, str | None]]:
    """What was in force: its kind, how it is kept, its description, its fingerprint, and its text if that is short."""
    for component, label in _COMPONENTS.items():
        for part in dossier.components.get(component, ()):
            if part.state is not State.NOT_APPLICABLE:
                text = None if dossier.replayer and component is not Component.PROMPT else part.text
                is_named = (
                    component is Component.RUNTIME and part.state is State.PRESERVED and not part.has_packages
                )
                kept = "Versions listed; no copy kept" if is_named else _STATES.get(part.state, part.state)
                yield label, kept, part.source, part.tree, text
    if Component.MODEL not in dossier.components:
        yield _COMPONENTS[Component.MODEL], _STATES[State.MISSING], "", None, None


def replay(dossier: Dossier) -> tuple[str, str]:
    """In brief, and in full."""
    if dossier.replay:
        brief, full = _REPLAYS[dossier.replay]
        if dossier.replay == "passed" and any(each.replay == "from_record" for each in dossier.steps):
            full += " Servers, databases, tools and hosted models were not asked again: their recorded answers were used."
        return brief, full
    if not dossier.replayer:
        return "Cannot be", "It cannot be run again from the record, which only shows what happened."
    others = dossier.run_proof
    if others and others.state == "failed":
        return (
            "No",
            "It has not been run again. Other decisions of the same job were, and did NOT give their answers.",
        )
    return "No", "It has not been shown to give the same answer when it is run again."


def moment(time: datetime) -> str:
    return f"{time.day} {time:%B %Y, %H:%M:%S} UTC"


def conversations(decisions: list[Dossier]) -> list[tuple[str | None, list[tuple[int, Dossier]]]]:
    """The decisions with their numbers. Those of one conversation are together, at the place of its first."""
    groups: dict[str | int, list[tuple[int, Dossier]]] = {}
    for number, dossier in enumerate(decisions, 1):
        groups.setdefault(dossier.session or number, []).append((number, dossier))
    return [(key if isinstance(key, str) else None, members) for key, members in groups.items()]


def dossiers_html(result: Dossiers, query: Query) -> str:
    withheld = [each for each in result.decisions if query.subject is not None and each.subjects > 1]
    own = sorted((each for each in result.decisions if each not in withheld), key=lambda each: each.time)
    words = (
        asked,
        answered,
        brief_answer,
        brief_request,
        gist,
        caveat,
        conversations,
        moment,
        replay,
        shown,
        step_title,
        versions,
    )
    page = templates().get_template("dossiers.html")
    return str(
        page.render(
            result=result,
            query=query,
            decisions=own,
            withheld=withheld,
            to_datetime=instants.to_datetime,
            now=instants.to_datetime(instants.now()),
            **{each.__name__: each for each in words},
        )
    )
