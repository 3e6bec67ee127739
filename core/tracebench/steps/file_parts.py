"""Stores the parts of a large file that a decision read, and rebuilds the file from them in a replay.

The job's file object is the usual one. Only the raw file below it is watched, through attributes of that instance.
"""

import os
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import FileIO
from typing import IO, Any

from tracebench.process import known_secrets
from tracebench.steps.tape import OpenStep
from tracebench.text.safe_text import MASK

LONGEST_SECRET = 4096
_BLOCK = 4096
_READERS = ("read", "readall", "readinto")

Span = tuple[int, int]
Part = tuple[int, str | bytes | int]
"""An offset, and the content there. A number stands for that many bytes of a secret."""


def raw_file(file: Any) -> FileIO:
    buffer = getattr(file, "buffer", file)
    raw: FileIO = getattr(buffer, "raw", buffer)
    return raw


def text_or_bytes(data: bytes) -> str | bytes:
    return data if b"\0" in data else data.decode(errors="surrogateescape")


def as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="surrogateescape") if isinstance(content, str) else content


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _intercept(raw: FileIO, on_read: Callable[..., Any], on_fileno: Callable[[FileIO], None]) -> None:
    """Send a raw file's reads to `on_read`. The reference is weak, so that a dropped file still closes at once."""
    reference: Any = weakref.ref(raw)

    def fileno() -> int:
        descriptor = FileIO.fileno(reference())
        on_fileno(reference())
        return descriptor

    def read(name: str, *args: Any) -> Any:
        return on_read(reference(), name, *args)

    vars(raw).update({name: partial(read, name) for name in _READERS}, fileno=fileno)


def _clear_spans(data: bytes) -> Iterator[Span]:
    """Yield the spans of `data` that masking leaves as they are."""
    if not known_secrets.may_hold_secret(data):
        yield 0, len(data)
        return
    *pieces, last = known_secrets.masked_file(data, "", is_transient=True).split(MASK.encode())
    end = 0
    for piece in pieces:
        if (start := data.find(piece, end)) >= 0:
            end = start + len(piece)
            yield start, end
    if data.endswith(last):
        yield max(end, len(data) - len(last)), len(data)


class ReadRecorder:
    """Keeps the blocks of one open file that the decision reads. A margin around them shows where a secret begins."""

    def __init__(self, file: Any, size: int, step: OpenStep, store_whole: Callable[[bytes], object]) -> None:
        self._size, self._step, self._store_whole = size, step, store_whole
        self._blocks: dict[int, bytes] = {}
        self._spans: list[Span] = []
        self._is_recording = True
        _intercept(raw_file(file), self._read, self._keep_whole)
        step.defer_output(self._output)

    def _read(self, raw: FileIO, name: str, *args: Any) -> Any:
        result = getattr(FileIO, name)(raw, *args)
        if self._is_recording and result:
            end = raw.tell()
            self._keep(raw, end - (result if name == "readinto" else len(result)), end)
        return result

    def _keep_whole(self, raw: FileIO) -> None:
        """Code that has the descriptor, such as `mmap` or `numpy.fromfile`, may read any part unseen."""
        if self._is_recording:
            self._keep(raw, 0, self._size)

    def _keep(self, raw: FileIO, start: int, end: int) -> None:
        self._size = max(self._size, end)
        wanted = self._blocks_around(start, end)
        known = sum(number in self._blocks for number in wanted) if len(wanted) < 1 << 16 else 0
        if not self._step.count_bytes(min((len(wanted) - known) * _BLOCK, self._size)):
            self._is_recording, self._blocks, self._spans = False, {}, []
            return
        self._spans.append((start, end))
        for number in wanted:
            if len(self._blocks.get(number, b"")) < _BLOCK:  # The last block may have grown.
                self._blocks[number] = os.pread(FileIO.fileno(raw), _BLOCK, number * _BLOCK)

    def _blocks_around(self, start: int, end: int) -> range:
        last = min(end + LONGEST_SECRET, self._size) - 1
        return range(max(start - LONGEST_SECRET, 0) // _BLOCK, last // _BLOCK + 1)

    def _output(self) -> object:
        self._is_recording, spans = False, _merged(self._spans)
        try:
            if spans == [(0, self._size)]:
                return self._store_whole(self._window(0, self._size)[1])
            return {
                "size": self._size,
                "parts": [list(part) for span in spans for part in self._parts(*span)],
            }
        finally:
            self._blocks = {}

    def _window(self, start: int, end: int) -> tuple[int, bytes]:
        """Return the offset and the bytes of a span with its margins."""
        numbers = self._blocks_around(start, end)
        return numbers.start * _BLOCK, b"".join(self._blocks.get(number, b"") for number in numbers)

    def _parts(self, start: int, end: int) -> Iterator[Part]:
        """A secret keeps its length here, since the job may seek to an offset after it."""
        base, data = self._window(start, end)
        at = start
        for clear_start, clear_end in _clear_spans(data.replace(b"\0", b" ")):
            first, last = max(base + clear_start, at), min(base + clear_end, end)
            if first < last:
                if at < first:
                    yield at, first - at
                yield first, text_or_bytes(data[first - base : last - base])
                at = last
        if at < end:
            yield at, end - at


class RecordedParts:
    """In a replay, the recorded parts of a file. `refuse` stops code that reads any other part."""

    def __init__(self, output: dict[str, Any], refuse: Callable[[int], object]) -> None:
        self._size, self._refuse = output["size"], refuse
        self._parts = [
            (offset, b"*" * content if isinstance(content, int) else as_bytes(content))
            for offset, content in output["parts"]
        ]
        self._spans = _merged((offset, offset + len(data)) for offset, data in self._parts)

    def write_to(self, copy: IO[bytes]) -> None:
        copy.truncate(self._size)
        for offset, data in self._parts:
            copy.seek(offset)
            copy.write(data)

    def guard(self, file: Any) -> None:
        _intercept(raw_file(file), self._read, lambda _: self._require_rest(0))

    def _recorded_after(self, offset: int) -> int:
        """Return the number of bytes that were recorded from an offset on, without a break."""
        index = bisect_right(self._spans, (offset, self._size)) - 1
        return max(self._spans[index][1] - offset, 0) if index >= 0 else 0

    def _require_rest(self, offset: int) -> None:
        if (end := offset + self._recorded_after(offset)) < self._size:
            self._refuse(end)

    def _read(self, raw: FileIO, name: str, target: Any = None) -> Any:
        """Cut a read short at the end of its part, since a buffer may read further ahead here than it did then."""
        offset = raw.tell()
        available = self._recorded_after(offset)
        is_to_end = name != "readinto" and (target is None or target < 0)
        if is_to_end or (target and not available):
            self._require_rest(offset)
        if name == "readinto":
            return FileIO.readinto(raw, memoryview(target).cast("B")[:available])
        return FileIO.read(raw, -1 if is_to_end else min(target, available))
