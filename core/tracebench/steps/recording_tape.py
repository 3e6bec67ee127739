"""The tape that records. A step that cannot be kept becomes a named gap, and the job carries on."""

import os
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from hashlib import sha256
from typing import Any

from tracebench.capsule.format import objects, payloads
from tracebench.capsule.format.steps import MOST_STEPS, STEP_LIMIT, TRAIL_LIMIT, Kind, Step, Trail, Use
from tracebench.evidence.record import Component
from tracebench.steps.requests import encoded_error, encoded_request, model_value
from tracebench.steps.servers import ServerSnapshot
from tracebench.steps.tape import (
    PLAIN_RESULT,
    ResultCodec,
    StepRequest,
    Tape,
    TapePosition,
    current_branch,
    position,
)
from tracebench.text.safe_text import shorten

_NAMED_IN_CODE = ("step", "tool")
"""The kinds of step whose names come from the code, and so are not personal."""
_MOST_DRAWS = 1_000_000
_clock = time.monotonic


class StepRecorder:
    """A step that is being recorded."""

    __slots__ = ("_size", "_tape", "step")

    def __init__(self, tape: "RecordingTape", step: Step) -> None:
        self._tape, self.step, self._size = tape, step, 0

    def lose(self, why: str) -> None:
        step = self.step
        step.gap, step.output, step.items = why, b"", []
        if step.use != "shown":
            what = f"the {step.kind} {shorten(step.name, 60)}" if step.kind in _NAMED_IN_CODE else None
            self._tape.gap(f"{what or f'one of its {step.kind} steps'}, since {why}")

    def grow(self, size: int) -> bool:
        if self.step.gap or not self._tape.is_open:
            return False
        self._size += size
        self._tape.size += size
        if self._size > STEP_LIMIT:
            self.lose(f"it is over the limit of {STEP_LIMIT:,} bytes")
        elif self._tape.size > TRAIL_LIMIT:
            self.lose(f"the decision's steps are over the limit of {TRAIL_LIMIT:,} bytes")
        return not self.step.gap

    def kept(self, encode: Callable[[Any], bytes], value: object) -> bytes:
        try:
            data = b"" if self.step.gap else encode(value)
        except Exception as error:
            self.lose(_why(error))
            return b""
        return data if self.grow(len(data)) else b""

    def add(self, item: object) -> None:
        if data := self.kept(objects.encode, item):
            self.step.items.append(data)

    def end(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self.step.error = self.kept(encoded_error, error)

    def finally_output(self, output: Callable[[], object]) -> None:
        self._tape.late.append((self, output))

    def work_out(self, output: Callable[[], object]) -> None:
        self._tape.size -= self._size
        self._size = 0
        self.step.output = self.kept(lambda late: objects.encode(late()), output)

    def failed(self, error: BaseException) -> None:
        if self._tape.is_open and isinstance(error, Exception):
            self.step.ending = "raised"
            self.end(error)
            self._tape.ended(self.step)

    def returned(self, result: Any, form: ResultCodec) -> Any:
        if not self._tape.is_open:
            return result
        step, output = self.step, result
        step.ending = "returned"
        self._tape.ended(step)
        if form is not PLAIN_RESULT:
            try:
                result, output = form.keep(result, self)
            except Exception as error:
                self.lose(_why(error))
        step.output = self.kept(model_value if step.kind == "model" else objects.encode, output)
        return result


def _why(error: Exception) -> str:
    """Only our own messages are sure to quote no payload."""
    return (
        str(error) if isinstance(error, payloads.Unsupported) else f"keeping it raised {type(error).__name__}"
    )


class RecordingTape(Tape):
    """All that one decision has done so far."""

    is_implied = is_superseded = False
    """A traced function is a decision only by implication. If it makes a declared decision, that one counts instead."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.size = 0
        self.late: list[tuple[StepRecorder, Callable[[], object]]] = []
        self.gaps: dict[str, bool] = {}
        """What is not recorded, and whether that rules a replay out."""
        self.remote_models: dict[tuple[str, ServerSnapshot | None], None] = {}
        self.lacking: dict[Component, str] = {}
        self.traces: dict[str, None] = {}
        self.subjects: dict[str, None] = {}
        self.session: str | None = None
        self.models: dict[Any, None] = {}
        """The pins of the models that it called."""
        self.pinned: Collection[int] = ()
        """The ids of the models that were pinned as it began."""
        self.has_retrieval = False
        self._began, self._ended = _clock(), 0
        self._draws: dict[tuple[str, str, str], tuple[Step | None, list[Any]]] = {}

    def begin(
        self, kind: Kind, ask: Callable[[], StepRequest], use: Use | None = None
    ) -> tuple[StepRecorder, TapePosition]:
        here = position.get() or TapePosition(self)
        step = Step(
            len(self.steps) + 1, kind, "", ending="stopped", branch=current_branch(), after=self._ended
        )
        opened = StepRecorder(self, step)
        self.has_retrieval |= kind == "retrieval"
        if step.number > MOST_STEPS:
            step.gap = "uncounted"
            self.gap(f"its steps past the limit of {MOST_STEPS:,}")
        else:
            self.steps.append(step)
            try:
                step.name, request, step.where, step.use = encoded_request(kind, asked := ask())
                step.details = objects.encode(asked.details) if asked.details else b""
                step.request = request if opened.grow(len(request)) else b""
            except Exception as error:
                step.name = getattr(error, "step", "")
                opened.lose(_why(error))
            step.use = "shown" if here.within else use or step.use
        return opened, TapePosition(self, here.branch, kind)

    def ended(self, step: Step) -> None:
        step.rank = self._ended
        self._ended += 1

    def call(
        self,
        kind: Kind,
        ask: Callable[[], StepRequest],
        run: Callable[[], Any],
        form: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        opened, inside = self.begin(kind, ask)
        token = position.set(inside)
        try:
            return opened.returned(run(), form)
        except BaseException as error:
            opened.failed(error)
            raise
        finally:
            position.reset(token)

    async def acall(
        self,
        kind: Kind,
        ask: Callable[[], StepRequest],
        run: Callable[[], Awaitable[Any]],
        form: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        (opened, inside), before = self.begin(kind, ask), position.get()
        position.set(inside)
        try:
            return opened.returned(await run(), form)
        except BaseException as error:
            opened.failed(error)
            raise
        finally:
            position.set(before)

    def model(self, ask: Callable[[], StepRequest], run: Callable[[], Any]) -> Any:
        """Call a local model. A replay runs it again, so what it does inside is steps of their own."""
        opened, _ = self.begin("model", ask, "rerun")
        try:
            return opened.returned(run(), PLAIN_RESULT)
        except BaseException as error:
            opened.failed(error)
            raise

    def note(self, kind: Kind, ask: Callable[[], StepRequest], output: object) -> None:
        self.begin(kind, ask, "shown")[0].returned(output, PLAIN_RESULT)

    def draw(self, kind: Kind, name: str, library: str, run: Callable[[], Any]) -> Any:
        value = run()
        if (key := (name, library, branch := current_branch())) not in self._draws:
            step = None if library else Step(len(self.steps) + 1, kind, name, use="optional", branch=branch)
            self._draws[key] = step, []
            self.steps += filter(None, [step])
        if len(values := self._draws[key][1]) < _MOST_DRAWS:
            values.append(value)
        elif not library:
            self.gap(f"its calls of {name} past the limit of {_MOST_DRAWS:,}")
        return value

    def gap(self, why: str, blocks: bool = True) -> None:
        self.gaps[why] = blocks

    def answered_by(
        self, model: str, server: ServerSnapshot | None, lacking: Mapping[Component, str]
    ) -> None:
        self.remote_models[model, server] = None
        self.lacking |= lacking

    def traced(self, trace: str, user: str | None, session: str | None) -> None:
        self.traces[trace], self.session = None, session or self.session
        if user:
            self.subjects[user] = None

    def close(self) -> Trail:
        """End the recording. Work that the decision left running is not part of it."""
        for opened, output in self.late:
            opened.work_out(output)
        self.is_open, trail = (
            False,
            Trail(self.steps, seconds=round(_clock() - self._began, 1), session=self.session),
        )
        for (name, library, branch), (step, values) in list(self._draws.items()):
            if step:
                step.output = payloads.encode(values)
            else:
                trail.draws.setdefault(f"{name} {library}", {})[branch] = payloads.encode(values)
        for number, step in enumerate(self.steps, 1):  # Two threads may have taken the same number.
            step.number = number
        return trail


def as_digests(trail: Trail) -> Trail:
    """The trail with `payloads = "digests"`: each step's kind, and a salted digest of what it asked and got."""
    salt = os.urandom(16)

    def digest(*parts: bytes) -> bytes:
        return payloads.encode(sha256(b"".join((salt, *parts))).digest())

    steps = [
        Step(
            each.number,
            each.kind,
            each.name if each.kind in (*_NAMED_IN_CODE, "model") else "",
            digest(each.request),
            digest(each.output, *each.items),
            use=each.use,
        )
        for each in trail.steps
    ]
    return Trail(steps, form="digest", share=salt)


def redacted(trail: Trail, redact: Callable[[Any], Any]) -> Trail:
    """Apply a recorder's hook to each value of each step. What the hook cannot take is left out."""

    def through(data: bytes) -> bytes:
        if not data:
            return data
        try:
            before = payloads.encode(value := payloads.decode(data), [])
            after = payloads.encode(redact(value), [])
        except Exception:
            after, before = b"", data
        if after == before:
            return data
        trail.form = "redacted"
        return after

    for step in trail.steps:
        step.request, step.output, step.error = map(through, (step.request, step.output, step.error))
        step.items = list(filter(None, map(through, step.items)))
        if step.kind not in (*_NAMED_IN_CODE, "model"):  # A path or a statement can name a person.
            step.name = str(payloads.decode(through(payloads.encode(step.name)) or b"s"))
    return trail if trail.form == "full" else Trail(trail.steps, ending=trail.ending, form="redacted")
