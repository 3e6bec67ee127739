"""A decision made on Python 3.11 with the libraries of 2024, replayed from this Python. The newest stack runs this file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.matrix.stacks import ROOT
from tests.support.recordings import home
from tracebench.environment import uv

OLD = ("scikit-learn==1.5.0", "numpy==1.26.4", "scipy==1.13.1", "xgboost-cpu==2.1.1")
JOB = """
import numpy as np, tracebench, xgboost
from sklearn.ensemble import HistGradientBoostingClassifier

rows = np.random.default_rng(0).normal(size=(200, 4))
models = [kind().fit(rows, rows[:, 0] > 0) for kind in (HistGradientBoostingClassifier, xgboost.XGBClassifier)]
tracebench.autolog()
for model in models:
    model.predict_proba(rows[:5])
"""


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    uv.run("venv", "--python", uv.find_python("CPython 3.11.7").executable, folder)
    uv.run("pip", "install", "--python", python := folder / "bin/python", *OLD, "--editable", ROOT)
    return python


def recorded(python, **variables):
    Path("job.py").write_text(JOB)
    subprocess.run([python, "job.py"], check=True, env={**os.environ, **variables})
    [run] = home().glob("store/runs/*")
    return run


def test_it_replays_exact_from_an_index(old_python, cli):
    assert sys.version_info >= (3, 13)
    run = recorded(old_python)
    today = cli("replay", run, "--trust-code")
    assert today.code == 1 and "scikit-learn" in today.out and "--env recorded --trust-code" in today.out
    verdict = cli.json("replay", run, "--env", "recorded", "--trust-code")
    assert (verdict["counts"], verdict["isolation"]) == ({"exact": 10}, "os")


def test_sealed_packages_replay_exact_with_no_index(old_python, cli):
    run = recorded(old_python, TRACEBENCH_SEAL_PACKAGES="1")
    shutil.rmtree(old_python.parents[1])
    os.environ.update(UV_NO_INDEX="1", UV_OFFLINE="1", UV_NO_CACHE="1")
    assert cli.json("replay", run, "--env", "recorded", "--trust-code")["counts"] == {"exact": 10}
