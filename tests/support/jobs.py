"""Short jobs that run in the test's own process, under autologging."""

import importlib
import inspect
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest

import tracebench
from tracebench.process.session import SESSION


@pytest.fixture
def watched(lab):
    """`with watched() as run:` is a job with one run. Afterwards capture is off, as it is after the job's exit."""

    @contextmanager
    def job():
        tracebench.autolog()
        with lab.run() as run:
            yield run
        SESSION.stop()

    return job


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """`checkout(name=source)` writes modules of the user's own, and imports the first."""
    (folder := tmp_path / "checkout").mkdir()
    monkeypatch.syspath_prepend(folder)

    def write(**modules):
        for name, source in modules.items():
            Path(folder, f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(next(iter(modules)))

    yield write
    for name, module in list(sys.modules.items()):
        if str(inspect.getattr_static(module, "__file__", None)).startswith(str(folder)):
            del sys.modules[name]


def estimator(checkout, body):
    """A model of the user's own, whose `predict` has this body."""
    head = "import os\nfrom sklearn.base import BaseEstimator\nclass Model(BaseEstimator):\n    def predict(self, rows):\n"
    return checkout(rules=head + textwrap.indent(textwrap.dedent(body), " " * 8)).Model()
