"""Writes an application's source, files, import plan and shared values to the local store. See docs/format.md."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tracebench.application.requirements import Requirements
from tracebench.application.slices import Slice
from tracebench.application.start_up_files import StartUpFiles
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.format.state import STATE, Key, encode_values
from tracebench.capture.pins import MAX_SEPARATE_PARTS, Pins
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import Component
from tracebench.source.modules import masked_files
from tracebench.store import versions
from tracebench.text.safe_text import counted, shorten

DESCRIPTION = "application.json"


@dataclass(frozen=True, eq=False)
class StoredApplication:
    """The stored parts that many decisions share."""

    parts: Mapping[Component, tuple[Part, ...]]
    blockers: tuple[CaptureGap | str, ...]
    shared_values: Mapping[Key, bytes]
    """The recorded values that are stored with the parts. Any others go into each decision's own entry."""
    words: frozenset[Any]
    """The attribute names, strings and numbers in the code, with a lower-case copy of each string."""
    variables: frozenset[str]
    """The names of the environment variables that a replay gets."""


@cache
def _warn_once_of_secret() -> None:
    logging.getLogger("tracebench").warning(
        "TraceBench masked a secret that is written in the application's source: read it from the environment"
    )


def _store_source(pins: Pins, code: Slice) -> Part:
    files, is_masked = masked_files(code.modules.values())
    label = f"the application's code: {shorten(', '.join(sorted(code.modules)))}"
    part = pins.store(Component.MODEL, label, files or {"empty": b""})
    if not is_masked:
        return part
    _warn_once_of_secret()
    return part.model_copy(update={"warning": "secrets in its source were masked"})


def _store_files(
    pins: Pins, component: Component, files: Mapping[str, Path | bytes]
) -> Iterator[tuple[Part, dict[str, str]]]:
    """Yield each part, and by path the folder that holds a file."""
    if len(files) > MAX_SEPARATE_PARTS:
        contents = {f"{at}/file": content for at, content in enumerate(files.values())}
        part = pins.store(component, f"{counted(len(files), 'file')}, as they were read", contents)
        yield part, {path: f"{part.tree}/{at}" for at, path in enumerate(files)}
    else:
        for path, content in files.items():
            part = pins.store(component, f"{os.path.basename(path)}, as it was read", {"file": content})
            yield part, {path: str(part.tree)}


def store_application(
    pins: Pins,
    needs: Requirements,
    files: StartUpFiles,
    variables: Mapping[str, str],
    blockers: list[CaptureGap | str],
) -> StoredApplication:
    code = needs.slice
    source = _store_source(pins, code)
    parts: dict[Component, tuple[Part, ...]] = {Component.MODEL: (source,)}
    file_trees: dict[str, str] = {}
    for component in Component:
        of_component = {
            path: content for path, (kind, content) in files.storable.items() if kind is component
        }
        for part, folders in _store_files(pins, component, of_component):
            parts[component] = (*parts.get(component, ()), part)
            file_trees |= folders
    modules = {
        name: {
            "source": module.stored_path,
            "file": module.file,
            "package": module.package,
            "imported": bool(module.globals),
            "bare": module.undecorated,
            "start_up": code.import_plan(name),
        }
        for name, module in sorted(code.modules.items())
    }
    description = {
        "schema": versions.newest(versions.APPLICATION),
        "code": source.tree,
        "modules": modules,
        "initializers": code.initializers,
        "aliases": needs.aliases,
        "folder": os.getcwd(),
        "files": file_trees,
        "variables": variables,
    }
    shared = {key: each.data for key, each in needs.values.items() if each.node and not each.is_private}
    contents = {DESCRIPTION: json.dumps(description).encode(), STATE: encode_values(shared)}
    label = f"its start-up: {counted(len(list(code.statements())), 'statement')}, and its settings"
    start_up = pins.store(Component.CONFIG, label, contents)
    parts[Component.CONFIG] = (*parts.get(Component.CONFIG, ()), start_up)
    for module in code.modules.values():
        blockers = [*blockers, *module.edits([name for owner, name in code.needed if owner == module.name])]
    words = code.words | {each.lower() for each in code.words if isinstance(each, str)}
    return StoredApplication(
        parts, (*blockers, *files.blockers()), shared, frozenset(words), frozenset(variables)
    )
