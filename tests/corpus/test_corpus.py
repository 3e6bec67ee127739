"""Every job passes the five checks. To add one, add a file to `jobs/`. CORPUS_SEEDS=N generates more."""

import os

import pytest

from tests.corpus.generator import generated
from tests.corpus.harness import HERE, Job, statements
from tests.support.recordings import home

pytestmark = pytest.mark.slow

JOBS = [
    pytest.param(file, tracker, id=f"{file.stem}-{tracker}")
    for file in sorted(HERE.glob("jobs/*.py"))
    for tracker in ("mlflow", "wandb")
    if statements(file.read_text()).get("tracker", "mlflow") in (tracker, "both")
]


@pytest.mark.parametrize(("file", "tracker"), JOBS)
def test_a_job_passes_the_five_checks(file, tracker, cli, empty_database):
    Job(file.read_text(), cli, empty_database, tracker).check_all()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CORPUS_SEEDS", "6"))))
def test_a_generated_job_passes_the_five_checks(seed, cli, empty_database):
    Job(generated(seed), cli, empty_database).check_all()


BREAKS_EVERY_CHECK = """
import os
from office import WORLD, applicants, decided, fitted, run
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import FunctionTransformer

def shifted(rows):
    return rows + (0 if "CORPUS" in os.environ else 9)

with run():
    rows = applicants()
    decided(rows.id, fitted(LogisticRegression(), FunctionTransformer(shifted)).predict_proba(rows)[::-1])
    decided([None], [0])
    (WORLD / "seen").write_text(os.environ.get("TRACEBENCH_AUTOLOG", ""))
"""


def test_each_check_can_fail(cli):
    job = Job(BREAKS_EVERY_CHECK, cli, None, "wandb")
    (home() / "stray").write_text("customer-0000", "utf-16")
    for name in ("count", "pair", "replay", "harmless", "erase"):
        with pytest.raises(AssertionError, match=f"^\\W*{name}"):
            getattr(job, f"check_{name}")()
