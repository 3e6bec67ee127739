"""Stops a replay from downloading code. If `kernels` is installed, transformers fetches and runs hub kernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch

from tracebench.process.library_versions import installed_version
from tracebench_torch.torch_runtime import FLASH_PACKAGES

_FETCHERS = {
    "transformers.integrations.hub_kernels": ("get_kernel", "get_kernel_hub"),
    "kernels": ("get_kernel",),
}


def local_kernel(name: str | None, cls: Any, device: torch.device) -> str:
    """Return the recorded attention kernel if it can run here from installed code, or else the eager one."""
    if name in FLASH_PACKAGES:
        is_allowed = name in (getattr(cls, "_compatible_flash_implementations", None) or [name])
        can_run = device.type == "cuda" and is_allowed and installed_version(FLASH_PACKAGES[name])
        return name if can_run else "eager"
    return name if name in ("sdpa", "flex_attention") else "eager"


def _refuse(*args: object, **kwargs: object) -> None:
    """Raise the error that transformers reads as "no such kernel", so that it falls back to torch if it can."""
    raise FileNotFoundError("a replay fetches no kernel from a hub")


@contextmanager
def downloads_blocked() -> Iterator[None]:
    with ExitStack() as undo:
        if installed_version("kernels") and installed_version("transformers"):
            for module in [*map(import_module, _FETCHERS)]:
                for name in vars(module).keys() & _FETCHERS[module.__name__]:
                    undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, _refuse)
        yield
