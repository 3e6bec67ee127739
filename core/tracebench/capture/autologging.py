"""What every tracker's hooks watch: the seeds that a job sets, and its calls of transformers models."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.recorder import Recorder
from tracebench.capture.patching import patch, when_imported
from tracebench.errors import import_extra
from tracebench.evidence.interface import active_run

_SEEDERS = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
_recorders: dict[str, Callable[[], Recorder | None]] = {}
_last_active: list[str] = []

seeds: dict[str, str] = {}
"""The last seed that the job gave to each seeding function."""


def watch(tracker: str, current_recorder: Callable[[], Recorder | None], faults: Faults) -> None:
    _watch_seeds()
    if not _recorders:
        when_imported("transformers.modeling_utils", lambda _: _watch_transformers(faults))
    _recorders[tracker] = current_recorder


@cache
def _watch_seeds() -> None:
    for module, name in _SEEDERS.items():
        when_imported(module, partial(_patch_seeder, name))


def _patch_seeder(name: str, module: Any) -> None:
    patch(module, name, partial(_seeding, f"{module.__name__}.{name}"))


def _seeding(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    seed = next(iter((*args, *kwargs.values())), None)
    if hasattr(seed, "__index__") and getattr(seed, "ndim", 0) == 0:
        seeds[name] = str(seed)
    else:
        seeds.pop(name, None)
    return result


def _watch_transformers(faults: Faults) -> None:
    with faults.guard("watch transformers, which needs the 'torch' extra"):
        import_extra("tracebench_torch.capturing.autolog", "torch", "it").watch_all(
            partial(_current_recorder, faults)
        )


def _current_recorder(faults: Faults) -> Recorder | None:
    """From the tracker with an active run, else the one that had the last, else any that will open one."""
    with faults.guard("record a model's call"):
        if active := active_run():
            _last_active[:] = [active.identity.tracker]
        return next(filter(None, (_recorders[tracker]() for tracker in _last_active or _recorders)), None)
    return None
