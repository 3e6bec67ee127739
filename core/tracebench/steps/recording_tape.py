"""The tape that records. If a step cannot be stored, it becomes a named gap and the job carries on."""

import os
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from hashlib import sha256
from typing import Any

from tracebench.capsule.format import objects, payloads
from tracebench.capsule.format.steps import MAX_STEPS, STEP_LIMIT, TRAIL_LIMIT, Kind, Step, Trail, Use
from tracebench.evidence.capture_gap import AS_PLAIN_DATA
from tracebench.evidence.record import Component
from tracebench.steps.context import TapePosition, at_position, current_branch, position, unrecorded
from tracebench.steps.gap_tape import GapTape
from tracebench.steps.requests import encode_error, encode_model_value, encode_request, mask_step_name
from tracebench.steps.servers import ServerSnapshot
from tracebench.steps.tape import PLAIN_RESULT, LazyRequest, ResultCodec
from tracebench.text.safe_text import shorten

_NAMED_IN_CODE = ("step", "tool")
"""The kinds of step whose names come from the code, and so hold no personal data."""
_KEEP_THEIR_NAMES = (*_NAMED_IN_CODE, "model")
"""The kinds of step whose names survive digests and redaction."""
_MAX_DRAWS = 1_000_000
_READ_LESS = (
    "read less in one decision, or do the reading in a @tracebench.step that returns only what is needed"
)
_FEWER_STEPS = "move the loop that makes these calls into one function, with @tracebench.step above it"
_RETURN_IT = "have it change a copy and return that, and use the returned value"
_unpatched_clock = partial(time.clock_gettime, time.CLOCK_MONOTONIC)  # freezegun leaves this one alone.


def why_not_stored(error: Exception) -> str:
    """Describe an encoding error. Only our own messages are sure to quote no payload."""
    if isinstance(error, payloads.Unsupported):
        return str(error)
    return f"keeping it raised {type(error).__name__}"


class StepRecorder:
    """Fills in one step as it runs. It implements `OpenStep`."""

    __slots__ = ("_size", "_tape", "step", "watched")

    def __init__(self, tape: "RecordingTape", step: Step) -> None:
        self._tape, self.step, self._size = tape, step, 0
        self.watched: tuple[object, bytes] | None = None
        """The step's changeable arguments, and their encoding before it ran."""

    def _check_arguments(self, arguments: object, before: bytes) -> None:
        try:
            is_changed = objects.encode(arguments, []) != before
        except Exception:
            is_changed = True
        if is_changed:
            what = (
                f"the change that the {self.step.kind} {shorten(self.step.name, 60)} makes to its arguments"
            )
            self._tape.gap(what, _RETURN_IT)

    def give_up(self, why: str, fix: str = AS_PLAIN_DATA) -> None:
        """Discard the step's output, and report a gap."""
        step = self.step
        step.gap, step.output, step.items = why, b"", []
        if step.use == "shown":
            return
        if step.kind in _NAMED_IN_CODE:
            self._tape.gap(f"the {step.kind} {shorten(step.name, 60)}, since {why}", fix)
        else:
            self._tape.gap(f"one of its {step.kind} steps, since {why}", fix)

    def count_bytes(self, size: int) -> bool:
        if self.step.gap or not self._tape.is_open:
            return False
        self._size += size
        self._tape.size += size
        if self._size > STEP_LIMIT:
            self.give_up(f"it is over the limit of {STEP_LIMIT:,} bytes", _READ_LESS)
        elif self._tape.size > TRAIL_LIMIT:
            self.give_up(f"the decision's steps are over the limit of {TRAIL_LIMIT:,} bytes", _READ_LESS)
        return not self.step.gap

    def _encode(self, encode: Callable[[Any], bytes], value: object) -> bytes:
        try:
            data = b"" if self.step.gap else encode(value)
        except Exception as error:
            self.give_up(why_not_stored(error))
            return b""
        return data if self.count_bytes(len(data)) else b""

    def finish_request(self, is_last_chance: bool = False) -> None:
        """Record a request that was unfinished when its step began, unless the library is still reading it."""
        try:
            if (asked := self._tape.unfinished[self]()).is_unfinished and not is_last_chance:
                return
            self.step.request = self._encode(partial(encode_request, self.step.kind), asked.request)
        except Exception as error:
            self.give_up(why_not_stored(error))
        self._tape.unfinished.pop(self, None)

    def add_item(self, item: object) -> None:
        if data := self._encode(objects.encode, item):
            self.step.items.append(data)

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self.step.error = self._encode(encode_error, error)

    def defer_output(self, output: Callable[[], object]) -> None:
        self._tape.deferred.append((self, output))

    def record_deferred(self, output: Callable[[], object]) -> None:
        self._tape.size -= self._size  # The buffered bytes are about to be counted again, as the output.
        self._size = 0
        self.step.output = self._encode(lambda get: objects.encode(get()), output)

    def record_error(self, error: BaseException) -> None:
        if self._tape.is_open and isinstance(error, Exception):
            self.step.ending = "raised"
            if self.watched:
                self._check_arguments(*self.watched)
            self.end(error)
            self._tape.rank_step(self.step)

    def record_result(self, result: Any, codec: ResultCodec = PLAIN_RESULT) -> Any:
        """Return the result that the job is to get, which the codec may have wrapped."""
        if not self._tape.is_open:
            return result
        step, output = self.step, result
        step.ending = "returned"
        if self in self._tape.unfinished:
            self.finish_request()
        if self.watched:
            self._check_arguments(*self.watched)
        self._tape.rank_step(step)
        if codec is not PLAIN_RESULT:
            try:
                result, output = codec.record(result, self)
            except Exception as error:
                self.give_up(why_not_stored(error))
        step.output = self._encode(encode_model_value if step.kind == "model" else objects.encode, output)
        return result


