"""Copies an application's source, files and start-up into the local store. docs/format.md describes them."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from tracebench.application.modules import Module
from tracebench.application.reads import StartUpFiles
from tracebench.application.requirements import Requirements
from tracebench.application.slices import Slice
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.format.state import STATE, Key, encode_values
from tracebench.capture.pins import Pins
from tracebench.environment.code import masked_source
from tracebench.evidence.record import Component
from tracebench.store import versions
from tracebench.text.safe_text import counted, shorten

DESCRIPTION = "application.json"


@dataclass(frozen=True, eq=False)
class StoredApplication:
    """An application's stored parts."""

    parts: Mapping[Component, tuple[Part, ...]]
    blockers: tuple[str, ...]
    shared: Mapping[Key, bytes]
    """The values that are sealed with it."""
    words: frozenset[Any]


@cache
def _warn_of_secret() -> None:
    logging.getLogger("tracebench").warning(
        "TraceBench masked a secret that is written in the application's source: read it from the environment"
    )


def _file_name(module: Module) -> str:
    return module.name.replace(".", "/") + ("/__init__.py" if module.is_package else ".py")


def _source(pins: Pins, code: Slice) -> Part:
    read = {_file_name(each): each.source for each in code.modules.values() if each.file}
    masked = {name: masked_source(source) for name, source in read.items()}
    source = f"the application's code: {shorten(', '.join(sorted(code.modules)))}"
    part = pins.store(Component.MODEL, source, masked or {"empty": b""})
    if masked == read:
        return part
    _warn_of_secret()
    return part.model_copy(update={"warning": "secrets in its source were masked"})


def _module(code: Slice, module: Module) -> dict[str, Any]:
    return {
        "source": _file_name(module) if module.file else None,
        "file": module.file,
        "package": module.package,
        "imported": bool(module.values),
        "bare": module.bare,
        "start_up": code.plan(module.name),
    }


def store(
    pins: Pins, needs: Requirements, reads: StartUpFiles, variables: Mapping[str, str], blockers: list[str]
) -> StoredApplication:
    code = needs.code
    parts, places = {Component.MODEL: [source := _source(pins, code)]}, {}
    for path, (component, content) in reads.sealed.items():
        part = pins.store(component, f"{os.path.basename(path)}, as it was read", {"file": content})
        parts.setdefault(component, []).append(part)
        places[path] = part.tree
    description = {
        "schema": versions.newest(versions.APPLICATION),
        "code": source.tree,
        "modules": {name: _module(code, module) for name, module in sorted(code.modules.items())},
        "initializers": code.initializers,
        "folder": os.getcwd(),
        "files": places,
        "variables": variables,
    }
    shared = {key: root.data for key, root in needs.roots.items() if root.node and not root.is_private}
    files = {DESCRIPTION: json.dumps(description).encode(), STATE: encode_values(shared)}
    what = f"its start-up: {counted(len(list(code.start_up())), 'statement')}, and its settings"
    parts.setdefault(Component.CONFIG, []).append(pins.store(Component.CONFIG, what, files))
    edited = (
        f"the module {module.name}, whose {name} is not what its file says"
        for module in code.modules.values()
        if (name := module.edited([name for each, name in code.needed if each == module.name]))
    )
    words = code.words | {each.lower() for each in code.words if isinstance(each, str)}
    every = {component: tuple(each) for component, each in parts.items()}
    return StoredApplication(every, (*blockers, *edited, *reads.blockers()), shared, frozenset(words))
