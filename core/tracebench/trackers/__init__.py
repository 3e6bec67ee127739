"""The interface to a tracker such as MLflow or W&B: the tracker, one run, and a scope of many runs."""
