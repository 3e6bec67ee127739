"""The corpus with each kind of step switched off in turn. It is slow, so only `make switches` collects this file."""

import pytest

from tests.corpus.harness import HERE, Job, statements
from tests.support.cli import shares
from tests.support.switches import INSTRUMENTORS, switched_off


@pytest.mark.parametrize("file", sorted(HERE.glob("jobs/*.py")), ids=lambda file: file.stem)
def test_a_job_has_a_gap_when_a_kind_of_step_that_it_uses_is_switched_off(
    file, cli, monkeypatch, tmp_path, request
):
    def run(name, first_lines=""):
        (tmp_path / name / "work").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name / "work")
        monkeypatch.setenv("TRACEBENCH_HOME", str(tmp_path / name / "home"))
        database = None if tracker != "mlflow" else request.getfixturevalue("empty_database")
        return Job(first_lines + file.read_text(), cli, database, tracker).run

    tracker = statements(file.read_text()).get("tracker", "mlflow").split()[-1]
    shown = cli.json("show", run("whole"), "--limit", "1000")["decisions"]
    for kind in sorted({step["kind"] for each in shown for step in each["steps"]} & INSTRUMENTORS.keys()):
        audit = cli.audit(run(kind, f"exec({switched_off(kind)!r}, {{}})\n"))
        assert audit["gaps"] and 100 not in shares(audit, "reconstructable_pct"), kind
