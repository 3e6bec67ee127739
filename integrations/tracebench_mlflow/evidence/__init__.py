"""Find a run's evidence in MLflow."""
