"""Converts a torch module's attributes, and a call's options, to JSON and back."""

from collections.abc import Callable
from enum import Enum
from inspect import isroutine
from typing import Any

import torch

from tracebench.source.excerpt import NotStorable

_DEPTH_LIMIT = 20
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "set": set, "dict": dict}


def to_json(value: Any, name_of: Callable[[Any], str] | None = None, depth: int = 0) -> Any:
    """Functions, classes and their instances can be converted only with `name_of`, which is `SourceExcerpt.add`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth > _DEPTH_LIMIT:
        raise NotStorable("a value that contains itself")

    def inner(item: Any) -> Any:
        return to_json(item, name_of, depth + 1)

    if isinstance(value, list):
        return [inner(item) for item in value]
    if type(value) in (tuple, torch.Size):
        return {"tuple": [inner(item) for item in value]}
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(inner, value), key=repr)}
    if isinstance(value, dict):
        return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return inner(value.item())
    if name_of and not isinstance(value, torch.Tensor | torch.nn.Module):
        if isinstance(value, type) or isroutine(value):
            return {"named": name_of(value)}
        if isinstance(value, Enum):
            return {"member": [name_of(type(value)), value.name]}
        if hasattr(value, "__dict__") and not callable(value):
            return {"object": [name_of(type(value)), inner(vars(value))]}
    raise NotStorable(f"a {type(value).__name__}")


def from_json(node: Any, device: torch.device, resolve: Callable[[str], Any] | None = None) -> Any:
    """`resolve` reverses `name_of`. Every recorded device becomes `device`."""
    if isinstance(node, list):
        return [from_json(item, device, resolve) for item in node]
    if not isinstance(node, dict):
        return node
    [(kind, body)] = node.items()
    body = from_json(body, device, resolve)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](body)
    if kind == "device":
        return device
    if kind == "dtype" and isinstance(dtype := getattr(torch, body), torch.dtype):
        return dtype
    if resolve and kind == "named":
        return resolve(body)
    if resolve and kind == "member":
        return resolve(body[0])[body[1]]
    if resolve and kind == "object":
        instance = (cls := resolve(body[0])).__new__(cls)
        vars(instance).update(body[1])
        return instance
    raise ValueError(f"a value of the unknown kind {kind}")