class RecordingTape(GapTape):
    """Everything that one running decision has done so far."""

    is_implied = False
    """Whether the decision is only a traced function, with no `@tracebench.decision`."""
    is_superseded = False
    """Whether an implied decision has called a declared one, which then counts in its place."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.size = 0
        self.deferred: list[tuple[StepRecorder, Callable[[], object]]] = []
        self.unfinished: dict[StepRecorder, LazyRequest] = {}

        self.remote_models: dict[tuple[str, ServerSnapshot | None], None] = {}
        self.lacking: dict[Component, str] = {}
        self.traces: dict[str, None] = {}
        self.subjects: dict[str, None] = {}
        self.session: str | None = None
        self.loaded_versions: set[str] = set()
        """The URIs of the tracker's prompts and models that were loaded or read."""
        self.model_pins: dict[Any, None] = {}
        """The pins of the models that were called, other than those in `pinned_ids`."""
        self.pinned_ids: Collection[int] = ()
        """The ids of the models that were pinned when the decision began."""
        self.has_retrieval = False
        self._start_time, self._steps_ended = _unpatched_clock(), 0
        self._draws: dict[tuple[str, str, str], tuple[Step | None, list[Any]]] = {}

    def _begin(
        self, kind: Kind, request: LazyRequest, use: Use | None = None
    ) -> tuple[StepRecorder, TapePosition]:
        """Add a step. Return its recorder, and the position of the code that runs inside it."""
        here = position.get() or TapePosition(self)
        number = len(self.steps) + 1
        step = Step(number, kind, "", ending="stopped", branch=current_branch(), after=self._steps_ended)
        recorder = StepRecorder(self, step)
        self.has_retrieval |= kind == "retrieval"
        if number > MAX_STEPS:
            step.gap = "uncounted"
            self.gap(f"its steps past the limit of {MAX_STEPS:,}", _FEWER_STEPS)
        else:
            self.steps.append(step)
            try:
                asked = request()
                step.name = mask_step_name(kind, asked.name)
                data = encode_request(kind, asked.request)
                step.where, step.use = asked.host, asked.use
                step.details = objects.encode(asked.details) if asked.details else b""
                if asked.changeable and not here.inside_step:
                    recorder.watched = asked.changeable, objects.encode(asked.changeable, [])
                if asked.is_unfinished:
                    self.unfinished[recorder] = request
                elif recorder.count_bytes(len(data)):
                    step.request = data
            except Exception as error:
                recorder.give_up(why_not_stored(error))
            step.use = "shown" if here.inside_step else use or step.use
        return recorder, TapePosition(self, here.branch, kind)

    def rank_step(self, step: Step) -> None:
        """Number the steps in the order in which they end, which a replay repeats."""
        step.rank = self._steps_ended
        self._steps_ended += 1

    def call(
        self, kind: Kind, request: LazyRequest, run: Callable[[], Any], codec: ResultCodec = PLAIN_RESULT
    ) -> Any:
        recorder, inside = self._begin(kind, request)
        with at_position(inside):
            try:
                return recorder.record_result(run(), codec)
            except BaseException as error:
                recorder.record_error(error)
                raise

    async def acall(
        self,
        kind: Kind,
        request: LazyRequest,
        run: Callable[[], Awaitable[Any]],
        codec: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        recorder, inside = self._begin(kind, request)
        with at_position(inside):
            try:
                return recorder.record_result(await run(), codec)
            except BaseException as error:
                recorder.record_error(error)
                raise

    def call_model(self, request: LazyRequest, run: Callable[[], Any]) -> Any:
        """Call a local model. A replay runs it again, so the steps that it takes are recorded too."""
        recorder, _ = self._begin("model", request, "rerun")
        try:
            return recorder.record_result(run())
        except BaseException as error:
            recorder.record_error(error)
            raise

    def note(self, kind: Kind, request: LazyRequest, output: object) -> None:
        self._begin(kind, request, "shown")[0].record_result(output)

    def draw(self, kind: Kind, name: str, library: str, run: Callable[[], Any]) -> Any:
        """All draws of one function in one branch are stored together. The user's own are shown as one step."""
        value = run()
        if (key := (name, library, branch := current_branch())) not in self._draws:
            step = None if library else Step(len(self.steps) + 1, kind, name, use="optional", branch=branch)
            self._draws[key] = step, []
            if step:
                self.steps.append(step)
        if len(values := self._draws[key][1]) < _MAX_DRAWS:
            values.append(value)
        elif not library:
            self.gap(f"its calls of {name} past the limit of {_MAX_DRAWS:,}", _FEWER_STEPS)
        return value

    def has_read(self, real_path: str) -> bool:
        read = "file", encode_request("file", "read")
        names = [step.name for step in self.steps if (step.kind, step.request) == read]
        with unrecorded():
            return real_path in map(os.path.realpath, names)

    def answered_by(
        self, model: str, server: ServerSnapshot | None, lacking: Mapping[Component, str]
    ) -> None:
        self.remote_models[model, server] = None
        self.lacking |= lacking

    def link_trace(self, trace: str, user: str | None, session: str | None) -> None:
        self.traces[trace], self.session = None, session or self.session
        if user:
            self.subjects[user] = None

    def close(self) -> Trail:
        """End the recording. Work that the decision left running is not part of it."""
        for recorder in list(self.unfinished):
            recorder.finish_request(is_last_chance=True)
        for recorder, output in self.deferred:
            recorder.record_deferred(output)
        self.is_open = False
        seconds = round(_unpatched_clock() - self._start_time, 1)
        trail = Trail(self.steps, seconds=seconds, session=self.session)
        for (name, library, branch), (step, values) in list(self._draws.items()):
            if step:
                step.output = payloads.encode(values)
            else:
                trail.draws.setdefault(f"{name} {library}", {})[branch] = payloads.encode(values)
        for number, step in enumerate(self.steps, 1):  # Two threads may have taken the same number.
            step.number = number
        return trail


def digest_trail(trail: Trail) -> Trail:
    """For `payloads = "digests"`: keep only each step's kind, and salted digests of its request and result."""
    salt = os.urandom(16)

    def digest(*parts: bytes) -> bytes:
        return payloads.encode(sha256(b"".join((salt, *parts))).digest())

    steps = [
        Step(
            step.number,
            step.kind,
            step.name if step.kind in _KEEP_THEIR_NAMES else "",
            digest(step.request),
            digest(step.output, *step.items),
            use=step.use,
        )
        for step in trail.steps
    ]
    return Trail(steps, form="digest", share=salt)


def redact_trail(trail: Trail, hook: Callable[[Any], Any]) -> Trail:
    """Apply the user's `redact` hook to every value in the steps. A value on which the hook raises is left out."""

    def redact(data: bytes) -> bytes:
        if not data:
            return data
        try:
            before = payloads.encode(value := payloads.decode(data), [])
            after = payloads.encode(hook(value), [])
        except Exception:
            after, before = b"", data
        if after == before:
            return data
        trail.form = "redacted"
        return after

    for step in trail.steps:
        step.request, step.output, step.error = map(redact, (step.request, step.output, step.error))
        step.items = list(filter(None, map(redact, step.items)))
        if step.kind not in _KEEP_THEIR_NAMES:  # A path or a statement can name a person.
            step.name = str(payloads.decode(redact(payloads.encode(step.name)) or b"s"))
    return trail if trail.form == "full" else Trail(trail.steps, ending=trail.ending, form="redacted")
