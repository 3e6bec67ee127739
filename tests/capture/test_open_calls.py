"""A stream or a coroutine is one decision, however little of it is read."""

import asyncio
import gc
import inspect
import pickle
import warnings

import pytest

import tracebench
from tests.support.recordings import home
from tracebench.process.session import SESSION

RULES = """
import asyncio
import tracebench

@tracebench.step
def note(text):
    print(text)

def count(n):
    try:
        yield from range(n)
    finally:
        note("closed")

async def later(n):
    note("awaited")
    return n

@tracebench.decision
def returns_stream(n):
    note("charged")
    return count(n)

@tracebench.decision
def stream(n):
    yield from count(n)

@tracebench.decision
async def async_stream(n):
    for each in range(n):
        yield each

@tracebench.decision
def returns_coroutine(n):
    return later(n)

@tracebench.decision
async def waits(event):
    await asyncio.sleep(event)
    return "done"
"""


@pytest.fixture
def rules(checkout):
    return checkout(rules=RULES)


def answers(run):
    return [each.output for each in tracebench.read_decisions(run)]


def test_streams_that_are_unread_abandoned_or_held_are_recorded_and_replay(rules, cli, capsys):
    held = []
    with tracebench.record(raise_errors=True) as rec:
        for make in (rules.returns_stream, rules.stream):
            make(3)
            make(3).close()
            next(make(3))
            held.append(stream := make(3))
            next(stream), next(stream)
        held.append(rules.returns_stream(3))
        rules.async_stream(3)
    assert capsys.readouterr().out.count("closed") == 2, "the job's held streams must stay open"
    assert sorted(answers(rec.capsule)) == [[]] * 6 + [[0]] * 2 + [[0, 1]] * 2
    held.clear()
    SESSION.stop()
    assert cli.audit(rec.capsule.path)["uncounted"] == []
    assert cli.json("replay", rec.capsule.path, "--trust-code")["counts"] == {"exact": 10}


def test_a_stream_that_is_read_after_its_run_ends_is_whole_for_its_reader(rules, cli):
    with tracebench.record() as rec:
        started, unstarted = rules.stream(3), rules.stream(4)
        next(started)
    assert (list(started), list(unstarted)) == ([1, 2], [0, 1, 2, 3])
    SESSION.stop()
    assert sorted(answers(rec.capsule)) == [[0], [0, 1, 2, 3]]
    [reason] = cli.audit(rec.capsule.path)["uncounted"]
    assert "after its run had ended" in reason["what"]


def test_a_coroutine_that_is_never_awaited_is_counted_and_warns_as_it_would(rules, cli):
    with tracebench.record(raise_errors=True) as rec, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rules.returns_coroutine(1)
        rules.returns_coroutine(2).close()
        assert asyncio.run(rules.returns_coroutine(3)) == 3
    assert [str(each.message) for each in caught if "await" in str(each.message)] == [
        "coroutine 'later' was never awaited"
    ]
    assert cli.json("replay", rec.capsule.path, "--trust-code")["counts"] == {"exact": 3}


def test_what_is_open_at_exit_is_recorded_once(rules):
    tracebench.autolog()
    loop, unread = asyncio.new_event_loop(), rules.stream(2)
    task = loop.create_task(rules.waits(1000))
    loop.run_until_complete(asyncio.sleep(0))
    SESSION.stop()
    task.cancel()
    loop.run_until_complete(asyncio.wait([task]))
    loop.close()
    del unread
    gc.collect()
    SESSION.stop()
    [run] = home().glob("store/runs/*")
    assert len(answers(run)) == 2


def test_a_run_takes_only_its_own_streams_and_a_running_call_ends_by_itself(rules, lab):
    async def job():
        with lab.run() as outer:
            next(stream := rules.stream(3))
            with lab.run(nested=True) as inner:
                next(_held := rules.stream(3))
                task = asyncio.create_task(rules.waits(0.001))
                await asyncio.sleep(0)
            assert answers(inner) == [[0]]
            assert (list(stream), await task) == ([1, 2], "done")
        return outer, inner

    tracebench.autolog()
    outer, inner = asyncio.run(job())
    SESSION.stop()
    assert (answers(outer), sorted(answers(inner), key=str)) == ([[0, 1, 2]], [[0], "done"])


def test_an_unread_stream_of_a_pyfunc_is_about_its_own_subject(watched, lab, checkout):
    source = """
        import mlflow
        class Chat(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                return model_input
            def predict_stream(self, context, model_input, params=None):
                yield from ("a", "b")
    """
    lab.mlflow.pyfunc.save_model("chat", python_model=checkout(chat=source).Chat(), pip_requirements=[])
    with watched() as run:
        model = lab.mlflow.pyfunc.load_model("chat")
        with tracebench.subjects("ann"):
            unread = model.predict_stream(["hello"])
        with tracebench.subjects("bob"):
            del unread
            next(_held := model.predict_stream(["hello"]))
    assert [len(list(tracebench.read_decisions(run, subject=who))) for who in ("ann", "bob")] == [1, 1]


def test_a_decorated_generator_function_is_still_one(rules):
    assert inspect.isgeneratorfunction(rules.stream) and inspect.isasyncgenfunction(rules.async_stream)
    assert pickle.loads(pickle.dumps(rules.stream)) is rules.stream
    with tracebench.record():
        assert inspect.isgenerator(stream := rules.stream(1)) and stream.__name__ == "stream"


@pytest.mark.cold
def test_what_the_job_still_holds_at_exit_closes_quietly(ran):
    job = ran(
        RULES.replace('note("closed")', 'print("closed")')
        + "next(held := stream(3))\nunread = stream(3)\n(waiting := waits(0)).send(None)"
    )
    assert job.out == "closed\n" and "Exception ignored" not in job.log and len(job.shown()) == 3
