"""Resolves the classes and functions that a sealed model names, as far as the user trusts the capsule's code."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tracebench.adapter.models import NotReplayable, Reason
from tracebench.source.excerpt import SourceExcerpt
from tracebench_torch.values import from_json

_NEEDS_TRUST = (
    "its model runs Python code that is sealed with it: pass --trust-code if you trust its signer with that"
)


def resolver(
    read: Callable[[str], bytes | None], trust_code: bool, device: torch.device
) -> Callable[[str], Any]:
    """Return a function from a stored name to its class or function. `read` reads one of the model's files."""
    if not trust_code and read(SourceExcerpt.CODE_FILE):
        raise NotReplayable(Reason.NEEDS_TRUST, _NEEDS_TRUST)
    import_name = _import if trust_code else _import_layer
    return SourceExcerpt.load(read, import_name, partial(from_json, device=device))


def _import(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ValueError):
        module, _, path = name.partition(":")
        raise NotReplayable(Reason.OTHER_RUNTIME, f"the installed {module} has no {path}") from None


def _import_layer(name: str) -> Any:
    """Import one of torch's own layers or layer functions, which are safe without `--trust-code`."""
    module, _, path = name.partition(":")
    if module.startswith(("torch.nn.", "torch._C._nn")) and path.isidentifier():
        value = _import(name)
        is_layer = isinstance(value, type) and issubclass(value, torch.nn.Module)
        if is_layer or getattr(value, "__module__", None) in ("torch.nn.functional", "torch._C._nn"):
            return value
    raise NotReplayable(Reason.NEEDS_TRUST, _NEEDS_TRUST)
