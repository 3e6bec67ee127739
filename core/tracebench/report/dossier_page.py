"""Renders decisions as an HTML page for a non-technical reader. The template escapes all its input."""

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

_FOLDED_FROM, _CUT_AT, _DEEPEST, _MAX_COLUMNS = 700, 200_000, 6, 8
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
    "partial": "Part of this value could not be recorded.",
    "redacted": "This value was redacted before it was recorded, so the system saw or gave more than is shown.",
    "digest": "Only a fingerprint of this value was recorded.",
    "none": "This value was not recorded.",
    "unpaired": "The answer is not shown: the model reordered the requests that it was given together, so the recorded answer may be another person's.",
    "erased": "This value has been erased.",
    "damaged": "The record of this value is damaged.",
}
_REPLAYS = {
    "passed": ("Same answer", "The decision was run again from the record alone, and gave the same answer."),
    "diverged": (
        "DIFFERENT answer",
        "The decision was run again from the record, and gave a different answer.",
    ),
    "not_replayable": ("Attempt FAILED", "An attempt to run the decision again from the record failed."),
}


class Rendered(NamedTuple):
    """A value as the page draws it: `text`, named `fields`, a `table` of rows, or a `list`."""

    kind: str
    content: Any
    folded: str | None = None
    """The start of a long value, which is shown while it is closed."""


