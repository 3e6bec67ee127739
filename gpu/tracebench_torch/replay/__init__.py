"""Rebuild a torch model from its capsule, run it, and judge the result."""
