"""`tracebench.record()`. A mistake in a call raises; a fault of ours, or of the machine, only warns."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from tracebench import instants
from tracebench.capsule.crypto.envelope import Signed
from tracebench.capsule.format import payloads
from tracebench.capsule.format.ledger import ENTRY_LIMIT, Batch
from tracebench.capsule.format.manifest import Context, Manifest, Part, run_folder
from tracebench.capsule.read import untracked
from tracebench.capsule.write import artifacts, publishing
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.recording import NOT_KEPT, Draft, Payload, Recording
from tracebench.config import Settings, load_settings
from tracebench.errors import BadInput
from tracebench.evidence.interface import ActiveRun, active_run
from tracebench.evidence.record import ALWAYS_NEEDED, ARTIFACTS, Component, RunIdentity, State
from tracebench.evidence.subjects import subject_name
from tracebench.parallel import wait_for_workers
from tracebench.store.blobs import digest_of
from tracebench.store.ingest import Ingest
from tracebench.store.opening import local_store

_SEED_LIMIT = 200
_PLAIN_IDS = {int, str}
_open: list["Recorder"] = []
_entered: ContextVar["Recorder | None"] = ContextVar("tracebench_recorder", default=None)


@dataclass(frozen=True)
class Capsule:
    """What has been sealed. As a path it is the copy in the local store, which commands take as TARGET."""

    run_id: str
    digest: str
    """Of the last segment, which commits to those before it. Kept elsewhere, it is a checkpoint."""
    decisions: int
    attached: bool
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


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


def open_recorder() -> "Recorder | None":
    entered = _entered.get()
    return entered if entered in _open else next((each for each in reversed(_open) if each._joinable), None)


class Recorder:
    """Made by `record()`."""

    def __init__(
        self,
        settings: Settings,
        redact: Callable[[Any], Any] | None,
        segment_seconds: float | None,
        run: ActiveRun | None = None,
        faults: Faults | None = None,
        announced: str | None = None,
    ) -> None:
        """The hooks pass their own `faults`. Their recorders are not for other code to join.

        `announced` is the name of a recording that another process tells the tracker of, and seals.
        """
        self._joinable = faults is None
        self.capsule: Capsule | None = None
        self._digests_only, self._redact = settings.payloads == "digests", redact
        self._shared_store, self._faults = settings.store, faults or Faults(settings.raise_errors)
        self._process = os.getpid()
        self._changing = threading.RLock()
        self._stop = threading.Event()
        self._recording: Recording | None = None
        self._context, self._context_id = Context(), digest_of(Context().canonical())
        self._start(run, announced)
        _open.append(self)
        if self._joinable:  # The hooks close their own, after they have sealed what the run logged.
            atexit.register(self._close_at_exit)
        if segment_seconds:
            with suppress(RuntimeError):  # From Python 3.12, no thread starts at exit.
                threading.Thread(target=self._seal_every, args=(segment_seconds,), daemon=True).start()

    def _start(self, run: ActiveRun | None, announced: str | None) -> None:
        name = announced or os.urandom(8).hex()
        self._run = ActiveRun(
            RunIdentity(untracked.TRACKER, name), lambda: untracked.UntrackedRun(local_store(), name)
        )
        with self._faults.guard("find the active run"):
            self._run = run or (active_run() if self._joinable else None) or self._run
        with self._faults.guard("start recording"):
            self._recording = Recording(name, self._run.identity)
        with self._faults.guard("reach the tracker"):
            if not announced:
                publishing.announce(self._run.open(), name)
        self._change(Component.RUNTIME, artifacts.runtime_part)

    def __enter__(self) -> Self:
        _entered.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def artifact(self, name: str, path: str | os.PathLike[str] | None = None, *, text: object = None) -> None:
        """Keep the model, prompt, config or index. Decisions from now on bind this version."""
        component = _component(name, ARTIFACTS)
        if (path is None) == (text is None):
            raise BadInput(f"give the {name} either as a path or as text=")
        if path is None:
            file, data = artifacts.as_text(component, text)
            self._change(component, lambda ingest: artifacts.text_part(ingest, component, file, data))
        else:
            files = artifacts.list_files(Path(path))
            self._change(component, lambda ingest: artifacts.files_part(ingest, component, Path(path), files))

    def absent(self, name: str) -> None:
        """Declare that decisions from now on have no such component."""
        component = _component(name, [each for each in Component if each not in ALWAYS_NEEDED])
        self._change(component, lambda _: Part(state=State.NOT_APPLICABLE, source="declared absent"))

    def decision(
        self,
        request: object,
        output: object,
        *,
        seed: int | str | None = None,
        batch: object = None,
        subject: object = None,
    ) -> str | None:
        """Record one decision. Returns its id once it is safe from a kill, or None if it was dropped."""
        spelled, who = _seed(seed), subject_name(subject)
        try:
            recording = self._recording or self._started()
            members = None if batch is None else self._batch(recording, batch)
            parts = self._payload(request), self._payload(output)
            # Made as a plain tuple is: calling the class would cost a twentieth of the decision.
            draft = tuple.__new__(
                Draft, (instants.now(), self._context_id, *parts, spelled, members, who, b"", None)
            )
            return recording.append([draft])[0]
        except Exception as error:
            self._dropped(1, error)
            return None

    def decisions(
        self,
        requests: Iterable[object],
        outputs: Iterable[object],
        *,
        seed: int | str | None = None,
        subjects: Iterable[object] | None = None,
    ) -> list[str]:
        """Record a batch that ran together, one decision for each row. Returns [] if it was dropped."""
        asked, answered = _rows(requests), _rows(outputs)
        about: list[str | None] = (
            [None] * len(asked) if subjects is None else list(map(subject_name, _rows(subjects)))
        )
        if not len(asked) == len(answered) == len(about):
            raise BadInput(
                f"the batch has {len(asked)} requests, {len(answered)} outputs and {len(about)} subjects"
            )
        return self._add_batch(self._context_id, list(zip(asked, answered, about, strict=True)), _seed(seed))

    def seal(self) -> Capsule | None:
        """Seal and attach what has been recorded so far, and carry on."""
        if self in _open:
            self._seal(final=False)
        return self.capsule

    def close(self) -> None:
        """Seal and attach the rest. In a forked worker it does nothing: the parent seals for all."""
        with self._changing:
            if self not in _open or os.getpid() != self._process:
                return
            _open.remove(self)
        self._stop.set()
        atexit.unregister(self._close_at_exit)
        self._seal(final=True)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            wait_for_workers()
        self.close()

    def _add_batch(
        self,
        context: str,
        rows: Sequence[tuple[object, object, str | None]],
        seed: str | None,
        details: Sequence[object] = (),
    ) -> list[str]:
        try:
            recording = self._started()
            batch, time, drafts = recording.batch(os.urandom(16), len(rows)), instants.now(), []
            for at, (request, output, subject) in enumerate(rows):
                parts = self._payload(request), self._payload(output)
                # A detail repeats its payloads as tokens, so it is kept only if they are.
                is_whole = details and details[at] is not None and parts[0][0] == parts[1][0] == "full"
                detail = _within_limit(payloads.encode(details[at])) if is_whole else b""
                drafts.append(Draft(time, context, *parts, seed, batch, subject, detail))
            return recording.append(drafts)
        except Exception as error:
            self._dropped(len(rows), error)
            return []

    def _payload(self, value: object) -> Payload:
        try:
            data = payloads.encode(value)
            if self._digests_only:
                return "digest", data
            if self._redact:
                # The hook gets a copy: it may edit it in place, and the job still holds the original.
                copy = payloads.decode(data)
                before = payloads.encode(copy)
                if (after := payloads.encode(self._redact(copy))) != before:
                    return "redacted", _within_limit(after)
            return "full", _within_limit(data)
        except Exception as error:
            # The hook's own message may quote the payload.
            shown = (
                error if isinstance(error, BadInput) or self._faults.raise_errors else type(error).__name__
            )
            self._faults.report("keep a payload", shown)
            return NOT_KEPT

    def _batch(self, recording: Recording, members: object) -> Batch | None:
        if type(members) is list:  # The usual case, and the checks below cost more than the rest.
            rows = members
        elif isinstance(members, str | bytes) or not isinstance(members, Iterable):
            return recording.batch(payloads.encode(members), 1)
        else:
            rows = sorted(members, key=repr) if isinstance(members, set | frozenset) else list(members)
        spelled = ascii(rows).encode() if {*map(type, rows)} <= _PLAIN_IDS else payloads.encode(rows)
        return recording.batch(spelled, len(rows)) if rows else None

    def _change(self, component: Component, make: Callable[[Ingest], Part]) -> None:
        changed = False
        with self._faults.guard(f"keep the {component}"):
            try:
                with self._started().storing() as ingest:
                    self._bind(component, make(ingest))
                    changed = True
            finally:
                if not changed:  # Later decisions must not bind the version that this one replaced.
                    self._bind(component, Part(state=State.MISSING, source="the recorder could not store it"))

    def _bind(self, component: Component, part: Part) -> None:
        with self._changing:
            self._context = self._context.but({component: (part,)})
            try:
                if self._recording:
                    self._recording.bind(self._context)
            finally:
                self._context_id = digest_of(self._context.canonical())

    def _seal_every(self, seconds: float) -> None:
        while not self._stop.wait(seconds):
            self.seal()

    def _seal(self, final: bool) -> None:
        with self._faults.guard("seal the recording; `tracebench seal` will recover it"):
            recording = self._started()
            recording.seal(final, partial(self._attach, recording))

    def _attach(self, recording: Recording, segments: list[Signed[Manifest]]) -> None:
        if self.capsule and self.capsule.attached and self.capsule.digest == segments[-1].digest:
            return
        decisions = sum(each.predicate.decisions for each in segments)
        capsule = partial(Capsule, self._run.identity.id, segments[-1].digest, decisions)
        path = recording.store.path(run_folder(recording.spool.run))
        self.capsule = capsule(False, path)
        locator = self._run.locator or self._run.identity.id
        with self._faults.guard(f"attach the capsule; `tracebench seal {locator}` will do it", always=True):
            publishing.publish(self._run.open(), segments, self._shared_store)
            self.capsule = capsule(True, path)

    def _started(self) -> Recording:
        if self._recording:
            return self._recording
        raise BadInput("the recording could not be started")

    def _dropped(self, count: int, error: Exception) -> None:
        if self._recording:
            self._recording.drop(count)
        self._faults.report("record a decision", error)


def _after_fork() -> None:
    for recorder in _open:
        recorder._changing = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def _component(name: str, allowed: Sequence[Component]) -> Component:
    if name not in allowed:
        raise BadInput(f"{name!r} is not one of {', '.join(allowed)}")
    return Component(name)


def _seed(seed: object) -> str | None:
    if seed is None:
        return None
    if type(seed) is int and 0 <= seed < 1 << 64:
        return str(seed)
    is_number = hasattr(seed, "__index__") and not isinstance(seed, bool)
    if not (is_number or isinstance(seed, str)) or not 0 < len(str(seed)) <= _SEED_LIMIT:
        raise BadInput(f"a seed is a whole number or a short string, not a {type(seed).__name__}")
    return str(seed.__index__()) if hasattr(seed, "__index__") else str(seed)


def _rows(values: Any) -> list[Any]:
    if isinstance(values, str | bytes | dict):
        raise BadInput(
            f"a batch is a list, array or data frame with a row for each decision, not a {type(values).__name__}"
        )
    if hasattr(values, "iloc") and values.ndim == 2:
        return [values.iloc[at : at + 1] for at in range(len(values))]
    for method in ("to_pylist", "to_dicts"):  # Arrow and Polars tables iterate by column.
        if hasattr(values, method):
            return list(getattr(values, method)())
    return list(values)


def _within_limit(data: bytes) -> bytes:
    if len(data) > ENTRY_LIMIT:
        raise payloads.Unsupported(f"it is over the limit of {ENTRY_LIMIT:,} bytes")
    return data
