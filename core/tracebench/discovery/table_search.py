"""Finds the tables of decisions that no config names, by the columns in each file's head."""

import io
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from hashlib import sha256
from itertools import islice
from typing import NamedTuple, Self

from tracebench.discovery import tables
from tracebench.errors import BadInput, TraceBenchError
from tracebench.evidence.names import Names, short_name
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, Gap, RunEvidence, State
from tracebench.store.objects import Objects
from tracebench.store.scratch import ScratchMap
from tracebench.text.user_files import decode

MOST_CANDIDATES = 1000
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
_HEADS = (64 << 10, 1 << 20)
_FOOTER_LIMIT = 64 << 20
_ROWS_TRIED = 20
_DATASET = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|datasets?|examples|few.?shot|golden|ground.?truth)(?![a-z])"
)
_SPLIT = re.compile(r"(?<![a-z])(?:val(?:id(?:ation)?)?|dev|test|eval(?:set)?|holdout)(?![a-z])")
_PREDICTED = re.compile(r"pred|generated|^model_")
_JSON_KEY = re.compile(r'"([\w -]{1,40})"\s*:')
_RESULTS = re.compile(r"pred|output|result|response|generat|completion|decision")


class Candidate(NamedTuple):
    """A logged file that may be a table of decisions."""

    name: str
    size: int
    part: Callable[[int, int], bytes]
    """Reads so many bytes from an offset."""
    read: Callable[[], bytes]

    @classmethod
    def at(cls, files: Objects, key: str, size: int) -> Self:
        return cls(key, size, partial(files.part, key), partial(files.read, key, tables.SIZE_LIMIT))


Reading = Callable[[bytes], Iterator[Decision]]


class TableSearch:
    """The search of one run's files. A table that only repeats other decisions is not counted again."""

    def __init__(self, files: Iterable[Candidate], names: Names, run: RunEvidence) -> None:
        self._files, self._names, self._run = files, names, run
        self._traced, self._tabled = ScratchMap(), ScratchMap()
        self.gaps: list[Evidence] = []
        """Why there may be more tables than `found` has."""

    @cached_property
    def tables(self) -> list[Candidate]:
        """The largest comes first, since the others may be parts of it."""
        names = self._names
        candidates = [
            each
            for each in self._files
            if each.size and each.name.lower().endswith(_SUFFIXES)
            if not (names.is_table(each.name) or names.artifact(each.name))
        ]
        if len(candidates) > MOST_CANDIDATES:
            why = f"only the first {MOST_CANDIDATES:,} of {len(candidates):,} files were searched for tables"
            fix = "name the tables of decisions in the config's `tables`"
            if not names.tables:
                self.gaps.append(Evidence(State.UNKNOWN, why, fix, gap=Gap.UNREAD_TABLE))
        return sorted(filter(self._has_decisions, candidates[:MOST_CANDIDATES]), key=lambda each: -each.size)

    def _has_decisions(self, file: Candidate) -> bool:
        name = "" if _RESULTS.search(file.name.lower()) else file.name.lower()
        is_dataset = _DATASET.search(name)
        try:
            headers = [tables.columns_of(header, self._names) for header in _headers(file, self._names)]
        except (tables.Malformed, FileNotFoundError):
            return False
        except TraceBenchError as error:
            if not is_dataset:
                self.gaps.append(
                    tables.unread_table_evidence(f"{file.name} may be a table of decisions", error)
                )
            return False
        is_table = any(all(map(each.__contains__, PAYLOADS)) for each in headers)
        is_predicted = any(
            _PREDICTED.search(short_name(str(one)))
            for each in headers
            for one in each.get(Component.OUTPUT, ())
        )
        is_dataset = is_dataset or (None if is_predicted else _SPLIT.search(posixpath.basename(name)))
        if is_predicted and not is_table:
            self._run.notes.append(
                f"{file.name} has predictions, and no column that is known for a request: to count its rows, "
                "list its input columns under [names.request_input] in the config"
            )
        if is_table and is_dataset:
            self._run.notes.append(
                f"{file.name} is taken for a dataset, by its name: list it in `tables` if its rows are decisions"
            )
        return is_table and not is_dataset

    def remember(self, decisions: Iterable[Decision]) -> Iterator[Decision]:
        """Pass on the run's traces and other tables, and remember them in case a file repeats them."""
        for decision in decisions:
            if self.tables and (key := _text_of(decision)):
                if decision.spans:
                    self._traced.add(key, (self._traced.pop(key) or 0) + 1)
                else:
                    self._tabled.add(_row_key(decision))
            yield decision

    def decisions(self, file: Candidate, read: Reading) -> Iterator[Decision]:
        data, rows, new = file.read(), 0, ScratchMap()
        for rows, decision in enumerate(read(data), 1):
            if rows == 1 and decision.subject and not self._names.subject_column:
                self._run.notes.append(
                    f"table {file.name}: its column `subject` is taken for whom a row is about; set subject_column if it is not"
                )
            if not self._tabled.get(key := _row_key(decision)):
                new.add(key, key)
        if not new or rows in self._run.captured():
            what = "captured in the job" if new else "in another table"
            self._run.notes.append(f"table {file.name} is taken for a copy of the decisions {what}")
            return
        for key in new.values():
            self._tabled.add(key)
        for decision in read(data):
            if not (traces := self._traced.pop(key := _text_of(decision) or "")):
                yield decision
            elif traces > 1:
                self._traced.add(key, traces - 1)


