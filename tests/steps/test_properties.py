"""What must hold of any value, any batch's steps and any start-up."""

import ast
import dataclasses
import json

import yaml
from hypothesis import given
from hypothesis import strategies as st

from tracebench.capsule.format import objects, payloads, steps
from tracebench.process.known_secrets import masked_file
from tracebench.source import statements
from tracebench.steps import batches
from tracebench.steps.functions import argument_namer, call_by_name
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.replaying_tape import ReplayingTape
from tracebench.steps.tape import StepRequest
from tracebench.text.safe_text import has_signs_of_secrets, mask_secrets


@dataclasses.dataclass
class Box:
    inside: object


HARMLESS = st.text('abc é\n"$', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | HARMLESS | st.frozensets(st.integers()),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(HARMLESS, inner) | inner.map(Box),
    max_leaves=8,
)
PIECES = "password api_key access_token token sig = : ? & @ // https me sk- hf_ ghp_ AKIA Bearer eyJ < > pw . \" ' 1 a1b2c3d4e5f6g7h8i9"


@given(VALUES)
def test_a_value_comes_back_with_its_classes(value):
    assert objects.rebuild(objects.encode(value)) == value


@given(st.lists(st.sampled_from([*PIECES.split(), " "]), max_size=9).map("".join))
def test_the_quick_search_misses_nothing_that_would_be_masked(text):
    assert mask_secrets(text) == text or has_signs_of_secrets(payloads.encode([text]).decode("latin-1"))


@given(st.lists(st.integers(), max_size=4), st.dictionaries(st.sampled_from("xyz"), st.integers()))
def test_a_call_is_made_again_as_it_was_made(args, kwargs):
    def function(a=0, /, b=0, *rest, x=0, **others):
        return a, b, rest, x, others

    named = argument_namer(function)(tuple(args), kwargs)
    assert call_by_name(function, named, list(named)[: len(named) - len(kwargs)]) == function(*args, **kwargs)


@given(st.lists(st.tuples(st.integers(0, 2), VALUES), max_size=6), st.randoms())
def test_equal_requests_get_their_answers_in_order_whatever_lies_between(calls, draw):
    recording = RecordingTape()
    for request, answer in calls:
        recording.call("step", lambda: StepRequest("f", request), lambda: answer)  # noqa: B023
    replaying = ReplayingTape(steps.decode(steps.encode(recording.close())), lambda *_: False)
    order = draw.sample([request for request, _ in calls], len(calls))
    got = [(request, replaying.call("step", lambda: StepRequest("f", request), list)) for request in order]  # noqa: B023
    assert sorted(got, key=lambda each: each[0]) == sorted(calls, key=lambda each: each[0])
    assert replaying.close()["difference"] is None


PEOPLE = ['ann "81"', "bob-é", "cat\n83"]
NAMED = st.lists(st.sampled_from(PEOPLE), max_size=2)


@given(st.lists(st.tuples(NAMED, NAMED), max_size=5), st.integers(0, 2))
def test_erasing_a_row_leaves_no_step_that_names_it_and_a_whole_batch_has_every_step(calls, erased):
    tape = RecordingTape()
    for asked, answered in calls:
        tape.call("sql", lambda: StepRequest("select", asked), lambda: answered)  # noqa: B023
    trail = tape.close()
    rows = list(map(steps.decode, batches.split(trail, [[each] for each in PEOPLE], ["select"])))
    assert batches.joined(rows).steps == trail.steps
    left = batches.joined(rows[:erased] + rows[erased + 1 :]).steps
    assert not [
        each
        for each in left
        if PEOPLE[erased] in payloads.decode(each.request) + payloads.decode(each.output)
    ]


LINES = [
    "a = b",
    "import os, re",
    "with open(a) as b, c: d = 1",
    "def f(x): return [x + a for a in b]",
    "a.k = 1",
    "class K: a = c",
]


@given(st.lists(st.sampled_from(LINES), max_size=6), st.integers(1, 7))
def test_a_statement_is_found_again_by_its_number_and_none_is_past_the_running_line(lines, running):
    source = "\n".join(lines)
    again = statements.all_statements(ast.parse(source))
    for each in statements.top_level_statements(ast.parse(source), "", running, ()):
        assert ast.dump(statements.statement_part(again[each.number], each.part)) == ast.dump(each.node)
        assert each.node.lineno < running or lines[running - 1].startswith(("with", "def", "class"))
        assert each.on_call.reads == ({"b"} if isinstance(each.node, ast.FunctionDef) else set())


@given(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), st.sampled_from(["\n", "\r\n"]), HARMLESS)
def test_a_file_keeps_its_encoding_and_still_parses_without_its_secret(encoding, newline, note):
    text = f"password: hunter2{newline}note: {json.dumps(note)} # é{newline}"
    clean = masked_file(text.encode(encoding), "settings.yaml").decode(encoding)
    assert yaml.safe_load(clean) == {"password": "***", "note": note} and clean.endswith(f"é{newline}")
