"""Where the worker finds its Python and its packages: in this environment, or in a rebuilt one."""

import os
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tracebench.environment.builder import Environment
from tracebench.environment.distributions import TRACEBENCH, installed, with_requirements
from tracebench.environment.installed import installed_paths

_SANDBOX_PACKAGES = ("landlock", "pyseccomp")


class Paths(NamedTuple):
    """A worker's Python and its import path."""

    command: list[str]
    first: list[str]
    """The import path that applies before the worker is confined."""
    readable: list[str]
    prefixes: list[str]
    packages: str | None = None
    spare: str | None = None
    """A folder of TraceBench's own requirements, in case the rebuilt environment lacks any."""


def current_paths(is_isolated: bool) -> Paths:
    paths = list(installed_paths())
    return Paths([sys.executable], paths if is_isolated else sys.path, paths, [sys.prefix, sys.base_prefix])


def rebuilt_paths(environment: Environment, scratch: Path) -> Paths:
    """Link TraceBench in beside the environment, so that nothing is installed there and no version changes."""
    own, spare, linked = scratch / "own", scratch / "spare", []

    def link(folder: Path, source: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / source.name).exists():
            (folder / source.name).symlink_to(source)
            linked.append(os.path.realpath(source))

    for module in {point.module.partition(".")[0] for point in distribution(TRACEBENCH).entry_points}:
        if (spec := find_spec(module)) and spec.origin:
            link(own, Path(spec.origin).parent)
    for package in (installed()[name] for name in with_requirements([TRACEBENCH])):
        for top in {name.partition("/")[0] for name in package.files()}:
            is_ours = package.name == TRACEBENCH and top.endswith(".dist-info")
            if is_ours or not (package.name == TRACEBENCH or top.endswith((".dist-info", ".pth"))):
                link(own if is_ours or package.name in _SANDBOX_PACKAGES else spare, package.root / top)
    python, packages = environment.python, str(environment.packages)
    readable = [str(scratch), packages, *linked]
    return Paths([python.executable, "-S"], [str(own)], readable, [python.prefix], packages, str(spare))
