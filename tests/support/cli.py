import hashlib
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tracebench.cli.main import run

ROOT = Path(__file__).resolve().parents[2]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def refused(self, code, *phrases):
        """One clear line, and nothing else."""
        assert (self.code, self.out) == (code, ""), self
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        for phrase in phrases:
            assert phrase in self.err, self.err


class Cli:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        self._capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *self._capsys.readouterr())

    def json(self, *arguments, code=0):
        result = self(*arguments, "--format", "json")
        assert result.code == code, result
        return json.loads(result.out)

    def audit(self, *arguments, code=0):
        return self.json("audit-run", *arguments, code=code)


def in_new_process(*arguments, **options):
    command = [sys.executable, "-m", "tracebench", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def states(audit):
    return {name: component["state"] for name, component in audit["components"].items()}


def shares(audit, column="replay_sufficient_pct"):
    return [horizon[column] for horizon in audit["horizons"]]


def snapshot(folder):
    return {
        str(path): hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def assert_exact(cli, run, decisions, *flags):
    """The run has this many decisions, all with their evidence, and each replays exactly."""
    audit = cli.audit(run)
    assert (audit["decisions"], shares(audit)) == (decisions, [100] * 3), audit["components"]
    verdict = cli.json("replay", run, *flags)
    assert verdict["counts"] == {"exact": decisions}, verdict


def assert_uncounted(cli, run, known):
    """The run has this many decisions with all their evidence, and an unknown number that were not recorded."""
    audit = cli.audit(run)
    assert (audit["decisions"], audit["known"][0]["replayable"], shares(audit)) == (known, known, [0] * 3), (
        str(audit)
    )
    assert {each["cause"] for each in audit["uncounted"]} == {"not_recorded"}
