"""The wrappers that accelerate, autocast and torch.compile put around a module's `forward`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import getclosurevars
from typing import Any

import torch

from tracebench.adapter import NotStorable
from tracebench.errors import import_extra
from tracebench_torch.values import from_json, to_json

Wrapper = dict[str, Any]


def wrappers_of(module: torch.nn.Module) -> list[Wrapper]:
    """Describe the wrappers, outermost first. Raise `NotStorable` for one that a replay could not put back."""
    found: list[Wrapper] = []
    function = vars(module).get("forward")
    # Not `is`: a patch on the class is a proxy that equals the function.
    while function is not None and getattr(function, "__func__", function) != type(module).forward:
        wrapper, function = _unwrapped(module, getattr(function, "__func__", function))
        if wrapper:
            found.append(wrapper)
    return found


def known_wrappers(model: torch.nn.Module) -> list[Wrapper]:
    """The wrappers of all of a model's modules, less those of a module with one that we do not know."""
    found = []
    for module in model.modules():
        with suppress(NotStorable):
            found += wrappers_of(module)
    return found


def as_returned(model: torch.nn.Module, result: Any) -> Any:
    """Return a result as the model's caller gets it. A patch on the class sees it before accelerate converts it."""
    with suppress(NotStorable):
        if {"kind": "float32_outputs"} in wrappers_of(model):
            return _accelerate("utils").convert_to_fp32(result)
    return result


def _unwrapped(module: Any, function: Any) -> tuple[Wrapper | None, Any]:
    """Return one wrapper's description, and what it wraps.

    A wrapper is known by its code, since `functools.wraps` gives it the name and attributes of what it wraps.
    """
    plain = getattr(function, "func", function)
    home = getattr(plain, "__globals__", {}).get("__name__")
    match home, plain.__code__.co_name if home else None:
        case "tracebench_torch.capturing.watcher", _:
            return None, plain.tracebench_previous
        case "torch._dynamo.eval_frame", _ if hasattr(plain, "_torchdynamo_orig_callable"):
            return {"kind": "compiled"}, plain.__wrapped__
        case "torch._dynamo.external_utils", "inner":  # torch.compile adds it around torch's own functions.
            return None, plain.__wrapped__
        case "torch.amp.autocast_mode", "decorate_autocast":
            used = getclosurevars(plain).nonlocals
            autocast = used["autocast_instance"]
            device = next((each.device.type for each in module.parameters()), autocast.device)
            settings = {"dtype": to_json(autocast.fast_dtype), "enabled": autocast._enabled}
            return {"kind": "autocast", **settings} if device == autocast.device else None, used["func"]
        case "accelerate.utils.operations", "forward":
            return {"kind": "float32_outputs"}, plain.__wrapped__.model_forward
        case "accelerate.hooks", "new_forward" if type(module._hf_hook).__name__ == "AlignDevicesHook":
            hook, device = module._hf_hook, module._hf_hook.execution_device
            return {
                "kind": "device",
                "device": None
                if device is None
                else f"cuda:{device}"
                if type(device) is int
                else str(device),
                "io_same_device": hook.io_same_device,
                "skip_keys": to_json(hook.skip_keys),
            }, module._old_forward
    raise NotStorable("a forward that was replaced")


def wrap_again(
    module: Any, wrappers: Sequence[Wrapper], device: torch.device, place: Callable[[str], torch.device]
) -> None:
    """Put the wrappers back. A replay never compiles. `place` gives the device that stands for a recorded one."""
    for each in reversed(wrappers):
        if each["kind"] == "autocast":
            autocast = torch.autocast(device.type, from_json(each["dtype"], device), each["enabled"])
            module.forward = autocast(module.forward)
        elif each["kind"] == "float32_outputs":
            module.forward = _accelerate("utils").convert_outputs_to_fp32(module.forward)
        elif each["kind"] == "device":
            hooks = _accelerate("hooks")
            hook = hooks.AlignDevicesHook(
                io_same_device=each["io_same_device"], skip_keys=from_json(each["skip_keys"], device)
            )
            hooks.add_hook_to_module(module, hook)
            # Set only now, since adding the hook would move the weights, and untie them.
            hook.execution_device = each["device"] and place(each["device"])


def _accelerate(name: str) -> Any:
    return import_extra(f"accelerate.{name}", "torch", "replaying a model that accelerate prepared")
