"""`@tracebench.decision` and `@tracebench.step`, from the call to its replay."""

import inspect
from pathlib import Path

import cloudpickle
import pytest

import tracebench
from tests.support.cli import shares
from tracebench.capsule.format.steps import STEP_LIMIT

EVERY_SORT = """
    import asyncio, os, tracebench

    def touch(what):
        with open(os.environ["WORLD"] + "/touched", "a") as world:
            print(what, file=world)
        return os.urandom(4).hex()

    @tracebench.step
    def look(who, *more, depth=1):
        if who == "nobody":
            raise KeyError(who)
        return touch(who)

    @tracebench.step
    async def alook(who):
        return touch(who)

    @tracebench.step
    def pages(who):
        yield from (touch(who), touch(who))
        raise ConnectionError(104, "reset")

    @tracebench.step
    async def apages(who):
        yield touch(who)
        yield touch(who)

    @tracebench.decision(subject="who")
    def plain(who, *more, loud=False):
        return [look(who, *more, depth=2), loud]

    @tracebench.decision(subject=lambda who: who.upper())
    async def waiting(who):
        return await asyncio.gather(alook(who), alook(who))

    @tracebench.decision
    def streaming(who):
        try:
            yield from pages(who)
        except ConnectionError as error:
            yield error.errno
        raise ValueError("no more")

    @tracebench.decision
    async def astreaming(who):
        async for page in apages(who):
            yield page

    async def read(source):
        return [each async for each in source]

    plain("ann", 1, 2, loud=True)
    try:
        plain("nobody")
    except KeyError:
        pass
    asyncio.run(waiting("bob"))
    try:
        list(streaming("cat"))
    except ValueError:
        pass
    left = streaming("dan")
    next(left)
    touch("between two items")
    left.close()
    asyncio.run(read(astreaming("eve")))
"""


def test_every_sort_of_function_replays_and_touches_nothing(ran):
    job = ran(EVERY_SORT)
    before, shown = Path("touched").read_text(), job.shown()
    assert job.assert_exact(6)["steps"] == {"rerun": 0, "from_record": 7}
    assert Path("touched").read_text() == before and shares(job.audit()) == [100] * 3
    assert [each["ending"] for each in shown] == [
        "returned",
        "raised",
        "returned",
        "raised",
        "stopped",
        "returned",
    ]
    [step] = shown[0]["steps"]
    assert (step["kind"], step["name"], step["request"]) == (
        "step",
        "look",
        {"who": "ann", "*more": [1, 2], "depth": 2},
    )
    assert shown[0]["output"]["value"] == [step["output"], True]
    assert shown[1]["output"]["value"] == {"raised": "KeyError", "message": "'nobody'"}
    assert [len(job.shown("--subject", who)) for who in ("ann", "BOB")] == [1, 1]
    assert "pass --trust-code" in job.cli("replay", job.run).out


def test_a_replay_gets_the_objects_that_the_decision_got(ran):
    job = ran(
        """
        import tracebench
        from lookups import Request, fetch

        @tracebench.decision(subject=lambda request: request.who)
        def decide(request):
            found = fetch(request)
            return {
                "kinds": [type(each).__name__ for each in found],
                "set": request.model_dump(exclude_unset=True),
                "sum": found[0].total() + found[1].x + found[2].value + len(found[3]) + found[4].size,
                "same": found[0],
            }

        decide(Request(who="ann"))
        """,
        lookups="""
        import dataclasses, decimal, enum, typing, pydantic, tracebench

        class Request(pydantic.BaseModel):
            who: str
            amount: decimal.Decimal = decimal.Decimal("1.5")

        @dataclasses.dataclass(frozen=True, slots=True)
        class File:
            debts: list
            def total(self):
                return sum(self.debts)

        class Point(typing.NamedTuple):
            x: int

        class Grade(enum.IntEnum):
            A = 1

        class Box:
            def __init__(self):
                self.size = 3

        @tracebench.step
        def fetch(request):
            return File([1, 2]), Point(4), Grade.A, {"a", "b"}, Box()
        """,
    )
    assert job.answers() == [
        {
            "kinds": ["File", "Point", "Grade", "set", "Box"],
            "set": {"who": "ann"},
            "sum": 13,
            "same": {"debts": [1, 2]},
        }
    ]
    job.assert_exact(1)


