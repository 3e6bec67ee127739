"""Runs one job of the corpus, and applies the five checks to it: count, pair, replay, harmless and erase.

A job is an ordinary script that knows nothing of TraceBench. It is run from a checkout of its own, beside the modules
in `checkout/`, once with capture off and once with it on. Both checkouts are deleted before the replay. A job states its
own truth by calling `decided`. Comment lines of the form `# name: value` say what else is right:

- `tracker`: those that it is run under, of `mlflow` (the default), `wandb` and `none`.
- `cuda`: `yes` if it runs its models on `DEVICE`, so that `make gpu` runs it on the card too.
- `example`: a folder of `examples/` whose files lie beside it.
- `imports`: the slow libraries that the example imports, so that a warm process has them ready.
- `hosted`: `yes` if it asks a hosted model, so that it can be proved and scores only as reconstructable.
- `replay`: the outcomes that a replay may give. The default is `exact`.
- `opaque`: `yes` if its model is code, whose prompt and index count as missing until a replay shows that it needs neither.
- `anonymous`: `yes` if its decisions name no subject, so that the erase check erases one by its id.
- `warm`: `yes` if another job already imports the same libraries. Under its first tracker, any other job is captured
  and first replayed in ordinary processes, so that its imports are checked too.
- `gap`: a component that the audit must not count, so that its gate fails.
- `unsteady`: `yes` if the last bits of its answers differ from run to run.
- `fields`: the fields of a recorded answer that the job states, if it does not state them all.
- `together`: `yes` if its rows cannot be paired, so that its one call is one decision about all of them.
"""

import base64
import json
import os
import re
import shutil
import subprocess
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import tracebench
from tests.support import warm
from tests.support.cli import ROOT, shares, snapshot, states
from tests.support.recordings import files_holding, home
from tracebench.capsule.format.payloads import plain

HERE = Path(__file__).parent
PASSING = {"exact", "within_tolerance"}


def statements(source):
    return dict(re.findall(r"^# (\w+): (.*)", source, re.MULTILINE))


