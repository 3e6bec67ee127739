"""Records a credit model's decisions in a signed capsule, then deletes the model. Prints the run's id."""

import json
import tempfile
from pathlib import Path

import mlflow

import tracebench

APPLICATIONS = {
    "customer-80": {"income": 52_000, "debt": 9_000},
    "customer-81": {"income": 31_000, "debt": 24_000},
    "customer-82": {"income": 78_000, "debt": 12_500},
}

mlflow.set_experiment("demo")
with tempfile.TemporaryDirectory() as folder, mlflow.start_run(run_name="credit-decisions") as run:
    weights = {"income": 1.0, "debt": -2.0}
    Path(folder, "scorecard.json").write_text(json.dumps(weights))

    with tracebench.record() as rec:
        rec.artifact("model", Path(folder, "scorecard.json"))
        rec.artifact("config", text={"approve_above": 0})
        for unused in ("prompt", "index", "random_seed"):
            rec.absent(unused)
        scores = [
            sum(weights[name] * value for name, value in each.items()) for each in APPLICATIONS.values()
        ]
        outputs = ["approve" if score > 0 else "decline" for score in scores]
        rec.decisions(APPLICATIONS.values(), outputs, subjects=APPLICATIONS.keys())

print(run.info.run_id)