def test_the_clock_ids_and_random_numbers_come_back(ran):
    job = ran("""
        import dataclasses, datetime as dt, random, time
        from random import choice, random as chance
        from time import perf_counter, time as seconds
        from uuid import uuid4
        import numpy as np, pydantic, tracebench

        class Answer(pydantic.BaseModel):
            at: dt.datetime = pydantic.Field(default_factory=dt.datetime.now)
            id: object = pydantic.Field(default_factory=uuid4)

        own, fast, STARTED = random.Random(), np.random.default_rng(), dt.datetime.now()

        @tracebench.decision
        def decide():
            cards = list(range(9))
            random.shuffle(cards)
            return [
                Answer(), uuid4(), cards, choice("abcdef"), chance(), seconds(), perf_counter(), time.time_ns(), dt.date.today(),
                dt.datetime.now(dt.UTC), time.strftime("%c"), time.gmtime().tm_sec, own.random(), fast.random(),
                np.random.rand(), np.random.default_rng().random(), STARTED, random.gauss(),
            ]

        decide(), decide()
    """)
    job.assert_exact(2)
    assert job.replayed("--decision", job.shown()[1]["id"])["verdict"] == "exact"
    assert {"clock", "random", "uuid"} == set(job.kinds()[0])


def test_concurrent_steps_keep_their_own_answers_and_their_order(ran):
    job = ran("""
        import asyncio, threading, time, tracebench
        from concurrent.futures import ThreadPoolExecutor, as_completed

        delays = iter([0.3, 0.1, 0.2] * 9)

        @tracebench.step
        def quote():
            time.sleep(delay := next(delays))
            return delay

        @tracebench.step
        async def aquote():
            await asyncio.sleep(delay := next(delays))
            return delay

        @tracebench.decision
        def in_threads():
            with ThreadPoolExecutor(3) as pool:
                asked = [pool.submit(quote) for _ in range(3)]
                return [each.result() for each in as_completed(asked)], [each.result() for each in asked]

        @tracebench.decision
        async def in_tasks(who):
            asked = [asyncio.create_task(aquote()) for _ in range(3)]
            return [await each for each in asyncio.as_completed(asked)], [each.result() for each in asked]

        @tracebench.decision
        async def impatient():
            try:
                return await asyncio.wait_for(aquote(), 0.02)
            except TimeoutError:
                return "too slow"

        async def together():
            await asyncio.gather(in_tasks("ann"), in_tasks("bob"))
            await impatient()

        in_threads()
        asyncio.run(together())
    """)
    assert job.answers()[1:] == [[[0.1, 0.2, 0.3], [0.3, 0.1, 0.2]]] * 2 + ["too slow"]
    assert job.kinds() == [["step"] * 3] * 3 + [["step"]]
    job.assert_exact(4)


def test_a_divergence_names_the_first_step_that_differs_and_stores_only_its_number(ran):
    job = ran("""
        import os, tracebench

        @tracebench.step
        def look(who, depth):
            return depth

        @tracebench.decision
        def decide(who, how):
            look(who, 1)
            if how == "other":
                look(who, 3 if in_room() else 2)
            if how == "fewer" and not in_room():
                look(who, 4)
            return in_room() if how == "answer" else None

        def in_room():
            return os.environ.get("USER") == "tracebench"

        for how in ("other", "fewer", "answer"):
            decide("ann-" + str(6 * 7), how)
    """)
    verdict = job.replayed("--attach")
    other, fewer, answer = verdict["findings"]
    assert verdict["counts"] == {"diverged": 3} and job.audit()["proof"]["state"] == "failed"
    assert (
        other["step"] == fewer["step"] == {"number": 2, "kind": "step", "name": "look"}
        and answer["step"] is None
    )
    assert ('"depth": 2' in other["recorded"], '"depth": 3' in other["replayed"], fewer["replayed"]) == (
        True,
        True,
        "nothing",
    )
    assert "step 2 differs" in job.cli("replay", job.run, "--trust-code").out
    assert {each.name for each in job.holds("ann-42")} == {"payloads.bin"}