class Job:
    def __init__(self, source, cli, database, tracker="mlflow", device="cpu", is_cold=False):
        self.device, self._starting = device, warm.cold if is_cold else nullcontext
        self.cli, self.says, self.tracker, self.top = cli, statements(source), tracker, Path.cwd().parent
        started = {"plain": self._start("plain", source, database)}
        with self._starting():
            started["watched"] = self._start("watched", source, database)
        self.effects = {name: self._finish(name, process) for name, process in started.items()}
        self.truth = [json.loads(line) for line in (self.top / "watched/truth").read_text().splitlines()]
        self.level = ["--level", "reconstructable"] if "hosted" in self.says else []
        if tracker == "wandb":
            [self.run] = self.top.glob("watched/tracker/wandb/offline-run-*")
        elif tracker == "none":
            [self.run] = home().glob("store/runs/*")
        else:
            os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{self.top}/watched/tracker/mlflow.db"
            self.run = (self.top / "watched/run").read_text()
        for name in started:
            shutil.rmtree(self.top / name / "checkout")

    def _start(self, name, source, database):
        folder = self.top / name
        shutil.copytree(HERE / "checkout", folder / "checkout")
        if example := self.says.get("example"):
            shutil.copytree(ROOT / "examples" / example, folder / "checkout", dirs_exist_ok=True)
        (folder / "checkout/job.py").write_text(source)
        for each in ("tracker", "world"):
            (folder / each).mkdir()
        variables = {"CORPUS": str(folder), "CORPUS_TRACKER": self.tracker, "CORPUS_DEVICE": self.device}
        if self.tracker == "wandb":
            variables |= {
                f"WANDB_{each}DIR": str(folder / "tracker") for each in ("", "DATA_", "CACHE_", "CONFIG_")
            }
            variables["WANDB_MODE"] = "offline"
        elif self.tracker == "mlflow":
            variables["MLFLOW_TRACKING_URI"] = (
                f"sqlite:///{shutil.copy(database, folder / 'tracker/mlflow.db')}"
            )
        if name == "watched":
            variables |= {"TRACEBENCH_AUTOLOG": "1", "TRACEBENCH_SUBJECT_COLUMN": "id"}
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            command = [*warm.python(source, self.tracker, "pandas"), "job.py"]
            return subprocess.Popen(
                command, cwd=folder / "checkout", env=os.environ | variables, stdout=out, stderr=err
            )

    def _finish(self, name, process):
        """All that the job did, as its owner would see it."""
        folder = self.top / name
        status = process.wait(300)
        assert (folder / "truth").exists() and (name == "watched" or status == 0), (
            folder / "err"
        ).read_text()
        answers = (folder / "truth").read_text()
        if "unsteady" in self.says:
            answers = re.sub(r"\d\.\d+(?:e-\d+)?", lambda number: f"{float(number[0]):.6f}", answers)
        files = {**snapshot(folder / "checkout"), **snapshot(folder / "world")}
        return {
            "status": status,
            "printed": (folder / "out").read_text(),
            "answers": sorted(answers.splitlines()),
            "files": {
                os.path.relpath(path, folder): digest
                for path, digest in files.items()
                if "__pycache__" not in path
            },
        }

    def replayed(self, *flags):
        return json.loads(self.cli("replay", self.run, "--trust-code", "--format", "json", *flags).out)

    def check_count(self):
        audit = json.loads(self.cli("audit-run", self.run, "--require", "365", "--format", "json").out)
        log = (self.top / "watched/err").read_text()
        assert audit["decisions"] == (1 if "together" in self.says else len(self.truth)), ("count", log)
        if gap := self.says.get("gap"):
            assert states(audit)[gap] != "preserved" and not audit["gate"]["passed"], "count"
        elif "opaque" in self.says:
            lacking = {
                name: state
                for name, state in states(audit).items()
                if state not in ("preserved", "not_applicable")
            }
            assert lacking == {"prompt": "missing", "index": "missing"}, ("count", audit["components"], log)
        else:
            column = "reconstructable_pct" if self.level else "replay_sufficient_pct"
            assert shares(audit, column) == [100] * 3, ("count", audit["components"], log)

    def _stated(self, answer):
        fields = self.says.get("fields", "").split()
        return {name: answer[name] for name in fields if name in answer} if fields else answer

    def check_pair(self):
        people = {each["subject"] for each in self.truth} - {None}
        for subject in sorted(people)[:: max(1, len(people) // 6)]:
            shown = self.cli.json("show", self.run, "--subject", subject, "--limit", "1000")["decisions"]
            if "together" in self.says:
                assert [each["subjects"] for each in shown] == [len(people)], "pair"
                continue
            truth = [each["answer"] for each in self.truth if each["subject"] == subject]
            assert _bag(self._stated(each["output"]["value"]) for each in shown) == _bag(truth), "pair"
            assert not [other for other in people - {subject} if other in json.dumps(shown)], "pair"
        if "together" not in self.says:
            recorded = (self._stated(plain(each.output)) for each in tracebench.read_decisions(self.run))
            assert _bag(recorded) == _bag(each["answer"] for each in self.truth), "pair"

    def check_replay(self):
        self.before_replay = snapshot(self.top / "watched/world")
        with self._starting():
            self.verdict = self.replayed("--attach")
        assert set(self.verdict["counts"]) <= set(self.says.get("replay", "exact").split()), (
            "replay",
            str(self.verdict),
        )
        assert self.verdict["covered"] == self.verdict["decisions"], "replay"
        has_passed = self.verdict["verdict"] in PASSING
        gate = self.cli(
            "audit-run", self.run, "--require", "365", *self.level, *(["--proved"] if has_passed else [])
        )
        assert gate.code == (0 if has_passed and "gap" not in self.says else 1), ("replay", gate.out)

    def check_harmless(self):
        assert self.effects["watched"] == self.effects["plain"], "harmless"
        assert snapshot(self.top / "watched/world") == self.before_replay, "harmless"

    def _erase_first_subject(self):
        """Return the erasure's report, and the number of decisions that it should have erased."""
        subjects = [each["subject"] for each in self.truth if each["subject"]]
        assert subjects, "erase: the job names no subject, and does not state that it is anonymous"
        erased = self.cli.json("erase", "--subject", subjects[0])
        places = (home(), self.top / "watched/tracker")
        assert not [
            file
            for place in places
            for form in _spellings(subjects[0])
            for file in files_holding(place, form)
        ], "erase"
        return erased, 1 if "together" in self.says else subjects.count(subjects[0])

    def _erase_first_decision(self):
        first, *others = tracebench.read_decisions(self.run)
        assert first.request is not None and not any(each["subject"] for each in self.truth), "erase"
        erased = self.cli.json("erase", "--decision", first.id)
        left = [each.id for each in tracebench.read_decisions(self.run) if each.request is not None]
        assert left == [each.id for each in others], "erase"
        return erased, 1

    def check_erase(self):
        erased, count = (
            self._erase_first_decision() if "anonymous" in self.says else self._erase_first_subject()
        )
        assert (
            sum(len(run["decisions"]) for run in erased["runs"])
            == self.cli.json("verify", self.run)["erased"]
            == count
        ), "erase"
        if self.verdict["verdict"] in PASSING and (others := self.verdict["covered"] - count):
            after = self.replayed()
            assert after["covered"] == others and set(after["counts"]) <= PASSING, ("erase", str(after))

    def check_all(self):
        for check in (
            self.check_count,
            self.check_pair,
            self.check_replay,
            self.check_harmless,
            self.check_erase,
        ):
            check()


def _bag(values):
    return Counter(json.dumps(each, sort_keys=True) for each in values)


def _spellings(text):
    data = text.encode()
    shifted = (
        base64.b64encode(bytes(shift) + data + bytes(3))[4 if shift else 0 : (len(data) + shift) * 4 // 3]
        for shift in range(3)
    )
    return [data, data.hex().encode(), text.encode("utf-16-le"), text.encode("utf-32-le"), *shifted]
