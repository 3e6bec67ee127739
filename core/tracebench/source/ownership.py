"""Tells the user's own modules from the standard library and installed packages. An editable install is the user's."""

import os
import sys
import sysconfig
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from inspect import getattr_static
from types import ModuleType

from tracebench.environment.installed import installed_paths, is_below

SCRIPT = "__main__"


def canonical_name(module: object) -> str:
    """Return a module's usual name. In a worker that multiprocessing spawns, the script is called `__mp_main__`."""
    return SCRIPT if module == "__mp_main__" else str(module)


@cache
def is_user_file(file: str) -> bool:
    path = os.path.realpath(file)
    return not (is_below(path, installed_paths()) or _is_launcher(path))


def _is_launcher(path: str) -> bool:
    """Whether a file is a command that an installer wrote, such as `.venv/bin/uvicorn`."""
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    folders = (os.path.realpath(sysconfig.get_path("scripts", each)) for each in schemes)
    return not os.path.splitext(path)[1] and os.path.dirname(path) in folders


def is_user_module(name: str) -> bool:
    """A name that is missing from `sys.modules` counts as the user's, since that module was loaded by hand."""
    return canonical_name(name) == SCRIPT or name not in sys.modules or user_module_spec(name) is not None


def is_user_object(value: object) -> bool:
    return is_user_module(type(value).__module__)


def user_module_file(module: object) -> str | None:
    """Return the file of an imported module, or None if the value is not one of the user's modules."""
    file = getattr_static(module, "__file__", None) if issubclass(type(module), ModuleType) else None
    if isinstance(file, str) and os.path.isabs(file) and is_user_file(file):
        return os.path.abspath(file)
    return None


def user_module_spec(name: str) -> ModuleSpec | None:
    """Locate one of the user's modules without importing anything. Return None for a library, and for the script."""
    if canonical_name(name) == SCRIPT:
        return None
    if name in sys.modules:
        spec = getattr_static(sys.modules[name], "__spec__", None)
    elif "." not in name:
        spec = next(filter(None, (finder.find_spec(name, None) for finder in list(sys.meta_path))), None)
    else:
        parent = user_module_spec(name.rpartition(".")[0])
        spec = parent and PathFinder.find_spec(name, parent.submodule_search_locations or [])
    if not isinstance(spec, ModuleSpec):
        return None
    path = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
    return spec if path and is_user_file(path) else None