@pytest.mark.parametrize(
    ("result", "why"),
    [(f"bytes({STEP_LIMIT + 1})", "over the limit"), ("threading.Lock()", "cannot be stored")],
)
def test_a_step_that_cannot_be_kept_is_a_named_gap_and_the_job_carries_on(ran, result, why):
    job = ran(f"""
        import threading, tracebench

        @tracebench.step
        def scan(is_odd):
            return {result} if is_odd else 1

        @tracebench.decision
        def decide(is_odd):
            return bool(scan(is_odd))

        print(decide(True), decide(False))
    """)
    audit, [step] = job.audit(), job.shown()[0]["steps"]
    assert job.out == "True True\n" and shares(audit) == [50] * 3 and why in step["gap"]
    assert "the step scan" in str(audit["gaps"])
    assert job.replayed()["counts"] == {"not_replayable": 1, "exact": 1}


def test_reaching_out_by_other_means_is_a_gap_and_the_replay_names_it(ran, provider):
    job = ran("""
        import os, urllib.request, tracebench

        @tracebench.decision
        def decide():
            return urllib.request.urlopen(os.environ["PROVIDER"]).status

        decide()
    """)
    assert shares(job.audit()) == [0] * 3 and "@tracebench.step" in job.audit()["gaps"][0]["fix"]
    [finding] = job.replayed()["findings"]
    assert finding["code"] == "reached_out" and len(provider.requests) == 1


def test_files_that_a_decision_reads_are_steps_and_its_writes_go_nowhere(ran):
    job = ran(
        """
        import os, pathlib, tempfile, pandas as pd, tracebench

        @tracebench.decision(subject="who")
        def decide(who):
            file = pathlib.Path(__file__).parent / "files" / f"{who}.csv"
            if not file.exists():
                return None
            with open(os.environ["WORLD"] + "/payments", "a") as payments:
                payments.write("paid\\n")
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "copy").write_bytes(file.read_bytes())
                size = len(pathlib.Path(folder, "copy").read_text())
            return int(pd.read_csv(f"files/{who}.csv").debts.sum()), size

        for name in sorted(os.listdir("files")) + ["x.csv"]:
            decide(name[:-4])
        """,
        {"files/ann.csv": "debts,note\n1,ann-is-ill\n2,\n", "files/bob.csv": "debts\n5\n"},
    )
    assert job.answers() == [[3, 27], [5, 8], None]
    job.assert_exact(3)
    assert Path("payments").read_text() == "paid\n" * 2
    job.cli.json("erase", "--subject", "ann")
    assert not job.holds("ann-is-ill") and job.replayed()["counts"] == {"exact": 2}


HIDING = """
    import os, tracebench

    @tracebench.step
    def look(who):
        return os.environ["NOTE"]

    @tracebench.decision
    def decide(who):
        return len(look(who))

    def hide(value):
        return value.replace("ill", "...") if isinstance(value, str) else value

"""


@pytest.mark.parametrize(
    ("job", "environment"),
    [
        ("decide('x')", {"TRACEBENCH_PAYLOADS": "digests"}),
        ("with tracebench.record(redact=hide): decide('x')", {"TRACEBENCH_AUTOLOG": ""}),
    ],
)
def test_the_payloads_and_redact_settings_govern_steps(ran, job, environment):
    job = ran(f"{HIDING}    {job}", environment={"NOTE": "ann-is-ill", **environment})
    assert job.kinds() == [["step"]] and not job.holds("ann-is-ill") and shares(job.audit()) == [0] * 3
    assert job.replayed()["verdict"] == "not_replayable"


