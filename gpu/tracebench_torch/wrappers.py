"""Records and restores the wrappers that accelerate, autocast and torch.compile put around a module's `forward`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import getclosurevars
from typing import Any

import torch

from tracebench.errors import import_extra
from tracebench.source.excerpt import NotStorable
from tracebench_torch.values import from_json, to_json

Wrapper = dict[str, Any]


def wrappers_of(module: torch.nn.Module) -> list[Wrapper]:
    """Describe the wrappers, outermost first. Raise `NotStorable` for one that a replay could not put back."""
    wrappers: list[Wrapper] = []
    function = vars(module).get("forward")
    # Not `is`: a patch on the class is a proxy that equals the function.
    while function is not None and getattr(function, "__func__", function) != type(module).forward:
        wrapper, function = _unwrap(module, getattr(function, "__func__", function))
        if wrapper:
            wrappers.append(wrapper)
    return wrappers


def known_wrappers(model: torch.nn.Module) -> list[Wrapper]:
    """List the wrappers of all of a model's modules, skipping any module that has an unknown wrapper."""
    wrappers = []
    for module in model.modules():
        with suppress(NotStorable):
            wrappers += wrappers_of(module)
    return wrappers


def as_returned(model: torch.nn.Module, result: Any) -> Any:
    """Convert a result as accelerate will before the caller gets it. A patch on the class sees it unconverted."""
    with suppress(NotStorable):
        if {"kind": "float32_outputs"} in wrappers_of(model):
            return _accelerate("utils").convert_to_fp32(result)
    return result


def _unwrap(module: Any, function: Any) -> tuple[Wrapper | None, Any]:
    """Return the outermost wrapper's description, and the function inside it.

    A wrapper is recognised by its code, since `functools.wraps` gives it the inner function's name and attributes.
    """
    plain = getattr(function, "func", function)
    defining_module = getattr(plain, "__globals__", {}).get("__name__")
    match defining_module, plain.__code__.co_name if defining_module else None:
        case "tracebench_torch.capturing.watcher", _:
            return None, plain.tracebench_previous
        case "torch._dynamo.eval_frame", _ if hasattr(plain, "_torchdynamo_orig_callable"):
            return {"kind": "compiled"}, plain.__wrapped__
        case "torch._dynamo.external_utils", "inner":  # torch.compile adds it around torch's own functions.
            return None, plain.__wrapped__
        case "torch.amp.autocast_mode", "decorate_autocast":
            closure = getclosurevars(plain).nonlocals
            autocast = closure["autocast_instance"]
            device = next((each.device.type for each in module.parameters()), autocast.device)
            settings = {"dtype": to_json(autocast.fast_dtype), "enabled": autocast._enabled}
            return {"kind": "autocast", **settings} if device == autocast.device else None, closure["func"]
        case "accelerate.utils.operations", "forward":
            return {"kind": "float32_outputs"}, plain.__wrapped__.model_forward
        case "accelerate.hooks", "new_forward" if type(module._hf_hook).__name__ == "AlignDevicesHook":
            hook, device = module._hf_hook, module._hf_hook.execution_device
            if device is not None:
                device = f"cuda:{device}" if type(device) is int else str(device)
            settings = {"io_same_device": hook.io_same_device, "skip_keys": to_json(hook.skip_keys)}
            return {"kind": "device", "device": device, **settings}, module._old_forward
    raise NotStorable("a forward that was replaced")


def wrap_again(
    module: Any, wrappers: Sequence[Wrapper], device: torch.device, place: Callable[[str], torch.device]
) -> None:
    """Restore the recorded wrappers, except torch.compile. `place` maps a recorded device to a local one."""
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
