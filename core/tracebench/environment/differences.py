"""Compares this machine's Python, packages and processor with recorded ones, to explain a replay that differs."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import packages_distributions
from typing import Any

from packaging.utils import canonicalize_name

from tracebench.environment.local_settings import LocalSettings
from tracebench.environment.runtime import PYTHON_NAME, installed_packages, minor_version, processor

_BUILD = re.compile(r"-(?:cpu|gpu|binary|headless|skinny|cu\d+)$")
_providers = cache(packages_distributions)
"""Reads every package's file list, so it is called only when a version differs."""


def library_of(distribution: str) -> str:
    """Return a distribution's name without its build suffix, so that `xgboost-cpu` is compared with `xgboost`."""
    return _BUILD.sub("", canonicalize_name(distribution))


def _versions(packages: Mapping[str, str]) -> dict[str, str]:
    ordered = sorted(packages.items(), reverse=True)  # So that `xgboost` wins over `xgboost-cpu`.
    return {library_of(name): version for name, version in ordered if name != "tracebench"}


def package_differences(recorded: Mapping[str, Any], modules: Iterable[str]) -> tuple[str, ...]:
    """List the changed versions of Python, and of the packages that provide these top-level `modules`."""
    then, now = _versions(recorded["packages"]), _versions(installed_packages())
    if changed := {name for name in then.keys() & now.keys() if then[name] != now[name]}:
        changed &= {library_of(name) for module in modules for name in _providers().get(module, [module])}
    differences = [f"{name} {then[name]} -> {now[name]}" for name in sorted(changed)]
    if minor_version(recorded["python"]) != minor_version(PYTHON_NAME):
        differences.append(f"python {recorded['python']} -> {PYTHON_NAME}")
    return tuple(differences)


def processor_difference(recorded: Mapping[str, Any]) -> tuple[str, ...]:
    return (f"cpu {recorded['cpu']} -> {processor()}",) if recorded["cpu"] != processor() else ()


def locale_differences(recorded: Mapping[str, Any]) -> tuple[str, ...]:
    absent = LocalSettings.model_validate(recorded["local"]).absent_locales() if "local" in recorded else ()
    return tuple(f"locale {name} -> not installed" for name in absent)


def absent_packages(recorded: Mapping[str, Any], module: str) -> str:
    """Name the recorded packages that are not installed here and can provide a top-level module. Empty if none can."""
    absent = sorted(_versions(recorded["packages"]).keys() - _versions(installed_packages()).keys())
    used = recorded.get("used")
    if used is None:  # Version 1 does not say which packages the job used.
        used = {name: {} for name in absent}
    modules = {library_of(name): each.get("modules") for name, each in used.items()}
    providers = [
        name
        for name in absent
        if name == canonicalize_name(module)
        or any(each.partition(".")[0] == module for each in modules.get(name) or ())
    ]
    # Earlier releases did not list a package's modules, and `yaml` comes from `pyyaml`.
    likely = providers or [name for name in absent if name in modules and modules[name] is None]
    return ", ".join(likely[:3]) + (f" or one of {len(likely) - 3} more" if likely[3:] else "")
