"""Every job passes the five checks. To add one, add a file to `jobs/`. CORPUS_SEEDS=N generates more."""

import os

import pytest

from tests.corpus.generator import generated
from tests.corpus.harness import HERE, Job, statements
from tests.support.recordings import home

pytestmark = pytest.mark.slow


def trackers_of(file):
    return statements(file.read_text()).get("tracker", "mlflow").split()


JOBS = [
    pytest.param(file, tracker, id=f"{file.stem}-{tracker}")
    for file in sorted(HERE.glob("jobs/*.py"))
    for tracker in trackers_of(file)
]
ON_A_CARD = [file for file in sorted(HERE.glob("jobs/*.py")) if "cuda" in statements(file.read_text())]


@pytest.mark.parametrize(("file", "tracker"), JOBS)
def test_a_job_passes_the_five_checks(file, tracker, cli, empty_database):
    is_cold = tracker == trackers_of(file)[0] and "warm" not in statements(file.read_text())
    Job(file.read_text(), cli, empty_database, tracker, is_cold=is_cold).check_all()


@pytest.mark.cuda
@pytest.mark.cold
@pytest.mark.parametrize("file", ON_A_CARD, ids=lambda file: file.stem)
def test_a_torch_job_passes_the_five_checks_on_a_card(file, cli):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no CUDA device")
    Job(file.read_text(), cli, None, "none", "cuda").check_all()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CORPUS_SEEDS", "2"))))
def test_a_generated_job_passes_the_five_checks(seed, cli, empty_database):
    Job(generated(seed), cli, empty_database).check_all()


def test_an_agents_second_turn_replays_alone_and_pays_nothing(cli):
    job = Job((HERE / "jobs/claims_agent.py").read_text(), cli, None, "none")
    first, second = cli.json("show", job.run, "--subject", "customer-0001")["decisions"]
    assert [each["name"] for each in first["steps"] if each["kind"] == "tool"] in (
        ["look_up_policy", "earlier_claims"],
        ["earlier_claims", "look_up_policy"],
    )
    assert [each["name"] for each in second["steps"] if each["kind"] == "tool"] == ["pay"]
    cli.json("erase", "--subject", "customer-0000")
    assert job.replayed("--decision", second["id"])["counts"] == {"exact": 1}
    assert (job.top / "watched/world/payments").read_text() == "400\n" * 2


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
    job.truth = [{**each, "subject": None} for each in job.truth]
    with pytest.raises(AssertionError, match="names no subject"):
        job.check_erase()
