"""`mlflow.models.evaluate(..., evaluators=["default", "tracebench"])` logs the sufficiency metrics."""

from typing import Any

from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric
from mlflow.models.evaluation import EvaluationResult

from tracebench_mlflow.autolog import internals, plugin


class SufficiencyEvaluator:
    name = "tracebench"

    @classmethod
    def can_evaluate(cls, **_: Any) -> bool:
        return internals.is_chosen_evaluator()

    def evaluate(self, *, run_id: str, evaluator_config: dict[str, Any], **_: Any) -> Any:
        from tracebench import instants
        from tracebench.audit.assessment import audit_run
        from tracebench.config import load_settings
        from tracebench_mlflow.tracker import job_run

        chosen = {
            name: value
            for name, value in evaluator_config.items()
            if name in ("horizons", "profile", "strict")
        }
        settings, uri = load_settings(**chosen), get_tracking_uri()
        if plugin.hooks:  # What has been recorded so far must be sealed before it can count.
            plugin.hooks.finish(uri, run_id)
        audit = audit_run(job_run(uri, run_id).open(), settings)
        metrics = {
            f"tracebench_{name}_{horizon.days}d": getattr(horizon, name)
            for horizon in audit.horizons
            for name in ("replay_sufficient_pct", "reconstructable_pct")
        }
        now = instants.now() // 1000
        MlflowClient().log_batch(run_id, [Metric(name, value, now, 0) for name, value in metrics.items()])
        return EvaluationResult(metrics, {})