def _text_of(decision: Decision) -> str | None:
    """A digest of the request and the answer that is the same in every format: CSV has only text."""
    texts = []
    for value in (decision.request, decision.output):
        while isinstance(value, dict | list) and len(value) == 1:
            [value] = value.values() if isinstance(value, dict) else value
        texts.append(str(value).strip())
    is_empty = decision.request is None and decision.output is None
    return None if is_empty else sha256(json.dumps(texts).encode()).hexdigest()[:32]


def _row_key(decision: Decision) -> str:
    """Two people can be asked and told the same, so whom a row is about is part of it."""
    ids = (
        str(each)
        for name, each in (decision.columns or {}).items()
        if re.search(r"(?:^|_)id$", short_name(name))
    )
    return json.dumps([_text_of(decision), decision.subject, *sorted(ids)])


def _headers(file: Candidate, names: Names) -> list[list[str]]:
    """The column names of the first rows."""
    if (name := file.name.lower()).endswith(".parquet"):
        return [_parquet_header(file)]
    for size in _HEADS:
        head, is_whole, found = file.part(0, size), file.size <= size, []
        if not is_whole:  # Big-endian UTF-16 has a line break's first byte before it.
            head = head[: max(0, max(map(head.rfind, b"\r\n")) - head.startswith(b"\xfe\xff"))]
        try:
            for row in islice(tables.read_rows(file.name, head, names), _ROWS_TRIED):
                found.append(list(row))
        except tables.Malformed:  # The head may end inside a quoted cell. A broken table must show as a gap.
            found = found or (
                [_JSON_KEY.findall(decode(head))] if name.endswith(("jsonl", "ndjson")) and head else []
            )
        if found or is_whole:
            return found
    raise BadInput(f"its first row is over the limit of {_HEADS[-1]:,} bytes")


def _parquet_header(file: Candidate) -> list[str]:
    """Parquet keeps its column names in a footer, whose length is in the last eight bytes."""

    def tail(size: int) -> bytes:
        return file.part(max(0, file.size - size), size)

    end = tail(_HEADS[0])
    length = int.from_bytes(end[-8:-4], "little") + 8
    if not end.endswith(b"PAR1") or length > min(file.size, _FOOTER_LIMIT):
        raise tables.Malformed("it is not Parquet")
    try:
        return list(
            tables.parquet()
            .read_schema(io.BytesIO(b"PAR1" + (end if length <= len(end) else tail(length))))
            .names
        )
    except (ValueError, OSError) as error:
        raise tables.Malformed(str(error)) from error
