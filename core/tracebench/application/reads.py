"""The files and environment variables that an application's start-up needs, and which of them may be sealed."""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tracebench import known_secrets
from tracebench.application.slicing import Slice
from tracebench.environment import sources
from tracebench.environment.files import component_of, is_secret_file
from tracebench.environment.installed import is_below
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component
from tracebench.steps.files import jobs_path, model_folders
from tracebench.store import blobs

_MOST_IN_A_FOLDER = 200
_TEXT_LIMIT = 16 << 20
_DATA = re.compile(
    r"\.(?:csv|tsv|parquet|feather|arrow|xlsx?|jsonl?|ndjson|txt|md|np[yz]|pkl|pickle|joblib|xml|pdf)(?:\.gz)?$"
)


def _named_files(texts: Iterable[Any], folders: Collection[str]) -> Iterator[str]:
    """The files that these texts name. A library may read them from C, or have read them before we watched."""
    for text in texts:
        if isinstance(text, str) and 2 < len(text) < 256 and text.isprintable() and text.strip("./"):
            for path in {jobs_path(os.path.join(folder, text)) for folder in folders}:
                if path and os.path.isfile(path):
                    yield path
                elif path and os.path.isdir(path) and component_of(f"{path}/_", Names()):
                    files = [
                        str(each)
                        for each in Path(path).rglob("*")
                        if each.is_file() and each.suffix not in (".py", ".pyc")
                    ]
                    yield from files if len(files) <= _MOST_IN_A_FOLDER else ()


class Reads:
    """Sorts the files into those that are sealed, and the data that start-up needs and that cannot be."""

    def __init__(self, code: Slice, paths: Collection[str], names: Names) -> None:
        """`paths` are the texts that the job's values and variables hold."""
        own = [os.path.dirname(each.file) for each in code.modules.values() if each.file]
        folders = {os.getcwd(), *own, *map(os.path.dirname, own)}
        ran = [each for _, each in code.start_up()]
        called = {name for each in ran for name in each.now.reads}
        early = {text for each in ran for text in each.now.constants}
        early.update(
            text
            for each in ran
            if getattr(each.node, "name", None) in called
            for text in each.later.constants
        )
        needed = {
            path for path in _named_files(early, folders) if _DATA.search(path) or component_of(path, names)
        }
        for module, statement in code.start_up():
            if not isinstance(statement.node, ast.Import | ast.ImportFrom):
                needed.update(
                    path
                    for path, read in list(sources.reads.items())
                    if any(file == module.file and statement.has_line(line) for file, line in read.statements)
                )
        # A model that is recorded as a value needs no file. Config is sealed even so, as evidence.
        self.texts = {
            node.value
            for each in code.modules.values()
            for node in ast.walk(each.tree)
            if isinstance(node, ast.Constant)
        }
        mentioned = {*self.texts, *paths, *sys.argv[1:]}
        bases = {os.path.basename(each) for each in mentioned if isinstance(each, str)}
        evidence = {
            *_named_files(mentioned, folders),
            *(each for each in list(sources.reads) if os.path.basename(each) in bases),
        }
        lazy = {
            *_named_files([*code.words, *paths], folders),
            *(each for each in evidence if os.path.basename(each) in code.words),
        }
        self.sealed: dict[str, Component] = {}
        self.data: list[str] = []
        for path in sorted(needed | evidence):
            component = component_of(path, names)
            if is_secret_file(path) or path.endswith(".py") or is_below(path, model_folders):
                continue
            if component and (component is not Component.MODEL or path in needed or path in lazy):
                self.sealed[path] = component
            elif path in needed:
                self.data.append(path)


def content_of(path: str, component: Component) -> Path | bytes:
    """A file as it was read, with the secrets in a text masked. Raises OSError if that can no longer be had."""
    read = sources.reads.get(path)
    if not (read and read.data is not None):
        if read and read.stamp != sources.stamp_of(path):
            raise OSError("it has changed since it was read")
        if component is Component.MODEL or os.path.getsize(path) > _TEXT_LIMIT:
            return Path(path)
    data = read.data if read and read.data is not None else Path(path).read_bytes()
    if b"\0" in data or component is Component.MODEL:
        return data
    return _masked_text(data.decode(errors="surrogateescape"), path).encode(errors="surrogateescape")


def _masked_text(text: str, path: str) -> str:
    """The file must still parse, and in YAML a bare `***` would not."""
    for name, value in re.findall(r"""([\w.-]+)["']?[ \t]*[=:][ \t]*["']?([^\s"',]+)""", text):
        if known_secrets.is_secret_variable(name, value):
            known_secrets.remember(value)
    clean = known_secrets.masked(text)
    return (
        re.sub(r"(?m)([:-] )\*\*\*(?=\s*(?:#.*)?$)", r"\1'***'", clean)
        if path.endswith((".yaml", ".yml"))
        else clean
    )


def digest_of(path: str) -> str:
    try:
        with open(path, "rb") as stream:
            return f"sha256:{blobs.digest_of_stream(stream)}"
    except OSError:
        return "no longer there"
