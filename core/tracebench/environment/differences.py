"""How this machine's runtime differs from a recorded one, in the packages that a call used."""

import platform
import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import packages_distributions
from typing import Any

from packaging.utils import canonicalize_name

from tracebench.environment.runtime import installed_packages, processor

_BUILD = re.compile(r"-(?:cpu|gpu|binary|headless|skinny|cu\d+)$")
_providers = cache(
    packages_distributions
)  # It reads every package's file list, so it runs only when a version differs.


def library_of(distribution: str) -> str:
    """The name without its build, so that `xgboost-cpu` is compared with `xgboost`."""
    return _BUILD.sub("", canonicalize_name(distribution))


def _versions(packages: Mapping[str, str]) -> dict[str, str]:
    return {
        library_of(name): version
        for name, version in sorted(packages.items(), reverse=True)
        if name != "tracebench"
    }


def package_differences(recorded: Mapping[str, Any], modules: Iterable[str]) -> tuple[str, ...]:
    """`modules` are the top-level ones that the call used."""
    then, now = _versions(recorded["packages"]), _versions(installed_packages())
    changed = {name for name in then.keys() & now.keys() if then[name] != now[name]}
    used = {
        library_of(name)
        for module in (modules if changed else ())
        for name in _providers().get(module, [module])
    }
    pairs = {name: (then[name], now[name]) for name in sorted(changed & used)}
    if (
        recorded["python"].rpartition(".")[0]
        != (python := f"{platform.python_implementation()} {platform.python_version()}").rpartition(".")[0]
    ):
        pairs["python"] = recorded["python"], python
    return tuple(f"{name} {before} -> {after}" for name, (before, after) in pairs.items())


def processor_difference(recorded: Mapping[str, Any]) -> tuple[str, ...]:
    return (f"cpu {recorded['cpu']} -> {processor()}",) if recorded["cpu"] != processor() else ()


def absent_packages(recorded: Mapping[str, Any], module: str) -> str:
    """The recorded packages that are not here and could have held a module, as a short list. Empty if there are none."""
    absent = sorted(_versions(recorded["packages"]).keys() - _versions(installed_packages()).keys())
    likely = [name for name in absent if name == canonicalize_name(module)] or absent
    return ", ".join(likely[:3]) + (f" or one of {len(likely) - 3} more" if likely[3:] else "")