def test_with_capture_off_a_decision_only_runs_and_says_so_once(ran):
    job = ran(
        f"{HIDING}    print(decide(1), decide(2))", environment={"NOTE": "abc", "TRACEBENCH_AUTOLOG": ""}
    )
    assert (job.out, job.run, job.log.count("not recording")) == ("3 3\n", None, 1)


def test_a_decorated_function_looks_to_frameworks_as_it_did():
    def plain(who: str, amount: int = 1) -> bool: ...
    async def waiting(): ...
    def streaming():
        yield

    async def astreaming():
        yield

    sorts = (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
        inspect.signature,
    )
    for function in (plain, waiting, streaming, astreaming):
        for decorate in (tracebench.decision, tracebench.step):
            assert [sort(decorate(function)) for sort in sorts] == [sort(function) for sort in sorts]
    assert cloudpickle.loads(cloudpickle.dumps(tracebench.decision(tracebench.step(lambda: 7))))() == 7


@pytest.mark.parametrize(
    ("decorate", "message"),
    [
        (
            lambda: tracebench.decision(subject="customer")(lambda who: 1),
            "no argument 'customer'; it has who",
        ),
        (lambda: tracebench.decision("who"), "write subject="),
        (lambda: tracebench.decision(subject=3)(lambda who: 1), "not a int"),
        (lambda: tracebench.step(dict), "directly on a function"),
    ],
)
def test_a_wrong_use_is_refused_where_it_is_written(decorate, message):
    with pytest.raises(tracebench.TraceBenchError, match=message):
        decorate()


def test_a_decision_that_is_cancelled_replays_as_far_as_it_got(ran):
    job = ran("""
        import asyncio, contextlib, tracebench

        @tracebench.step
        async def look(seconds):
            await asyncio.sleep(seconds)

        @tracebench.decision
        async def decide():
            await look(0), await look(60), await look(0)

        with contextlib.suppress(TimeoutError):
            asyncio.run(asyncio.wait_for(decide(), 3))
    """)
    [shown] = job.shown()
    assert [each["ending"] for each in (shown, *shown["steps"])] == ["stopped", "returned", "stopped"]
    job.assert_exact(1)


def test_a_decision_that_is_cancelled_while_it_waits_is_cancelled_again(ran):
    job = ran("""
        import asyncio, contextlib, tracebench

        @tracebench.step
        async def look(what):
            return what

        @tracebench.decision
        async def decide(how):
            try:
                if how != "at once":
                    await asyncio.sleep(0.01), await look("limit")
                await (asyncio.Event().wait() if how == "event" else asyncio.sleep(300))
            finally:
                if how == "tidy":
                    await look("release")

        for how in ("at once", "sleep", "event", "tidy"):
            with contextlib.suppress(TimeoutError):
                asyncio.run(asyncio.wait_for(decide(how), 0.3))
    """)
    assert job.kinds() == [[], ["step"], ["step"], ["step", "step"]]
    job.assert_exact(4)


def test_erase_lists_the_decisions_about_others_whose_steps_name_the_subject(ran):
    job = ran(
        """
        import tracebench
        decide = tracebench.decision(subject="who")(lambda who: who in open("customers.csv").read())
        decide("ann-8" + str(1)), decide("bob-82")
        """,
        {"customers.csv": "who\nann-81\nbob-82\n"},
    )
    other = job.shown()[1]["id"]
    [note] = job.cli.json("erase", "--subject", "ann-81")["notes"]
    assert "1 decision" in note and other in note


def test_a_step_that_cannot_be_built_again_blocks_the_replay_even_if_the_code_would_catch_it(ran):
    job = ran("""
        import enum, tracebench

        class Grade(enum.Enum):
            GOOD = 1

        @tracebench.step
        def look():
            grade = object.__new__(Grade)
            grade._value_ = 2
            return grade

        @tracebench.decision
        def decide():
            try:
                return look().value
            except Exception:
                return "declined"

        decide()
    """)
    verdict = job.replayed()
    assert job.answers() == [2] and verdict["counts"] == {"not_replayable": 1}
    assert "not a valid Grade" in verdict["findings"][0]["detail"]
