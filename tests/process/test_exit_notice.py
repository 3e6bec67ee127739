"""Autologging that recorded nothing says so once, from the job's first process."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
RECORDS = "import tracebench; tracebench.record().decision(1, 2)"


def starts(code):
    return f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"


@pytest.mark.parametrize(
    ("arguments", "variable", "lines"),
    [
        (["-c", "pass"], "1", 1),
        (["-c", "pass"], "0", 0),
        (["-c", "import tracebench; tracebench.autolog()"], "", 1),
        (["-c", RECORDS], "1", 0),
        (["-c", starts("pass")], "1", 1),
        (["-c", starts(RECORDS)], "1", 0),
        (["-c", "import os; os.fork() and os.wait()"], "1", 1),
        (["-c", "import os, sys; os.execv(sys.executable, [sys.executable, '-c', 'pass'])"], "1", 1),
        (["-m", "pip", "--version"], "1", 0),
        (["-m", "tracebench", "--version"], "1", 0),
    ],
)
def test_a_job_that_recorded_nothing_says_so_in_one_line(arguments, variable, lines, tmp_path):
    environment = os.environ | {"TRACEBENCH_AUTOLOG": variable, "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and len(said := done.stderr.splitlines()) == lines, done.stderr
    assert all("recorded no decisions" in line and "@tracebench.decision" in line for line in said)
    assert not list(tmp_path.glob("tracebench-recorded-*"))
