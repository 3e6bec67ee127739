"""The MLflow versions that autologging supports. Either distribution will do."""

MLFLOW = ("mlflow>=3.1,<4", "mlflow-skinny>=3.1,<4")
