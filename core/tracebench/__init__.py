"""Audit, seal and replay the decisions of ML runs. docs/interface.md lists what is public."""

import importlib
from typing import TYPE_CHECKING

from tracebench.errors import TraceBenchError

if TYPE_CHECKING:
    from tracebench.application.decisions import decision, step
    from tracebench.capsule.read.decisions import read_decisions
    from tracebench.capsule.write.recorder import record
    from tracebench.capture.models import exclude
    from tracebench.capture.subjects import subjects

__all__ = [
    "TraceBenchError",
    "autolog",
    "decision",
    "exclude",
    "flush",
    "read_decisions",
    "record",
    "step",
    "subjects",
]

_LOADED_ON_USE = {
    "decision": "application.decisions",
    "step": "application.decisions",
    "record": "capsule.write.recorder",
    "read_decisions": "capsule.read.decisions",
    "subjects": "capture.subjects",
    "exclude": "capture.models",
}


def autolog() -> None:
    """From now on every run ends with its capsule and audit attached. See docs/autolog.md."""
    from tracebench.capture.job import JobCapture

    JobCapture.current().autolog()


def flush() -> None:
    """Seal and attach all that is open, and carry on. See docs/serving.md."""
    from tracebench.capture.job import JobCapture

    JobCapture.current().runs.flush()


def __getattr__(name: str) -> object:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'tracebench' has no attribute '{name}'")
    return getattr(importlib.import_module(f"tracebench.{_LOADED_ON_USE[name]}"), name)
