"""Audit, seal and replay the decisions of ML runs. docs/interface.md lists what is public."""

from tracebench.errors import TraceBenchError

__all__ = ["TraceBenchError"]
