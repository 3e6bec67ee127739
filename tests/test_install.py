"""What a user installs, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.cli import ROOT

pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_audits_a_run(lab, tmp_path, source):
    copy = tmp_path / "source"
    skipped = shutil.ignore_patterns(".*", "build", "tests", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=skipped)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)
        [target] = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
            call(*git, *arguments)
        target = f"git+{copy.as_uri()}"
    site = tmp_path / "site"
    call(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, target
    )
    # -S skips the .pth file that points to the checkout, and PYTHONPATH still finds the dependencies.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}
    report = call(sys.executable, "-S", site / "bin/tracebench", "audit-run", lab.run_with(), env=environment)
    assert report.startswith("At 365 days")


def test_help_loads_no_tracker_and_no_torch():
    imported = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tracebench", "audit-run", "--help"],
        capture_output=True,
        text=True,
    )
    modules = {line.split("|")[-1].strip() for line in imported.stderr.splitlines()}
    assert "Example:" in imported.stdout and "typer" in modules
    assert not modules & {"mlflow", "wandb", "torch", "pandas", "numpy"}


def test_the_demo_runs_with_no_model_hub():
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    printed = call(sys.executable, ROOT / "examples/demo.py", Path.cwd() / "demo", env=offline)
    for phrase in ("Profile tabular", "Profile llm", "at 365 days) passed", '"decline"', "random weights"):
        assert phrase in printed
    assert printed.splitlines()[-1].startswith("exact: 2 of 2")
