import pytest

from tracebench.evidence.record import Component, Evidence, Signal, State
from tracebench.scoring.profiles import choose, complete


@pytest.mark.parametrize(
    ("asked", "signals", "absent", "name", "waived"),
    [
        ("auto", "", "", "generic", ""),
        ("auto", "retrieval model_call", "", "rag", ""),
        ("auto", "tool_call model_call", "", "generic", ""),
        ("auto", "model_call tabular_model", "", "llm", "index"),
        ("auto", "classifier_model", "", "classifier", "prompt index"),
        ("auto", "tabular_model", "", "tabular", "prompt index"),
        ("auto", "tabular_model opaque_model", "", "generic", ""),
        ("tabular", "retrieval", "", "tabular", "prompt"),
        ("rag", "tabular_model", "config model request_input", "rag", "config"),
        ("generic", "retrieval", "index", "generic", ""),
    ],
)
def test_only_positive_evidence_or_a_declaration_waives_a_component(asked, signals, absent, name, waived):
    profile = choose(asked, set(map(Signal, signals.split())), list(map(Component, absent.split())))
    assert (profile.name, set(profile.waived)) == (name, set(waived.split()))


def test_what_was_found_is_scored_and_the_rest_is_waived_unknown_or_missing():
    needs = {
        Component.PROMPT: (Evidence(State.LOST, "gone"), Evidence(State.MISSING, "none")),
        Component.SEED: (Evidence(State.MISSING, "known to be missing", fix="log it"),),
        Component.BATCH: (Evidence(State.MISSING, "empty cell"),),
    }
    blind = dict.fromkeys((Component.SEED, Component.CONFIG), Evidence(State.UNKNOWN, "403"))
    whole = complete(needs, choose("tabular", (), ()), blind)
    assert {part: whole[part] for part in needs} == needs
    assert [whole[part][0].state for part in (Component.INDEX, Component.CONFIG, Component.MODEL)] == [
        State.NOT_APPLICABLE,
        State.UNKNOWN,
        State.MISSING,
    ]
