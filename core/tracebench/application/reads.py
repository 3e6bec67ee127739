"""The files and environment variables that an application's start-up needs, and which of them may be sealed."""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tracebench.application.slices import Slice
from tracebench.environment import sources
from tracebench.environment.files import component_of, is_secret_file, listed_as
from tracebench.environment.installed import is_below
from tracebench.environment.statements import Statement
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component
from tracebench.process import known_secrets
from tracebench.steps.files import model_folders, user_path
from tracebench.store import blobs
from tracebench.text.safe_text import one_line

_MOST_IN_A_FOLDER = 200
_MOST_NAMED = 5
_WRITING = {"a", "w", "x", "ab", "wb", "a+", "w+"}
_FETCHING = {
    "read_sql",
    "read_sql_query",
    "read_sql_table",
    "read_database",
    "fetchall",
    "fetchmany",
    "fetchone",
}
_TEXT_LIMIT = 16 << 20
_DATA = re.compile(
    r"\.(?:csv|tsv|parquet|feather|arrow|xlsx?|jsonl?|ndjson|txt|md|np[yz]|pkl|pickle|joblib|xml|pdf)(?:\.gz)?$"
)


def _named_files(texts: Iterable[Any], folders: Collection[str]) -> Iterator[str]:
    """The files that these texts name. A library may read them from C, or have read them before we watched."""
    for text in texts:
        if isinstance(text, str) and 2 < len(text) < 256 and text.isprintable() and text.strip("./"):
            for path in {user_path(os.path.join(folder, text)) for folder in folders}:
                if path and os.path.isfile(path):
                    yield path
                elif path and os.path.isdir(path) and component_of(f"{path}/_", Names()):
                    files = [
                        str(each)
                        for each in Path(path).rglob("*")
                        if each.is_file() and each.suffix not in (".py", ".pyc")
                    ]
                    yield from files if len(files) <= _MOST_IN_A_FOLDER else ()


class StartUpFiles:
    """Sorts the files into those that are sealed, and the data that start-up needs and that cannot be."""

    def __init__(self, code: Slice, paths: Collection[str], names: Names, subjects: Collection[str]) -> None:
        """`paths` are the texts that the job's values and variables hold. A file that names one of `subjects` is data."""
        own = [os.path.dirname(each.file) for each in code.modules.values() if each.file]
        self._folders = {os.getcwd(), *own, *map(os.path.dirname, own)}
        trees = (ast.walk(each.tree) for each in code.modules.values())
        self.constants = {node.value for tree in trees for node in tree if isinstance(node, ast.Constant)}
        needed = self._needed(code, names)
        # A model that is recorded as a value needs no file. Config is sealed even so, as evidence.
        evidence = self._named([*self.constants, *paths, *sys.argv[1:]])
        lazy = self._named([*code.words, *paths]) | set(sources.read_by_decisions)
        self.sealed: dict[str, tuple[Component, Path | bytes]] = {}
        self._data: list[str] = []
        self._changed: list[str] = []
        for path in sorted(needed | evidence | lazy):
            if is_secret_file(path) or path.endswith(".py") or is_below(path, model_folders):
                continue
            component = component_of(path, names)
            if component is Component.MODEL and not (path in needed or path in lazy):
                continue
            try:
                content = _content(path, component) if component else b""
            except OSError:
                self._changed += [path] if path in needed else []
                continue
            is_listed = listed_as(path, names) is not None
            if component and (is_listed or component is Component.MODEL or not names_any(content, subjects)):
                self.sealed[path] = component, content
            elif path in needed:
                self._data.append(path)

    def _named(self, texts: Collection[Any]) -> set[str]:
        bases = {os.path.basename(each) for each in texts if isinstance(each, str)}
        read = (each for each in list(sources.reads) if os.path.basename(each) in bases)
        return {*_named_files(texts, self._folders), *read}

    def _needed(self, code: Slice, names: Names) -> set[str]:
        """The files that the statements of start-up were seen to read, or that they name."""
        ran = [
            (module, each)
            for module, each in code.start_up()
            if not isinstance(each.node, ast.Import | ast.ImportFrom)
        ]
        called = {name for _, each in ran for name in each.now.reads}
        texts = {
            text for _, each in ran if _WRITING.isdisjoint(each.now.constants) for text in each.now.constants
        }
        self._queries = [(module.name, each.node.lineno) for module, each in ran if _fetches(each)]
        texts.update(
            text
            for _, each in ran
            if getattr(each.node, "name", None) in called
            for text in each.later.constants
        )
        found = {
            path
            for path in _named_files(texts, self._folders)
            if _DATA.search(path) or component_of(path, names)
        }
        for path, read in list(sources.reads.items()):
            if any(
                file == module.file and each.has_line(line)
                for file, line in list(read.statements)
                for module, each in ran
            ):
                found.add(path)
        return found

    def texts(self) -> list[str]:
        contents = (each for _, each in self.sealed.values())
        return [
            each.decode(errors="replace")
            for each in contents
            if isinstance(each, bytes) and b"\0" not in each
        ]

    def blockers(self) -> Iterator[str]:
        for path in self._changed:
            yield f"the file {one_line(os.path.basename(path))}, which has changed or gone since it was read"
        for module, line in self._queries:
            yield f"the rows that line {line} of {module} fetches at start-up: fetch them inside the decision"
        for path in self._data[:_MOST_NAMED]:
            what = f"the data file {one_line(os.path.basename(path))} ({_digest(path)}), which may hold personal data"
            yield f"{what}: read it in a @tracebench.step, or list it under names.config.artifacts"


def _fetches(statement: Statement) -> bool:
    """Whether start-up takes a value from a database. Nothing is recorded then, since the rows may be anyone's."""
    if not isinstance(statement.node, ast.Assign | ast.AnnAssign | ast.For):
        return False
    selects = any(str(each).lstrip().lower().startswith("select ") for each in statement.now.constants)
    return not _FETCHING.isdisjoint(statement.attributes) or (selects and "execute" in statement.attributes)


def names_any(content: Path | bytes, subjects: Collection[str]) -> bool:
    """A short number would be found in any file."""
    names = [re.escape(each.encode(errors="replace")) for each in subjects if len(each) > 2 + each.isdigit()]
    word = rb"(?<![\w.])(?:%b)(?!\w)" % b"|".join(names[:_MOST_NAMED])
    return bool(names and isinstance(content, bytes) and re.search(word, content))


def _content(path: str, component: Component) -> Path | bytes:
    """A file as it was read, with the secrets in a text masked. Raises OSError if that can no longer be had."""
    read = sources.reads.get(path)
    if not (read and read.data is not None):
        if read and read.stamp != sources.stamp_of(path):
            raise OSError("it has changed since it was read")
        if component is Component.MODEL or os.path.getsize(path) > _TEXT_LIMIT:
            return Path(path)
    data = read.data if read and read.data is not None else Path(path).read_bytes()
    return data if component is Component.MODEL else known_secrets.masked_file(data, path)


def _digest(path: str) -> str:
    try:
        with open(path, "rb") as stream:
            return f"sha256:{blobs.digest_of_stream(stream)}"
    except OSError:
        return "no longer there"
