"""Decide which components each kind of run needs."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from tracebench.evidence.record import (
    ALWAYS_NEEDED,
    CUT_SHORT,
    Component,
    Evidence,
    Gap,
    Needs,
    Signal,
    State,
)

ProfileName = Literal["auto", "generic", "tabular", "classifier", "llm", "rag"]

_WAIVED: Mapping[str, tuple[Component, ...]] = {
    "tabular": (Component.PROMPT, Component.INDEX),
    "classifier": (Component.PROMPT, Component.INDEX),
    "llm": (Component.INDEX,),
}


class Profile(NamedTuple):
    """The kind of a run, the reason for choosing it, and the components that it does not need."""

    name: str
    reason: str
    waived: Mapping[Component, str]


def _infer(signals: Collection[Signal]) -> tuple[str, str]:
    if Signal.RETRIEVAL in signals:
        return "rag", "the run retrieves from an index"
    if Signal.TOOL_CALL in signals:
        return "generic", "the traces call tools, which may use an index"
    if Signal.MODEL_CALL in signals:
        return "llm", "the traces show model calls and no retrieval"
    if Signal.OPAQUE_MODEL not in signals:
        if Signal.CLASSIFIER_MODEL in signals:
            return "classifier", "the model classifies its input, with no prompt"
        if Signal.TABULAR_MODEL in signals:
            return "tabular", "the model is a classical estimator"
    return "generic", "the run's type is unknown, so all nine components are required"


def choose(requested: ProfileName, signals: Collection[Signal], absent: Collection[Component]) -> Profile:
    name, reason = _infer(signals) if requested == "auto" else (requested, "you chose it")
    waived = dict.fromkeys(_WAIVED.get(name, ()), f"not needed by the {name} profile")
    waived |= dict.fromkeys(absent, "declared absent in the config")
    if Signal.RETRIEVAL in signals and Component.INDEX in waived:
        del waived[Component.INDEX]
        reason += "; the index is still required, since the run retrieves"
    return Profile(name, reason, {each: why for each, why in waived.items() if each not in ALWAYS_NEEDED})


def complete(needs: Needs, profile: Profile, blind_spots: Mapping[Component, Evidence]) -> Needs:
    """Mark each component with no evidence as waived, unknown or missing. Existing evidence is kept."""
    completed = dict(needs)
    requests = needs.get(Component.REQUEST, ())
    if unseen := [part for part in requests if part.gap in (*CUT_SHORT, Gap.UNCOUNTED)]:
        blind_spots = dict.fromkeys(Component, unseen[0])  # The unseen decisions may have any component.
    for component in Component:
        parts = needs.get(component, ())
        if any(part.state is not State.MISSING for part in parts):
            continue
        if component in profile.waived:
            completed[component] = (Evidence(State.NOT_APPLICABLE, profile.waived[component]),)
        elif component in blind_spots and not any(part.fix for part in parts):
            completed[component] = (blind_spots[component],)
        elif not parts:
            completed[component] = (Evidence(State.MISSING, "nothing found"),)
    return completed
