"""What a user installs, away from the checkout."""

import os
import re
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


def test_the_demo_reaches_a_proved_decision_and_prints_what_the_readme_shows():
    def plain(text):
        return re.sub(r"\b[0-9a-f]{8,}\b|\d{4}-\d\d-\d\d( [\d:]+)?", "", " ".join(text.split()))

    printed = call(sys.executable, ROOT / "examples/demo.py", env=os.environ | {"COLUMNS": "400"})
    shown = "".join(re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    parts = [part for line in shown.splitlines() for part in plain(line).split("…")]
    assert len(parts) > 20 and [part for part in parts if part.strip() not in plain(printed)] == []
    assert "Proof: proved" in printed and "R04" in Path("build/demo/customer-0017.html").read_text()
