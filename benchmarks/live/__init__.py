"""The five policies, and each tracker's own practice, measured on real MLflow stores and real offline W&B runs."""
