"""Evaluates the champion, and lets MLflow's thresholds gate on its evidence. Run it with TRACEBENCH_AUTOLOG=1."""

import mlflow
import pandas as pd
from mlflow.models import MetricThreshold

holdout = pd.DataFrame(
    {"income": [52.0, 31.0, 78.0], "debt": [9.0, 24.0, 12.5], "repaid": [True, False, True]}
)
with mlflow.start_run(run_name="evaluate-credit") as run:
    result = mlflow.models.evaluate(
        "models:/credit@champion",
        holdout,
        targets="repaid",
        model_type="classifier",
        evaluators=["classifier", "tracebench"],
    )
threshold = MetricThreshold(threshold=100, greater_is_better=True)
mlflow.validate_evaluation_results({"tracebench_replay_sufficient_pct_365d": threshold}, result)
print(run.info.run_id)
