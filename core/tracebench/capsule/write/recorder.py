"""`tracebench.record()` and its `Recorder`. Wrong arguments raise; a failure in TraceBench or the machine only warns."""

import atexit
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from tracebench.capsule.format import payloads, rows
from tracebench.capsule.format.entry import EncodedDecision
from tracebench.capsule.format.ledger import Batch
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.format.pairing import align_by_index
from tracebench.capsule.write import artifacts
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.recording import Recording
from tracebench.capsule.write.registry import WriterRegistry
from tracebench.capsule.write.writer import Capsule, RunWriter
from tracebench.errors import BadInput
from tracebench.evidence.record import ALWAYS_NEEDED, ARTIFACTS, Component, State
from tracebench.evidence.subjects import subject_name
from tracebench.process.parallel import wait_for_workers
from tracebench.settings.config import Settings, load_settings
from tracebench.store import instants
from tracebench.trackers.interface import active_run

_SEED_LIMIT = 200
_PLAIN_IDS = {int, str}
_UNSET_FIELDS = (b"", None, 0, None, ())
"""The defaults of an `EncodedDecision`'s fields, from `detail` on."""
_entered: ContextVar[RunWriter | None] = ContextVar("tracebench_recorder", default=None)


def record(
    *,
    payloads: Literal["full", "digests"] | None = None,
    redact: Callable[[Any], Any] | None = None,
    segment_seconds: float | None = None,
    raise_errors: bool | None = None,
) -> "Recorder":
    """Start recording decisions, bound to the active MLflow or W&B run if there is one. See docs/record.md."""
    settings = load_settings(payloads=payloads, raise_errors=raise_errors)
    if segment_seconds is not None and not segment_seconds > 0:
        raise BadInput("segment_seconds must be positive")
    return Recorder(settings, redact, segment_seconds)


def open_writer() -> RunWriter | None:
    """Return the writer of the enclosing `with record()` block, or else of the newest open recorder."""
    entered, writers = _entered.get(), WriterRegistry.current().recorders
    return entered if entered in writers else next(reversed(writers), None)


def open_writers() -> list[RunWriter]:
    return list(WriterRegistry.current().recorders)


class Recorder:
    """Records a job's decisions into one capsule. Get one from `record()`."""

    def __init__(
        self, settings: Settings, redact: Callable[[Any], Any] | None, segment_seconds: float | None
    ) -> None:
        faults, run = Faults(settings.raise_errors), None
        with faults.guard("find the active run"):
            run = active_run()
        self._writer = RunWriter(settings, faults, run, segment_seconds, redact)
        WriterRegistry.current().recorders.append(self._writer)
        atexit.register(self._close_at_exit)

    @property
    def capsule(self) -> Capsule | None:
        """A summary of the decisions sealed so far, or None before the first seal."""
        return self._writer.capsule

    def __enter__(self) -> Self:
        _entered.set(self._writer)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def artifact(self, name: str, path: str | os.PathLike[str] | None = None, *, text: object = None) -> None:
        """Store the model, prompt, config or index. Later decisions are bound to this version."""
        component = _checked_component(name, ARTIFACTS)
        if (path is None) == (text is None):
            raise BadInput(f"give the {name} either as a path or as text=")
        if path is None:
            store = partial(artifacts.store_text, component, *artifacts.as_file(component, text))
        else:
            store = partial(artifacts.store_files, component, Path(path), artifacts.list_files(Path(path)))
        self._writer.change(component, store)

    def absent(self, name: str) -> None:
        """Declare that decisions from now on have no such component."""
        component = _checked_component(name, [each for each in Component if each not in ALWAYS_NEEDED])
        self._writer.change(component, lambda _: Part(state=State.NOT_APPLICABLE, source="declared absent"))

    def decision(
        self,
        request: object,
        output: object,
        *,
        seed: int | str | None = None,
        batch: object = None,
        subject: object = None,
    ) -> str | None:
        """Record one decision. Return its id once it would survive a kill, or None if it was dropped."""
        writer, seed_text, name = self._writer, _seed_text(seed), subject_name(subject)
        writer.note_imports()
        try:
            recording = writer.recording()
            members = None if batch is None else _batch_of(recording, batch)
            encoded = writer.payload(request), writer.payload(output)
            fields = instants.now(), writer.context_id, *encoded, seed_text, members, name, *_UNSET_FIELDS
            # Skip the constructor, which would take about 5% of the time to record a decision.
            return writer.append([tuple.__new__(EncodedDecision, fields)])[0]
        except Exception as error:
            writer.drop(1, error)
            return None

    def decisions(
        self,
        requests: Iterable[object],
        outputs: Iterable[object],
        *,
        seed: int | str | None = None,
        subjects: Iterable[object] | None = None,
    ) -> list[str]:
        """Record a batch that ran together, one decision for each row. Return their ids, or [] if it was dropped."""
        inputs, answers = _split_rows(requests), _split_rows(align_by_index(requests, outputs))
        names: list[str | None] = [None] * len(inputs)
        if subjects is not None:
            cells = rows.slices(subjects) if rows.is_frame(subjects) else _split_rows(subjects)
            names = list(map(subject_name, cells))
        if not len(inputs) == len(answers) == len(names):
            counts = f"{len(inputs)} requests, {len(answers)} outputs and {len(names)} subjects"
            raise BadInput(f"the batch has {counts}: give one of each for every row")
        self._writer.note_imports()
        batch = list(zip(inputs, answers, names, strict=True))
        return self._writer.add_batch(self._writer.context_id, batch, _seed_text(seed))

    def seal(self) -> Capsule | None:
        """Seal and attach the decisions recorded so far, and keep recording."""
        self._writer.seal()
        return self.capsule

    def close(self) -> None:
        """Seal and attach the remaining decisions. In a forked worker, do nothing: the parent seals for all."""
        if os.getpid() == self._writer.process:
            with suppress(ValueError):
                WriterRegistry.current().recorders.remove(self._writer)
            atexit.unregister(self._close_at_exit)
            self._writer.close()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._writer.process:
            wait_for_workers()
        self.close()


def _batch_of(recording: Recording, members: object) -> Batch | None:
    if type(members) is list:  # The usual case, and the checks below cost more than the rest.
        ids = members
    elif isinstance(members, str | bytes) or not isinstance(members, Iterable):
        return recording.batch(payloads.encode(members), 1)
    else:
        ids = sorted(members, key=repr) if isinstance(members, set | frozenset) else list(members)
    encoded = ascii(ids).encode() if {*map(type, ids)} <= _PLAIN_IDS else payloads.encode(ids)
    return recording.batch(encoded, len(ids)) if ids else None


def _checked_component(name: str, allowed: Sequence[Component]) -> Component:
    if name not in allowed:
        raise BadInput(f"{name!r} is not one of {', '.join(allowed)}")
    return Component(name)


def _seed_text(seed: object) -> str | None:
    if seed is None:
        return None
    if type(seed) is int and 0 <= seed < 1 << 64:
        return str(seed)
    is_number = hasattr(seed, "__index__") and not isinstance(seed, bool)
    if not (is_number or isinstance(seed, str)) or not 0 < len(str(seed)) <= _SEED_LIMIT:
        raise BadInput(f"a seed is a whole number or a short string, not a {type(seed).__name__}")
    return str(seed.__index__()) if hasattr(seed, "__index__") else str(seed)


def _split_rows(values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping):
        kind = type(values).__name__
        raise BadInput(f"a batch is a list, array or data frame with a row for each decision, not a {kind}")
    return payloads.split_batch(values)
