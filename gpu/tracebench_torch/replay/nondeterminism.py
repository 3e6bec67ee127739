"""Finds nondeterministic GPU kernels, whose results can differ between two runs on the same machine."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DEVICES = ("cuda",)
_ADD_IN_ANY_ORDER = {"bincount", "cumsum", "index_add", "index_reduce", "scatter_add", "scatter_reduce"}


class _KernelWatcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reasons: dict[str, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if is_float and result.device.type in DEVICES and (reason := _why_nondeterministic(func, args)):
            self.reasons[reason] = None
        return result


def _why_nondeterministic(func: Any, args: Any) -> str | None:
    name, cudnn = func.overloadpacket.__name__.rstrip("_"), torch.backends.cudnn
    if name == "convolution" and cudnn.enabled and cudnn.benchmark:
        return "cudnn.benchmark picks kernels by their speed"
    if torch.are_deterministic_algorithms_enabled():
        return None
    if name == "convolution" and args[6] and not cudnn.deterministic:
        return "a transposed convolution adds in no fixed order"
    return f"{name} adds in no fixed order" if name in _ADD_IN_ANY_ORDER else None


def kernels_used_by(run: Callable[[], object]) -> tuple[str, ...]:
    """Call `run`, and describe each nondeterministic kernel that it used."""
    with _KernelWatcher() as watcher:
        run()
    return tuple(watcher.reasons)
