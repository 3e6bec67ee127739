"""Capture of torch models' calls, and their replay."""

from tracebench.errors import import_extra

import_extra("torch", "torch", "tracebench_torch")

from tracebench_torch.capturing.watcher import capture  # noqa: E402

__all__ = ["capture"]
