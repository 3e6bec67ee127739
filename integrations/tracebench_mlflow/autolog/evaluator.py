"""`mlflow.models.evaluate(..., evaluators=["default", "tracebench"])` logs the sufficiency metrics."""

import sys
from typing import Any

from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric
from mlflow.models.evaluation import EvaluationResult

from tracebench_mlflow.autolog import plugin


class SufficiencyEvaluator:
    """An MLflow evaluator that audits the evaluation's run, and logs the scores as metrics."""

    name = "tracebench"

    @classmethod
    def can_evaluate(cls, **_: Any) -> bool:
        """Agree to run only when chosen by name.

        MLflow calls this both to pick default evaluators and, from `_evaluate`, before it runs a chosen one.
        """
        return sys._getframe(1).f_code.co_name == "_evaluate"

    def evaluate(self, *, run_id: str, evaluator_config: dict[str, Any], **_: Any) -> Any:
        from tracebench.adapter.hooks import audit_run
        from tracebench.settings.config import load_settings
        from tracebench.store import instants
        from tracebench_mlflow.run import open_job_run

        chosen = {
            name: value
            for name, value in evaluator_config.items()
            if name in ("horizons", "profile", "strict")
        }
        settings, uri = load_settings(**chosen), get_tracking_uri()
        if (
            hooks := plugin.installed_hooks()
        ):  # What has been recorded so far must be sealed before it can count.
            hooks.finish(uri, run_id)
        audit = audit_run(open_job_run(uri, run_id), settings)
        metrics = {
            f"tracebench_{name}_{horizon.days}d": getattr(horizon, name)
            for horizon in audit.horizons
            for name in ("replay_sufficient_pct", "reconstructable_pct")
        }
        now = instants.now() // 1000
        MlflowClient().log_batch(run_id, [Metric(name, value, now, 0) for name, value in metrics.items()])
        return EvaluationResult(metrics, {})
