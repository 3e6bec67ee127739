"""The examples of docs/extending.md, as plugins for libraries that TraceBench has never heard of."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tracebench
from tests.support.cli import ROOT, shares

RULERS = """
class Ruler:
    def __init__(self, limit):
        self.limit = limit

    def judge(self, rows):
        return [sum(row) > self.limit for row in rows]
"""
BUREAU = """
import random

class Client:
    def look_up(self, customer):
        return random.SystemRandom().randrange(10**9)
"""
JOB = """
import bureau
import tracebench

client = bureau.Client()

@tracebench.decision
def decide(customer):
    return client.look_up(customer)

with tracebench.record() as recorder:
    decide("ann"), decide("bo")
print(recorder.capsule)
"""


def install(number, library, source, folder):
    """Put a library into a folder, with the plugin from the page's example of this number."""
    page = (ROOT / "docs/extending.md").read_text()
    plugin, toml = re.findall(r"```python\n(.*?)```\s*```toml\n(.*?)```", page, re.DOTALL)[number]
    [(group, names)] = tomllib.loads(toml)["project"]["entry-points"].items()
    module = names[library].partition(":")[0]
    (info := folder / f"{module}-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{library} = {names[library]}\n")
    (folder / f"{library}.py").write_text(source)
    (folder / f"{module}.py").write_text(plugin)


@pytest.mark.slow
def test_a_new_client_library_is_answered_from_the_record(tmp_path):
    install(1, "bureau", BUREAU, tmp_path / "site-packages")
    Path("job.py").write_text(JOB)
    os.environ["PYTHONPATH"] = str(tmp_path / "site-packages")
    capsule = subprocess.check_output([sys.executable, "job.py"], text=True).strip()
    replay = [sys.executable, "-m", "tracebench", "replay", capsule, "--trust-code"]
    report = subprocess.check_output(replay, text=True)
    assert "exact: 2 of 2" in report and "2 tool" in report


def test_a_new_model_library_is_captured_audited_and_replayed(lab, cli, monkeypatch, request):
    install(0, "rulers", RULERS, Path.cwd())
    monkeypatch.syspath_prepend(Path.cwd())
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("rulers", "ruler_plugin")])

    tracebench.autolog()
    import rulers

    with lab.run() as run:
        model = rulers.Ruler(5)
        model.judge([[1, 2], [3, 4]])
        model.limit = 2
        model.judge([[1, 2]])

    assert [each.output for each in tracebench.read_decisions(run)] == [False, True, True]
    assert shares(cli.audit(run)) == [100] * 3
    assert cli.json("replay", run)["counts"] == {"exact": 3}
