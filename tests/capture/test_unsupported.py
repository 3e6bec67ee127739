"""A library of another version stays unwatched, with one warning and a gap. The rest are still captured.

The libraries are the real ones. Only the version in their metadata is changed.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tracebench
from tests.support.cli import ROOT, shares
from tests.support.lab import classifier
from tests.support.recordings import home
from tracebench.process.library_versions import installed_version
from tracebench.process.plugins import plugins
from tracebench.process.session import SESSION


@pytest.fixture
def claim_version(tmp_path, monkeypatch):
    """`claim_version(name, version)` puts other metadata ahead of a library's own, here and in child processes."""

    def claim(name, version):
        (info := tmp_path / "claimed" / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(info.parent)
        monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
        installed_version.cache_clear()

    yield claim
    installed_version.cache_clear()


def warnings_in(caplog):
    return [each.message for each in caplog.records if each.name == "tracebench"]


def assert_gap_beside(cli, run, recorded):
    """These many decisions are recorded and replay, and the number of those that were not seen is unknown."""
    audit = cli.audit(run)
    assert audit["decisions"] == recorded and audit["components"]["request_input"]["gap"] == "uncounted"
    assert audit["uncounted"][0]["fix"].startswith("pip install")
    assert shares(audit)[0] < 100 and cli("audit-run", run, "--require", "30").code == 1
    assert len(list(tracebench.read_decisions(run))) == recorded


@pytest.mark.parametrize(
    ("library", "version", "captured"),
    [
        ("torch", "2.3.1", 1),
        ("torch", "3.0.0", 1),
        ("transformers", "4.56.2", 3),
        ("transformers", "6.0.0", 3),
        ("peft", "0.16.0", 3),
        ("peft", "1.0.0", 3),
    ],
)
def test_a_model_library_of_another_version_is_a_gap_and_the_rest_are_captured(
    watched, claim_version, cli, caplog, library, version, captured
):
    import torch

    from tests.support import models

    adapted, batch = models.with_lora(models.llama()), models.padded(["w5 w6"])
    expected, plain, estimator = (
        adapted.generate(**batch, max_new_tokens=3),
        torch.nn.Linear(2, 1),
        classifier(),
    )
    claim_version(library, version)
    with watched() as run:
        assert torch.equal(adapted.generate(**batch, max_new_tokens=3), expected)
        plain.eval()(torch.ones(2, 2))
        estimator.predict([[0.5]])
    [warning] = warnings_in(caplog)
    assert f"{library} {version} is installed" in warning
    if library == "peft":  # The adapted model's one request is seen, so it is counted.
        audit = cli.audit(run, "--require", "30", code=1)
        assert (audit["decisions"], audit["components"]["request_input"]["gap"]) == (captured + 1, "dropped")
        assert len(list(tracebench.read_decisions(run))) == captured
    else:
        assert_gap_beside(cli, run, captured)


@pytest.mark.parametrize(("library", "version"), [("torch", "2.3.1"), ("transformers", "6.0.0")])
def test_capture_under_another_version_leaves_the_model_alone_and_a_gap(
    lab, claim_version, cli, caplog, library, version
):
    from tests.support import models
    from tracebench_torch import capture

    model, batch = models.gpt2(), models.padded()
    claim_version(library, version)
    with lab.run() as run, capture(model):
        assert "generate" not in vars(model) and len(model.generate(**batch, max_new_tokens=2)) == 3
    [warning] = warnings_in(caplog)
    assert f"{library} {version} is installed" in warning
    assert_gap_beside(cli, run, 0)


@pytest.mark.parametrize(
    ("library", "version"), [("mlflow", "3.0.1"), ("mlflow", "4.0.0"), ("mlflow-skinny", "2.22.0")]
)
def test_an_mlflow_of_another_version_is_left_alone_and_the_decisions_stay_local(
    lab, claim_version, cli, caplog, library, version
):
    model = classifier()
    claim_version(library, version)
    tracebench.autolog()
    with lab.run() as run:
        model.predict([[0.1], [0.2]])
    SESSION.stop()
    [capsule] = (home() / "store/runs").iterdir()
    warning, place = warnings_in(caplog)
    assert f"{library} {version} is installed" in warning and place.endswith(str(capsule))
    theirs = lab.client.get_run(run)
    assert theirs.info.status == "FINISHED" and not [tag for tag in theirs.data.tags if "tracebench" in tag]
    assert_gap_beside(cli, capsule, 2)


WANDB_JOB = """
import wandb
from sklearn.linear_model import LogisticRegression
with wandb.init(project="lab", mode="offline"):
    print(LogisticRegression().fit([[0.0], [1.0]], [0, 1]).predict([[0.0], [1.0]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.27.2", "0.34.0"])
def test_a_wandb_of_another_version_is_left_alone_and_the_decisions_stay_local(
    wandb, claim_version, cli, version
):
    claim_version("wandb", version)
    environment = {**os.environ, "TRACEBENCH_AUTOLOG": "1"}
    done = subprocess.run([sys.executable, "-c", WANDB_JOB], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[0 1]\n"), done.stderr
    warning, place = (line for line in done.stderr.splitlines() if "TraceBench" in line)
    assert f"wandb {version} is installed" in warning
    [folder] = Path("wandb").glob("offline-*")
    assert not list(folder.rglob("*tracebench*"))
    assert_gap_beside(cli, place.split()[-1], 2)


def test_the_callback_under_another_wandb_warns_once_and_records_nothing(wandb, claim_version, caplog):
    from tests.support import models
    from tests.wandb_adapter.autolog.test_callback import trainer_for

    trainer = trainer_for(models.classifier(), report_to="none")
    claim_version("wandb", "0.34.0")
    assert len(trainer.predict(trainer.eval_dataset).predictions) == 6
    [warning] = warnings_in(caplog)
    assert "wandb 0.34.0 is installed" in warning and not (home() / "store").exists()


def test_a_tracker_that_the_job_never_imports_may_have_any_version(
    watched, claim_version, cli, caplog, monkeypatch
):
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    claim_version("wandb", "0.16.0")
    with watched() as run:
        classifier().predict([[0.1]])
    assert shares(cli.audit(run)) == [100] * 3 and not warnings_in(caplog)


def test_reading_a_wandb_server_names_the_sdk_that_it_needs(claim_version, cli):
    claim_version("wandb", "0.31.3")
    result = cli("audit-run", "team/lab/job")
    assert result.code == 3 and "needs wandb>=0.32,<0.34, and 0.31.3 is installed" in result.err


def test_the_extras_allow_just_the_versions_that_are_watched():
    from tracebench_torch.supported import PEFT, TORCH, TRANSFORMERS

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {PEFT, TORCH, TRANSFORMERS} <= set(extras["torch"])
    assert plugins("instrumentors")["torch"].load().versions == TORCH
    assert plugins("hooks")["wandb"].load().versions in extras["wandb"]
    assert plugins("hooks")["mlflow"].load().versions[0] in extras["mlflow"]


@pytest.mark.parametrize("name", [name for name in plugins("steps") if name not in sys.stdlib_module_names])
def test_every_step_instrumentor_states_its_versions(name):
    assert plugins("steps")[name].load().versions


@pytest.mark.parametrize(
    ("library", "version", "has_gap"), [("pyarrow", "9.0.0", True), ("urllib3", "1.26.20", False)]
)
def test_a_step_library_of_another_version_is_a_gap_unless_the_sockets_would_show_its_use(
    watched, checkout, claim_version, cli, caplog, library, version, has_gap
):
    import pyarrow.csv  # noqa: F401
    import urllib3  # noqa: F401

    claim_version(library, version)
    with watched() as run:
        rules = checkout(rules="import tracebench\n@tracebench.decision\ndef decide(n):\n    return n")
        assert rules.decide(1) == 1
    [warning] = warnings_in(caplog)
    assert f"{library} {version} is installed" in warning
    assert (f"any use of {library}" in str(cli.audit(run))) == has_gap