def _text(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return {True: "yes (true)", False: "no (false)", None: "(none)"}[value]
    if isinstance(value, float) and 1e-12 < abs(value) < 1e-3:
        return format(Decimal(repr(value)), "f")  # Avoid scientific notation.
    if isinstance(value, str | float):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def _is_plain(value: Any) -> bool:
    return not (isinstance(value, dict | list) and value)


def _label(name: str) -> str:
    return name.replace("_", " ").strip() or name


def render(value: Any, depth: int = 0) -> Rendered:
    text = _text(value)
    if len(text) > _CUT_AT:
        cut = f"{text[:_CUT_AT]}\n[Cut here. The exported file has the whole value.]"
        return Rendered("text", cut, _preview(text))
    rendered = (
        Rendered("text", text)
        if _is_plain(value) or depth > _DEEPEST
        else _render_container(value, depth + 1)
    )
    # Fold the long fields of a record, and not the record, so that its short fields stay in sight.
    is_long = len(text) > _FOLDED_FROM and (rendered.kind != "fields" or len(value) > 4 * _MAX_COLUMNS)
    return rendered._replace(folded=_preview(text)) if is_long else rendered


def _preview(text: str) -> str:
    return f"{shorten(' '.join(text[:400].split()), 90)} ({len(text):,} characters)"


def _render_container(value: Any, depth: int) -> Rendered:
    if isinstance(value, dict):
        return Rendered("fields", [(_label(name), render(each, depth)) for name, each in value.items()])
    if len(value) == 1:
        return render(value[0], depth)._replace(folded=None)
    if all(_is_plain(each) and not isinstance(each, str) for each in value):
        return Rendered("text", ", ".join(map(_text, value)))
    columns = list(value[0]) if isinstance(value[0], dict) else []
    if 0 < len(columns) <= _MAX_COLUMNS and all(
        isinstance(row, dict) and list(row) == columns and all(map(_is_plain, row.values())) for row in value
    ):
        rows = (list(map(_text, row.values())) for row in value)
        return Rendered("table", [list(map(_label, columns)), *rows])
    return Rendered("list", [render(each, depth) for each in value])


def _label_row(value: Any, names: list[Any] | None, prefix: str = "") -> Any:
    """Label the values of a row, or of each of several rows, with their column names."""
    if not (names and isinstance(value, list) and value):
        return value
    if all(isinstance(each, list) for each in value):
        return [_label_row(each, names, prefix) for each in value]
    labels = [f"{prefix}{each}" for each in names]
    is_row = len(value) == len(set(labels)) and all(map(_is_plain, value))
    return dict(zip(labels, value, strict=True)) if is_row else value


def render_request(value: Any, names: Names | None) -> Rendered:
    return render(_label_row(value, names.features if names else None))


def _with_classes(value: Any, names: Names | None) -> Any:
    kinds = {"predict_proba": "probability of class ", "predict_log_proba": "log probability of class "}
    prefix = {**kinds, "decision_function": "score of class "}.get((names and names.method) or "")
    return _label_row(value, names.classes, prefix) if names and prefix else value


def render_answer(value: Any, names: Names | None) -> Rendered:
    return render(_with_classes(value, names))


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{_label(name)}: {_brief(each)}" for name, each in list(value.items())[:6])
    return ", ".join(map(_brief, value[:6])) if isinstance(value, list) and value else _text(value)


def brief_request(dossier: Dossier) -> str:
    if dossier.request.form not in WITH_VALUE:
        return caveat(dossier.request) or ""
    features = dossier.names.features if dossier.names else None
    return shorten(_brief(_label_row(dossier.request.value, features)), 100)


def brief_answer(dossier: Dossier) -> str:
    if dossier.output.form not in WITH_VALUE:
        return caveat(dossier.output) or ""
    failed = "It failed: " if dossier.ending == "raised" else ""
    return failed + shorten(_brief(_with_classes(dossier.output.value, dossier.names)), 140)


def caveat(payload: PayloadReport) -> str | None:
    return None if payload.form == "full" else _FORMS.get(payload.form, "This value could not be read.")


def step_title(step: StepReport) -> str:
    return _STEPS.get(step.kind, "Step")


def versions(dossier: Dossier) -> Iterator[tuple[str, str, str, str | None, str | None]]:
    """Yield a table row for each part of the context: label, state, source, digest, and its text if that is short."""
    for component, label in _COMPONENTS.items():
        for part in dossier.components.get(component, ()):
            if part.state is not State.NOT_APPLICABLE:
                text = None if dossier.replayer and component is not Component.PROMPT else part.text
                kept = _STATES.get(part.state, part.state)
                if component is Component.RUNTIME and part.state is State.PRESERVED and not part.has_packages:
                    kept = "Versions listed; no copy kept"
                yield label, kept, part.source, part.tree, text
    if Component.MODEL not in dossier.components:
        yield _COMPONENTS[Component.MODEL], _STATES[State.MISSING], "", None, None
    for gap in dossier.gaps:
        yield "Also used", _STATES[State.MISSING], gap.sentence(), None, None


def replay_status(dossier: Dossier) -> tuple[str, str]:
    """Say whether the decision was run again: as a short label, and as a sentence."""
    if dossier.replay:
        brief, full = _REPLAYS[dossier.replay]
        if dossier.replay == "passed" and any(each.replay == "from_record" for each in dossier.steps):
            full += " Servers, databases, tools and hosted models were not asked again: their recorded answers were used."
        return brief, full
    if not dossier.replayer:
        return "Not possible", "The record shows what happened, but is not enough to run the decision again."
    if dossier.run_proof and dossier.run_proof.state == "failed":
        others = "Other decisions of the same job were, and did NOT give their recorded answers."
        return "No", f"This decision has not been run again. {others}"
    return "No", "This decision has not been shown to give the same answer when it is run again."


def format_time(time: datetime) -> str:
    return f"{time.day} {time:%B %Y, %H:%M:%S} UTC"


def conversations(decisions: list[Dossier]) -> list[tuple[str | None, list[tuple[int, Dossier]]]]:
    """Number the decisions, and group those of each conversation at the place of its first decision."""
    groups: dict[str | int, list[tuple[int, Dossier]]] = {}
    for number, dossier in enumerate(decisions, 1):
        groups.setdefault(dossier.session or number, []).append((number, dossier))
    return [(key if isinstance(key, str) else None, members) for key, members in groups.items()]


def own_state(dossier: Dossier, subject: str | None) -> dict[str, Any]:
    """Return the state that is keyed by the subject. The rest may be about other people."""
    return {
        each.name: "no value on record" if each.absent else each.value
        for each in dossier.state
        if each.is_about(subject)
    }


def dossiers_html(result: Dossiers, query: Query) -> str:
    withheld = [each for each in result.decisions if query.subject is not None and each.subjects > 1]
    disclosed = sorted(
        (each for each in result.decisions if each not in withheld), key=lambda each: each.time
    )
    renderers = render_request, render_answer, render, brief_request, brief_answer, gist
    helpers = (
        caveat,
        conversations,
        format_time,
        own_state,
        replay_status,
        step_title,
        versions,
        instants.to_datetime,
    )
    functions = {each.__name__: each for each in (*renderers, *helpers)}
    page, now = templates().get_template("dossiers.html"), instants.to_datetime(instants.now())
    return str(
        page.render(functions, result=result, query=query, decisions=disclosed, withheld=withheld, now=now)
    )
