"""Records and restores the torch settings that change results, and describes the hardware and library versions."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, reduce
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
import xxhash

from tracebench.environment.runtime import processor
from tracebench.errors import BadInput
from tracebench.process.library_versions import installed_version
from tracebench.store import versions
from tracebench_torch.wrappers import known_wrappers

_VARIABLES = {"cublas_workspace": "CUBLAS_WORKSPACE_CONFIG", "tf32_override": "NVIDIA_TF32_OVERRIDE"}
"""CUDA reads these when it starts, and never again."""
FLASH_PACKAGES = {"flash_attention_2": "flash-attn", "flash_attention_3": "flash-attn-3"}
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A setting's getter and setter."""


def _attribute(path: str) -> _Switch:
    *owners, name = path.split(".")

    def owner() -> Any:
        return reduce(getattr, owners, torch.backends)

    return lambda: getattr(owner(), name), lambda value: setattr(owner(), name, value)


def _functions(read: str, write: str) -> _Switch:
    """Look up a getter and a setter only when they are used, since some versions of torch lack them."""
    return lambda: attrgetter(read)(torch.backends)(), lambda value: attrgetter(write)(torch.backends)(value)


def _reduction(kind: str) -> _Switch:
    """Older versions of torch have only the first flag of the pair, and always allow split-K."""
    name, matmul = f"allow_{kind}_reduced_precision_reduction", torch.backends.cuda.matmul
    split = f"{name}_split_k"
    return (
        lambda: [getattr(matmul, name), getattr(matmul, split, True)],
        lambda pair: setattr(matmul, name, tuple(pair) if hasattr(matmul, split) else pair[0]),
    )


def _tf32(path: str) -> _Switch:
    read, write = _attribute(f"{path}.allow_tf32")
    return lambda: "tf32" if read() else "ieee", lambda precision: write(precision == "tf32")


def _set_cpu_matmul(precision: str) -> None:
    otherwise = "high" if torch.backends.cuda.matmul.allow_tf32 else "highest"
    torch.set_float32_matmul_precision("medium" if precision == "bf16" else otherwise)


def _precisions() -> dict[str, _Switch]:
    """Use `fp32_precision` if torch has it, since reading `allow_tf32` raises once that has been set.

    Otherwise the older flags are stored under the same names, so that any version can restore them.
    """
    if hasattr(torch.backends, "fp32_precision"):
        parts = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
        return {f"{part}.fp32_precision": _attribute(f"{part}.fp32_precision") for part in parts}
    return {
        "cuda.matmul.fp32_precision": _tf32("cuda.matmul"),
        "cudnn.conv.fp32_precision": _tf32("cudnn"),
        "cudnn.rnn.fp32_precision": _tf32("cudnn"),
        "mkldnn.matmul.fp32_precision": (
            lambda: "bf16" if torch.get_float32_matmul_precision() == "medium" else "ieee",
            _set_cpu_matmul,
        ),
    }


