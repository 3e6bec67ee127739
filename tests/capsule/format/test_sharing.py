"""A value that explodes as a tree is refused. None of these tests would ever end if it were written out."""

import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pydantic
import pytest

import tracebench
from tests.support.cli import shares
from tests.support.recordings import home
from tracebench.capsule.format import objects, payloads, sharing
from tracebench.steps.requests import encode_error


@dataclasses.dataclass
class Pair:
    left: object
    right: object


class Checked(pydantic.BaseModel):
    left: object
    right: object


DOUBLINGS = {
    "list": lambda part: [part, part],
    "tuple": lambda part: (part, b"x", part),
    "dict": lambda part: {"a": part, "b": part},
    "numbered": lambda part: {1: part, 2: [part]},
    "dataclass": lambda part: Pair(part, part),
    "pydantic": lambda part: Checked(left=part, right=part),
    "array": lambda part: np.fromiter([part, part], object),
    "frame": lambda part: pd.DataFrame({"a": np.fromiter([part, part], object)}),
}


def doubled(double, times=45):
    part = None
    for _ in range(times):
        part = double(part)
    return part


@pytest.mark.parametrize("kind", DOUBLINGS)
def test_shared_parts_that_explode_are_refused_by_every_writer(kind):
    value = doubled(DOUBLINGS[kind], 24 if kind == "frame" else 31)
    for encode in (payloads.encode, objects.encode, lambda each, _: payloads.to_nodes([each])):
        with pytest.raises(payloads.Unsupported, match="shared parts"):
            encode({"password": "hunter2", "value": value}, [])
    assert payloads.deep_copies([[1], value]) == [[1], payloads.Unkept(type(value).__qualname__)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: doubled(lambda part: frozenset({part, (part,)}), 31),
        lambda: doubled(lambda part: SimpleNamespace(a=part, b=part), 31),
        lambda: [[0] * 100_000] * 100_000,
        lambda: ["x" * 1_000_000] * 100_000,
        lambda: [{key: 1} for key in ["x" * 10_000_000] * 10_000],
        lambda: [1 << 8_000_000] * 100_000,
        lambda: [np.zeros(1_000_000)] * 100_000,
        lambda: np.broadcast_to(0.0, (1 << 20, 1 << 20)),
    ],
)
def test_other_ways_to_repeat_are_refused(make):
    with pytest.raises(payloads.Unsupported, match="shared parts"):
        objects.encode(make(), [])


def test_ordinary_sharing_is_written_as_if_each_part_were_a_copy():
    settings, prompt = {"scale": [0.5] * 20, "mark": b"x"}, "p" * 20_000
    rows = [{"id": at, "settings": settings, "prompt": prompt} for at in range(300)]
    copied = payloads.decode(data := payloads.encode(rows))
    assert copied == rows and payloads.encode(copied) == data


def test_the_measure_agrees_with_counting_the_tree():
    def items(value):
        return sum(1 + items(each) for each in value)

    draw = random.Random(25)
    for _ in range(100):
        parts = [[]]
        for _ in range(8):
            parts.append(draw.choices(parts, k=draw.randint(0, 3)))
        (size := sharing._TreeSize(lambda _: None)).add(parts)
        assert (size.items, size.items - size.repeated_items) == (
            items(parts),
            len(parts) + sum(map(len, parts)),
        )


def test_an_error_that_holds_such_a_value_is_stored_without_it():
    assert payloads.decode(encode_error(ValueError(doubled(DOUBLINGS["list"]))))["raised"] == "ValueError"


def test_a_handed_decision_is_kept_without_such_an_answer():
    with tracebench.record() as recorder:
        recorder.decision("kept", "kept")
        recorder.decision("asked", doubled(DOUBLINGS["list"]))
    run = next(home().glob("store/runs/*"))
    assert [each.output_form for each in tracebench.read_decisions(run)] == ["full", "none"]


def test_it_is_a_gap_wherever_a_decision_holds_it(ran):
    job = ran("""
        import tracebench

        def shared(width=2, times=31):
            part = []
            for _ in range(times):
                part = [part] * width
            return part

        TABLE = shared(400, 8)

        @tracebench.step
        def look(given=None):
            return 1 if given else shared()

        @tracebench.decision
        def decide(where, given=None):
            return {"answer": shared, "result": lambda: len(look()), "asked": lambda: look(shared())}.get(where, int)()

        @tracebench.decision
        def reading():
            return len(TABLE)

        decide("answer"), decide("result"), decide("asked"), decide("request", shared()), reading()
    """)
    audit = job.audit()
    assert audit["decisions"] == 5 and shares(audit)[0] <= 20
    for place in ("its answer", "its arguments", "the step look"):
        assert f"{place}, since the value's shared parts" in str(audit)
