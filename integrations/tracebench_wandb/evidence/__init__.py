"""Find a run's evidence in W&B."""
