"""The clock is recorded under any spelling, and beside the libraries that fake it."""

import datetime
import random
from unittest import mock

import pytest

import tracebench
from tracebench.capsule.format import payloads
from tracebench.capsule.format.steps import Step, Trail
from tracebench.capture.job import JobCapture
from tracebench.steps.context import TapePosition, at_position
from tracebench.steps.replaying_tape import ReplayingTape


@pytest.mark.cold
def test_subclasses_and_defaults_that_were_bound_early_replay(ran):
    job = ran(
        """
        import dataclasses, datetime as dt, time, zoneinfo
        import attrs, pandas as pd, pydantic, tracebench

        class Stamp(dt.datetime):
            def label(self):
                return f"at {self}"

        class Shifted(Stamp):
            @classmethod
            def now(cls, tz=None):
                return super().now(tz)

        class Day(dt.date):
            pass

        @dataclasses.dataclass
        class Note:
            at: dt.datetime = dataclasses.field(default_factory=dt.datetime.now)
            seconds: float = dataclasses.field(default_factory=time.time)

        @attrs.define
        class Slip:
            at: dt.datetime = attrs.field(factory=dt.datetime.utcnow)

        class Line(pydantic.BaseModel):
            at: dt.datetime = pydantic.Field(default_factory=dt.datetime.now)

        class Letter(pydantic.BaseModel):
            lines: list[Line]

        def age(clock=time.time_ns):
            return clock()

        now = dt.datetime.now
        tracebench.autolog()

        @tracebench.step
        def received():
            return Stamp(2020, 1, 2, fold=1)

        WAYS = [
            lambda: [Stamp.now(), Stamp.now().label(), Stamp.today().label(), Stamp.utcnow(), received().label()],
            lambda: [Shifted.now(zoneinfo.ZoneInfo("Asia/Tokyo")).label(), type(Day.today()).__name__, time.time()],
            lambda: [pd.Timestamp.now(), pd.Timestamp.now("UTC"), pd.Timestamp.today(), pd.to_datetime("now")],
            lambda: [Note(), Slip().at, Line(), Letter(lines=[{}]), age(), now()],
        ]
        decide = tracebench.decision(lambda way: WAYS[way]())
        for way in range(4):
            decide(way)
        """,
        environment={"TRACEBENCH_AUTOLOG": ""},
    )
    assert job.answers()[0][0].startswith("20") and job.answers()[0][4] == "at 2020-01-02 00:00:00"
    job.assert_exact(4)
    assert not (gaps := job.audit()["gaps"]), str(gaps)


FAKES = {
    "time_machine": "time_machine.travel(981_173_106, tick=False)",
    "freezegun": "freezegun.freeze_time('2001-02-03 04:05:06')",
}


@pytest.mark.cold
@pytest.mark.parametrize("library", FAKES)
@pytest.mark.parametrize("first", ["tracebench", "import", "start"])
def test_the_job_sees_a_faked_time_and_the_replay_sees_it_too(ran, library, first):
    begin = f"import {library}; fake = {FAKES[library]}"
    job = ran(
        f"""
        import clock, tracebench
        {begin if first != "tracebench" else ""}
        {"fake.start()" if first == "start" else ""}
        tracebench.autolog()
        decide = tracebench.decision(clock.read)
        {begin if first == "tracebench" else ""}
        {"fake.start()" if first != "start" else ""}
        decide(), fake.stop(), decide(), fake.start(), decide(), fake.stop()
        """,
        clock="""
        import datetime, time
        from datetime import date
        from time import time as seconds

        def read():
            return [datetime.datetime.now(datetime.UTC), date.today().year, time.time(), seconds(), time.gmtime()[0]]
        """,
        environment={"TRACEBENCH_AUTOLOG": "1" if first == "tracebench" else ""},
    )
    faked, real, again = job.answers()
    assert faked == again == ["2001-02-03 04:05:06+00:00", 2001, 981_173_106, 981_173_106, 2001]
    assert not job.audit()["gaps"]
    assert real[1] > 2001 and min(real[2:4]) > 1e9
    assert job.assert_exact(3) and not job.audit()["gaps"]


def test_a_date_that_was_recorded_as_a_reading_of_time_still_replays():
    trail = Trail([Step(1, "clock", "time.time", output=payloads.encode([1e9]), use="optional")])
    JobCapture.current().steps.install_all()
    with at_position(TapePosition(ReplayingTape(trail, lambda *_: False))):
        today = datetime.date.today()  # noqa: DTZ011
    assert (today.year, today.month) == (2001, 9)


def test_a_patch_of_the_random_class_is_obeyed_after_a_decision():
    decide = tracebench.decision(lambda: random.uniform(0, 8))
    with tracebench.record():
        decide()
        for patch in ({"return_value": 0.25}, {"new": lambda self: 0.25}):
            with mock.patch.object(random.Random, "random", **patch):
                assert decide() == random.uniform(0, 8) == 2
        assert decide() != 2
