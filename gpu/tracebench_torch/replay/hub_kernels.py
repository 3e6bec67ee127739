"""Keeps a replay from fetching code. With `kernels` installed, transformers downloads kernels and runs them unasked."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

_FLASH_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}
_FETCHERS = {
    "transformers.integrations.hub_kernels": ("get_kernel", "get_kernel_hub"),
    "kernels": ("get_kernel",),
}


def local_kernel(name: str | None, cls: Any, device: torch.device) -> str:
    """Return the recorded attention kernel if it can run here from installed code, or else the eager one."""
    if name in _FLASH_PACKAGES:
        is_allowed = name in (getattr(cls, "_compatible_flash_implementations", None) or [name])
        return name if device.type == "cuda" and is_allowed and find_spec(_FLASH_PACKAGES[name]) else "eager"
    return name if name in ("sdpa", "flex_attention") else "eager"


def _refuse(*args: object, **kwargs: object) -> None:
    """transformers takes this error to mean that a kernel does not exist, and uses torch's operations if it can."""
    raise FileNotFoundError("a replay fetches no kernel from a hub")


@contextmanager
def refused() -> Iterator[None]:
    with ExitStack() as undo:
        if find_spec("kernels") and find_spec("transformers"):
            for module in [*map(import_module, _FETCHERS)]:
                for name in vars(module).keys() & _FETCHERS[module.__name__]:
                    undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, _refuse)
        yield
