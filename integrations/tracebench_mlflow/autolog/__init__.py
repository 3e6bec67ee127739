"""The hooks that run inside a job that logs to MLflow."""
