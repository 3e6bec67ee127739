"""What a job that follows its tracker's own guides keeps, without and with `tracebench.autolog()` above it."""

import json
from pathlib import Path

from benchmarks.harness import in_scratch

JOBS = {
    ("MLflow", "classifier"): ("mlflow_classifier.py", "tabular"),
    ("MLflow", "assistant"): ("mlflow_assistant.py", "llm"),
    ("W&B", "classifier"): ("wandb_classifier.py", "tabular"),
    ("W&B", "assistant"): ("wandb_assistant.py", "llm"),
}


def measure(tracker, job, with_line):
    script, profile = JOBS[tracker, job]
    with in_scratch() as (folder, python):
        line = "import tracebench; tracebench.autolog()\n" * with_line
        (folder / script).write_text(line + (Path(__file__).with_name("jobs") / script).read_text())
        run = python(script).splitlines()[-1]

        def command(name, *options):
            return json.loads(
                python("-m", "tracebench", name, run, "--format", "json", *options, check=False)
            )

        audit = command("audit-run", "--profile", profile, "--horizons", "365")
        replay = command("replay", "--trust-code") if with_line else None
    [horizon] = audit["horizons"]
    closed = ("preserved", "not_applicable")
    return {
        "tracker": tracker,
        "job": job,
        "autolog": with_line,
        "decisions": audit["decisions"],
        "reconstructable_pct": horizon["reconstructable_pct"],
        "replay_sufficient_pct": horizon["replay_sufficient_pct"],
        "gaps": [part for fix in audit["fixes"] for part in fix["components"]],
        "states": {
            name: each["state"] for name, each in audit["components"].items() if each["state"] not in closed
        },
        "replay": replay["counts"] if replay else {},
    }
