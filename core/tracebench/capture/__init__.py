"""Watches a running job: sees its calls of models, and records each as decisions in the right run."""
