"""Finds the files that an application's start-up reads, and decides which of them may be stored.

Models, prompts, indexes and config are stored. Any other file is data, which may be personal and could not be erased from
a part that all decisions share. If start-up needs such a file, that is a replay blocker.
"""

import ast
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tracebench.application.slices import Slice
from tracebench.environment.files import component_of, declared_component, is_secret_file
from tracebench.environment.installed import is_below
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component
from tracebench.process import known_secrets
from tracebench.source.loaded_files import LoadedFiles, size_and_mtime
from tracebench.source.statements import IMPORTS
from tracebench.steps.callers import source_line
from tracebench.steps.files import ModelFolders, user_path
from tracebench.store import blobs
from tracebench.text.safe_text import one_line

_MAX_FILES_IN_FOLDER = 200
_MAX_DATA_BLOCKERS = 5
_MAX_SUBJECTS = 5
_MAX_TEXT_BYTES = 16 << 20
_WRITE_MODES = {"a", "w", "x", "ab", "wb", "a+", "w+"}
_DATA_FILE = re.compile(
    r"\.(?:csv|tsv|parquet|feather|arrow|xlsx?|jsonl?|ndjson|txt|md|np[yz]|pkl|pickle|joblib|xml|pdf)(?:\.gz)?$"
)


class StartUpFiles:
    """Sorts the files that start-up read into those to store, and those that block a replay.

    `paths` are the strings in the job's globals and variables. A file that mentions one of the `subjects` is data.
    """

    def __init__(self, code: Slice, paths: Collection[str], names: Names, subjects: Collection[str]) -> None:
        self._loaded = LoadedFiles.current()
        self._statements = [pair for pair in code.statements() if not isinstance(pair[1].node, IMPORTS)]
        folders = [os.path.dirname(module.file) for module in code.modules.values() if module.file]
        self._folders = {os.getcwd(), *folders, *map(os.path.dirname, folders)}
        nodes = (node for module in code.modules.values() for node in ast.walk(module.tree))
        self.constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
        needed = self._read_at_start_up(names)
        used = needed | self._files_named([*code.words, *paths]) | set(self._loaded.read_by_decisions)
        mentioned = self._files_named([*self.constants, *paths, *sys.argv[1:]])
        self.storable: dict[str, tuple[Component, Path | bytes]] = {}
        self._data_files: list[str] = []
        self._changed_files: list[str] = []
        for path in sorted(used | mentioned):
            if is_secret_file(path) or path.endswith(".py") or is_below(path, ModelFolders.current().paths):
                continue
            component = component_of(path, names)
            # A model that is recorded as a value needs no file. Config is stored even so, as evidence.
            if component is Component.MODEL and path not in used:
                continue
            try:
                content = self._content(path, component) if component else b""
            except OSError:
                if path in needed:
                    self._changed_files.append(path)
                continue
            is_trusted = component is Component.MODEL or declared_component(path, names)
            if component and (is_trusted or not mentions(content, subjects)):
                self.storable[path] = component, content
            elif path in needed:
                self._data_files.append(path)

    def _files_on_disk(self, texts: Iterable[Any]) -> Iterator[str]:
        """Yield the files that these strings name. A library may read a file from C, or before TraceBench watches."""
        for text in filter(_may_be_path, texts):
            for path in filter(None, {user_path(os.path.join(folder, text)) for folder in self._folders}):
                if os.path.isfile(path):
                    yield path
                elif os.path.isdir(path) and component_of(f"{path}/_", Names()):  # Such as `prompts/`.
                    files = [each for each in Path(path).rglob("*") if each.is_file()]
                    files = [each for each in files if each.suffix not in (".py", ".pyc")]
                    if len(files) <= _MAX_FILES_IN_FOLDER:
                        yield from map(str, files)

    def _files_named(self, texts: Collection[Any]) -> set[str]:
        """Add the files that were read from any folder under one of these names."""
        names = {os.path.basename(each) for each in texts if isinstance(each, str)}
        read = (path for path in list(self._loaded.reads) if os.path.basename(path) in names)
        return {*self._files_on_disk(texts), *read}

    def _read_at_start_up(self, names: Names) -> set[str]:
        """Return the files that the slice's statements name, or were seen to read."""
        called = {name for _, each in self._statements for name in each.on_import.reads}
        texts = set()
        for _, statement in self._statements:
            if _WRITE_MODES.isdisjoint(statement.on_import.constants):
                texts |= statement.on_import.constants
            if getattr(statement.node, "name", None) in called:
                texts |= statement.on_call.constants
        named = self._files_on_disk(texts)
        paths = {path for path in named if _DATA_FILE.search(path) or component_of(path, names)}
        for path, read in list(self._loaded.reads.items()):
            for file, line in list(read.read_by):
                if any(file == module.file and each.has_line(line) for module, each in self._statements):
                    paths.add(path)
        return paths

    def _content(self, path: str, component: Component) -> Path | bytes:
        """Return a file as it was read, with a text's secrets masked. Raise OSError if that version is gone."""
        read = self._loaded.reads.get(path)
        if (data := read.data if read else None) is None:
            if read and read.size_and_mtime != size_and_mtime(path):
                raise OSError("the file has changed since it was read")
            if component is Component.MODEL or os.path.getsize(path) > _MAX_TEXT_BYTES:
                return Path(path)
            data = Path(path).read_bytes()
        return data if component is Component.MODEL else known_secrets.masked_file(data, path)

    def texts(self) -> list[str]:
        contents = (content for _, content in self.storable.values() if isinstance(content, bytes))
        return [content.decode(errors="replace") for content in contents if b"\0" not in content]

    def blockers(self) -> Iterator[CaptureGap]:
        for path in self._changed_files:
            what = f"the file {one_line(os.path.basename(path))}, which has changed or gone since it was read"
            yield self._gap(path, what, "leave that file as it is while the job runs")
        for path in self._data_files[:_MAX_DATA_BLOCKERS]:
            name = one_line(os.path.basename(path))
            what = f"the data file {name} ({_digest(path)}), which may hold personal data"
            setting = f"names.config.artifacts = [{json.dumps(name)}]"
            yield self._gap(
                path, what, f"{setting}  # in tracebench.toml, if it holds none; else read it in a step"
            )

    def _gap(self, path: str, what: str, fix: str) -> CaptureGap:
        """Place the gap at a statement that was seen to read the file."""
        read_by = list(read.read_by) if (read := self._loaded.reads.get(path)) else []
        places = (
            source_line(module.name, file, line)
            for module, statement in self._statements
            for file, line in sorted(read_by)
            if file == module.file and statement.has_line(line)
        )
        file, line = next(places, (None, None))
        return CaptureGap(what=what, fix=fix, file=file, line=line)


def _may_be_path(text: object) -> bool:
    return isinstance(text, str) and 2 < len(text) < 256 and text.isprintable() and bool(text.strip("./"))


def mentions(content: Path | bytes, subjects: Collection[str]) -> bool:
    """Whether a file's content has one of these subjects as a word. Very short ids are ignored, since any file would contain them."""
    long_enough = (each for each in subjects if len(each) > (3 if each.isdigit() else 2))
    ids = [re.escape(each.encode(errors="replace")) for each in long_enough]
    word = rb"(?<![\w.])(?:%b)(?!\w)" % b"|".join(ids[:_MAX_SUBJECTS])
    return bool(ids and isinstance(content, bytes) and re.search(word, content))


def _digest(path: str) -> str:
    try:
        with open(path, "rb") as stream:
            return f"sha256:{blobs.digest_of_stream(stream)}"
    except OSError:
        return "no longer there"
