"""Find the tables of decisions that the config does not list, by reading each file's column names."""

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

_MAX_CANDIDATES = 1000
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
_HEAD_SIZES = (64 << 10, 1 << 20)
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
    """Reads a byte range, given its offset and length."""
    read: Callable[[], bytes]

    @classmethod
    def at(cls, files: Objects, key: str, size: int) -> Self:
        return cls(key, size, partial(files.part, key), partial(files.read, key, tables.SIZE_LIMIT))


class TableSearch:
    """A search of one run's files for tables. A table that only repeats known decisions is not counted."""

    def __init__(self, files: Iterable[Candidate], names: Names, run: RunEvidence) -> None:
        self._files, self._names, self._run = files, names, run
        self._trace_counts, self._known_rows = ScratchMap(), ScratchMap()
        self.gaps: list[Evidence] = []
        """The reasons why `tables` may be incomplete."""

    @cached_property
    def tables(self) -> list[Candidate]:
        """The files that hold decisions, largest first, since a smaller table may be part of a larger."""
        names = self._names
        candidates = [
            each
            for each in self._files
            if each.size and each.name.lower().endswith(_SUFFIXES)
            if not (names.is_table(each.name) or names.artifact(each.name))
        ]
        if len(candidates) > _MAX_CANDIDATES:
            why = f"only the first {_MAX_CANDIDATES:,} of {len(candidates):,} files were searched for tables"
            fix = "name the tables of decisions in the config's `tables`"
            if not names.tables:
                self.gaps.append(Evidence(State.UNKNOWN, why, fix, gap=Gap.UNREAD_TABLE))
        return sorted(filter(self._has_decisions, candidates[:_MAX_CANDIDATES]), key=lambda each: -each.size)

    def _has_decisions(self, file: Candidate) -> bool:
        name = "" if _RESULTS.search(file.name.lower()) else file.name.lower()
        is_dataset = bool(_DATASET.search(name))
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
        is_table = any(header.keys() >= set(PAYLOADS) for header in headers)
        outputs = (column for header in headers for column in header.get(Component.OUTPUT, ()))
        is_predicted = any(_PREDICTED.search(short_name(str(column))) for column in outputs)
        is_dataset |= not is_predicted and bool(_SPLIT.search(posixpath.basename(name)))
        if is_predicted and not is_table:
            self._run.notes.append(
                f"{file.name} has predictions, but no known request column: to count its rows, "
                "list its input columns under [names.request_input] in the config"
            )
        if is_table and is_dataset:
            self._run.notes.append(
                f"{file.name} is taken for a dataset, by its name: list it in `tables` if its rows are decisions"
            )
        return is_table and not is_dataset

    def remember(self, decisions: Iterable[Decision]) -> Iterator[Decision]:
        """Yield the decisions of traces or listed tables, and remember them in case a file repeats them."""
        for decision in decisions:
            if self.tables and (key := _payload_digest(decision)):
                if decision.spans:
                    self._trace_counts.add(key, (self._trace_counts.pop(key) or 0) + 1)
                else:
                    self._known_rows.add(_row_key(decision))
            yield decision

    def decisions(self, file: Candidate, read: Callable[[bytes], Iterator[Decision]]) -> Iterator[Decision]:
        """Yield a table's decisions, less those that a trace, another table or the job has already given."""
        data, rows, new = file.read(), 0, ScratchMap()
        for rows, decision in enumerate(read(data), 1):
            if rows == 1 and decision.subject and not self._names.subject_column:
                self._run.notes.append(
                    f"table {file.name}: its column `subject` is used as each row's subject; if that is wrong, set subject_column in the config"
                )
            if not self._known_rows.get(key := _row_key(decision)):
                new.add(key, key)
        if not new or rows in self._run.captured():
            what = "captured in the job" if new else "in another table"
            self._run.notes.append(f"table {file.name} is taken for a copy of the decisions {what}")
            return
        for key in new.values():
            self._known_rows.add(key)
        for decision in read(data):
            if not (traces := self._trace_counts.pop(key := _payload_digest(decision) or "")):
                yield decision
            elif traces > 1:
                self._trace_counts.add(key, traces - 1)


def _payload_digest(decision: Decision) -> str | None:
    """Digest the request and the answer as text, so that a CSV copy matches the other formats."""
    texts = []
    for value in (decision.request, decision.output):
        while isinstance(value, dict | list) and len(value) == 1:
            [value] = value.values() if isinstance(value, dict) else value
        texts.append(str(value).strip())
    is_empty = decision.request is None and decision.output is None
    return None if is_empty else sha256(json.dumps(texts).encode()).hexdigest()[:32]


def _row_key(decision: Decision) -> str:
    """Identify a row. Two people can have the same request and answer, so include its subject and ids."""
    columns = decision.columns or {}
    ids = (str(cell) for name, cell in columns.items() if re.search(r"(?:^|_)id$", short_name(name)))
    return json.dumps([_payload_digest(decision), decision.subject, *sorted(ids)])


def _headers(file: Candidate, names: Names) -> list[list[str]]:
    """Return the column names of each of the first rows."""
    if (name := file.name.lower()).endswith(".parquet"):
        return [_parquet_header(file)]
    for size in _HEAD_SIZES:
        head, is_whole, headers = file.part(0, size), file.size <= size, []
        if not is_whole:  # Big-endian UTF-16 has a line break's first byte before it.
            head = head[: max(0, max(map(head.rfind, b"\r\n")) - head.startswith(b"\xfe\xff"))]
        try:
            for row in islice(tables.read_rows(file.name, head, names), _ROWS_TRIED):
                headers.append(list(row))
        except tables.Malformed:  # The head may end inside a quoted cell. A broken table must show as a gap.
            if head and not headers and name.endswith(("jsonl", "ndjson")):
                headers = [_JSON_KEY.findall(decode(head))]
        if headers or is_whole:
            return headers
    raise BadInput(f"its first row is over the limit of {_HEAD_SIZES[-1]:,} bytes")


def _parquet_header(file: Candidate) -> list[str]:
    """Read the column names from the footer, whose length is in the file's last eight bytes."""

    def tail(size: int) -> bytes:
        return file.part(max(0, file.size - size), size)

    end = tail(_HEAD_SIZES[0])
    length = int.from_bytes(end[-8:-4], "little") + 8
    if not end.endswith(b"PAR1") or length > min(file.size, _FOOTER_LIMIT):
        raise tables.Malformed("it is not Parquet")
    try:
        footer = end if length <= len(end) else tail(length)
        return list(tables.import_parquet().read_schema(io.BytesIO(b"PAR1" + footer)).names)
    except (ValueError, OSError) as error:
        raise tables.Malformed(str(error)) from error
