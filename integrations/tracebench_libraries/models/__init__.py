"""Instrumentors of model libraries."""
