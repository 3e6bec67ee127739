import asyncio
import copy
import inspect
import pickle
import random
import re

import pytest

import tracebench
from tests.support.cli import ROOT
from tracebench.capture.interface import Instrumentor
from tracebench.process.patches import Patches
from tracebench.process.plugins import plugins
from tracebench.process.session import SESSION
from tracebench.steps.context import is_inside_call, outermost_call


class Base:
    def answer(self):
        return 1

    async def later(self):
        return 1


class Model(Base):
    pass


def plus_one(run, model, args, kwargs):
    return run(*args, **kwargs) + 1


@pytest.fixture
def patches():
    yield (made := Patches())
    made.undo()


def test_overlapping_tasks_are_each_outermost_and_leave_capture_on():
    async def call(seconds):
        with outermost_call() as scope:
            await asyncio.sleep(seconds)
            return scope is not None

    async def both():
        return await asyncio.gather(call(0.001), call(0.01)), is_inside_call()

    assert asyncio.run(both()) == ([True, True], False)


def test_a_task_that_outlives_its_call_is_no_longer_inside_it():
    async def ask():
        await asyncio.sleep(0)
        return is_inside_call()

    async def start():
        with outermost_call():
            during, after = await asyncio.create_task(ask()), asyncio.create_task(ask())
        return during, await after

    assert asyncio.run(start()) == (True, False)


def test_a_patch_is_applied_once_and_undone_without_a_trace(patches):
    patches.wrap(Model, "answer", plus_one)
    patches.wrap(Model, "answer", plus_one)
    kept = Model().answer
    assert (kept(), Base().answer()) == (2, 1)
    patches.undo()
    assert (kept(), Model().answer(), "answer" in vars(Model)) == (1, 1, False)


def test_a_patched_method_pickles_copies_and_stays_a_coroutine_function(patches):
    for name in ("answer", "later"):
        patches.wrap(Model, name, plus_one)
    pickled = pickle.dumps(Model().answer)
    assert b"tracebench" not in pickled and pickle.loads(pickled)() == 2
    assert copy.deepcopy(Model().answer)() == copy.copy(Model().answer)() == 2
    assert inspect.iscoroutinefunction(Model().later)


def test_stopping_the_session_puts_every_function_back():
    import mlflow.pyfunc
    import transformers.modeling_utils

    def functions():
        return [
            id(each)
            for each in (
                random.seed,
                mlflow.pyfunc.load_model,
                inspect.getattr_static(transformers.PreTrainedModel, "__call__"),
            )
        ]

    before = functions()
    tracebench.autolog()
    assert set(functions()).isdisjoint(before)
    SESSION.stop()
    assert functions() == before


def test_a_library_of_another_version_stays_off_with_a_warning_and_a_gap(lab, cli, caplog, monkeypatch):
    import sklearn  # noqa: F401

    instrumentor = plugins("instrumentors")["sklearn"].load()
    assert issubclass(instrumentor, Instrumentor)
    monkeypatch.setattr(instrumentor, "versions", "scikit-learn<0.1")
    tracebench.autolog()
    audit = cli.audit(lab.run_with())
    assert "scikit-learn<0.1 is supported" in caplog.text
    assert audit["components"]["request_input"]["gap"] == "uncounted"


@pytest.mark.slow
def test_a_model_still_compiles_whole_under_autolog():
    import torch

    from tests.support import models

    tracebench.autolog()
    model, batch = models.classifier(), models.padded(["w5 w6"])
    compiled = torch.compile(lambda ids: model(ids).logits, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(batch["input_ids"]), model.forward(batch["input_ids"]).logits)


def test_core_imports_no_library_by_name_in_a_string():
    naming = re.compile(
        r"(?:import_module|import_extra|modules\.get|_library)\(\s*.(?:tracebench_|torch|transformers|sklearn|mlflow|wandb)"
    )
    assert naming.search('import_extra("tracebench_torch.x"')
    assert [file.name for file in (ROOT / "core").rglob("*.py") if naming.search(file.read_text())] == []
