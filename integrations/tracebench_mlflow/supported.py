"""The versions of MLflow that a job can be watched under. It may have only the smaller distribution."""

MLFLOW = ("mlflow>=3.1,<4", "mlflow-skinny>=3.1,<4")