_FLAGS = [
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_accumulation",
]
_SWITCHES: Mapping[str, _Switch] = {
    **_precisions(),
    **{path: _attribute(path) for path in _FLAGS},
    **{f"{kind}_reduction": _reduction(kind) for kind in ("fp16", "bf16")},
    **{
        f"{kernel}_sdp": _functions(f"cuda.{kernel}_sdp_enabled", f"cuda.enable_{kernel}_sdp")
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "math_sdp_reduction": _functions(
        "cuda.fp16_bf16_reduction_math_sdp_allowed", "cuda.allow_fp16_bf16_reduction_math_sdp"
    ),
    "attention_fast_path": _functions("mha.get_fastpath_enabled", "mha.set_fastpath_enabled"),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default_dtype": (
        lambda: dtype_name(torch.get_default_dtype()),
        lambda name: torch.set_default_dtype(parse_dtype(name)),
    ),
    "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}.get(name, name), None)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise BadInput(f"'{name}' is not a dtype: use float32, float16 or bfloat16")
    return dtype


def parse_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise BadInput(f"'{name}' is not a device: use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
        return torch.device("cuda", device.index or 0)
    raise BadInput(f"this machine, or this build of torch, has no device '{name}' to run on")


@cache
def _hardware(device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        capability = torch.backends.cpu.get_cpu_capability()
        return {"processor": f"{processor()} ({platform.machine()}, {capability})"}
    gpu = torch.cuda.get_device_properties(device)
    return {
        "processor": gpu.name,
        "multiprocessors": [gpu.multi_processor_count, gpu.max_threads_per_multi_processor],
        "cuda": [torch.version.cuda, torch.backends.cudnn.version()],  # type: ignore[no-untyped-call]
    }


def device_of(model: torch.nn.Module) -> torch.device:
    return next((each.device for each in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def attention_of(model: Any) -> str | None:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def is_capturing_graph() -> bool:
    """Return whether a CUDA graph is being captured. Reading a tensor then would break the graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def facts(model: Any) -> dict[str, Any]:
    """Describe the versions, hardware and dtypes, which a replay cannot set. If all match, it must be exact."""
    device, parameters = device_of(model), list(model.parameters())
    attributes = {"torch": "forward", "transformers": "config", "peft": "peft_config"}
    libraries = [library for library, attribute in attributes.items() if hasattr(model, attribute)]
    if (attention := attention_of(model)) in FLASH_PACKAGES:
        libraries.append(FLASH_PACKAGES[attention])
    wrappers = known_wrappers(model)
    dtypes = {dtype_name(each.dtype) for each in parameters if each.is_floating_point()}
    dtypes |= {each["dtype"]["dtype"] for each in wrappers if each["kind"] == "autocast" and each["enabled"]}
    devices = dict.fromkeys([device, *(each.device for each in parameters)])
    return {
        **{library: installed_version(library) for library in libraries},
        "device": "+".join(each.type for each in devices),
        **_hardware(device),
        "dtype": sorted(dtypes),
        "attention": attention,
        "compiled": any(getattr(module, "_compiled_call_impl", None) for module in model.modules())
        or any(each["kind"] == "compiled" for each in wrappers),
    }


def _switches() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _SWITCHES.items():
        with suppress(AttributeError):  # Not in this version of torch.
            values[name] = read()
    return values


def _set_older_flags(wanted: Mapping[str, Any]) -> None:
    """Make the older TF32 flags agree with `fp32_precision`. While they disagree, reading them raises."""
    is_tf32 = wanted["cuda.matmul.fp32_precision"] == "tf32"
    is_bf16 = wanted["mkldnn.matmul.fp32_precision"] == "bf16"
    otherwise = "high" if is_tf32 else "highest"
    torch.set_float32_matmul_precision("medium" if is_bf16 else otherwise)
    torch.backends.cudnn.allow_tf32 = wanted["cudnn.conv.fp32_precision"] == "tf32"


def _set_switches(wanted: Mapping[str, Any]) -> None:
    if any(read() != wanted.get(name, read()) for name, (read, _) in _precisions().items()):
        _set_older_flags(wanted)
    for name, (read, write) in _SWITCHES.items():
        with suppress(AttributeError, KeyError):
            if read() != wanted[name]:
                write(wanted[name])


def describe(model: torch.nn.Module) -> dict[str, Any]:
    kind = device_of(model).type
    return {
        "schema": versions.newest(versions.TORCH_RUNTIME),
        "facts": facts(model),
        "switches": _switches(),
        "autocast": dtype_name(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None,
        **{key: os.environ.get(name) for key, name in _VARIABLES.items()},
    }


def differences(recorded: Mapping[str, Any], model: torch.nn.Module) -> tuple[str, ...]:
    """List the facts that differ between the recorded runtime and this one."""
    before, now = dict(recorded["facts"]), facts(model)
    if "cuda" in before["device"] and "cuda" in now["device"]:
        for key, name in _VARIABLES.items():
            before[name], now[name] = recorded.get(key, "not recorded"), os.environ.get(name)

    def as_text(value: object) -> str:
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    return tuple(
        f"{name} {as_text(before.get(name))} -> {as_text(now.get(name))}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    )


def before_cuda_starts(recorded: Mapping[str, Any]) -> None:
    """Set the recorded variables. Once CUDA has started they are left alone, and `differences` names them."""
    if "cuda" in recorded["facts"]["device"] and not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for key, name in _VARIABLES.items():
            os.environ.pop(name, None)
            if recorded.get(key) is not None:
                os.environ[name] = recorded[key]


@contextmanager
def restored(recorded: Mapping[str, Any], device: torch.device) -> Iterator[None]:
    """Apply the recorded settings, never stricter ones. Restore the caller's settings and RNG on exit."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        undo.callback(_set_switches, _switches())
        _set_switches(recorded["switches"])
        if recorded["autocast"]:
            undo.enter_context(torch.autocast(device.type, parse_dtype(recorded["autocast"])))
        yield


def rng_states(device: torch.device) -> dict[str, bytes]:
    states = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return {kind: state.numpy().tobytes() for kind, state in states.items()}


def as_state(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def set_rng_states(states: Mapping[str, bytes], device: torch.device) -> None:
    torch.set_rng_state(as_state(states["cpu"]))
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(as_state(states["cuda"]), device)


@cache
def noise_probe(device: torch.device, rows: int, vocabulary: int) -> str:
    """Hash a sample of sampling noise, which differs between devices and between GPU models.

    Two devices with the same hash draw the same noise.
    """
    generator = torch.Generator(device).manual_seed(0)
    noise = torch.empty(rows, vocabulary, dtype=torch.float32, device=device)
    noise.exponential_(generator=generator)
    return xxhash.xxh3_64_hexdigest(noise.cpu().numpy().tobytes())
