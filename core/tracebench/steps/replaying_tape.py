"""The tape that answers steps from a record. It makes no live call, and uses no near match.

Steps in threads and tasks are answered in their recorded order. The methods that wait for that are generators, which
yield each time that their caller should sleep, so that they serve plain and async code alike.
"""

import asyncio
import difflib
import json
import threading
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn

from tracebench.capsule.format import objects, payloads
from tracebench.capsule.format.steps import Kind, Step, Trail
from tracebench.steps.context import current_branch
from tracebench.steps.requests import encode_model_value, encode_replayed, mask_step_name
from tracebench.steps.tape import (
    PLAIN_RESULT,
    IncompleteRecord,
    LazyRequest,
    ResultCodec,
    StepRequest,
    Tape,
    UnrecordedStep,
)
from tracebench.text.safe_text import where_they_differ

_WAIT_SECONDS = 1
"""How long a step waits for an earlier one, which the replay may never ask for."""
_RACE_SECONDS = 0.25
POLL_SECONDS = 0.002
_CHARACTERS_SHOWN = 300
_sleep = threading.Event().wait  # `time.sleep` does nothing in a replay.

FindCandidate = Callable[[Any, str, str], Callable[..., Any] | None]
"""For `compare`: given a model, its method and its kind's name, returns the candidate's method to call in its place."""


def _as_text(step: Step, data: bytes | None = None) -> str:
    value = payloads.plain(payloads.decode(data or step.request or b"s"))
    return f"{step.name} {json.dumps(value, sort_keys=True, ensure_ascii=False)}"


def _poll(seconds: float, is_waiting: Callable[[], object]) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while is_waiting() and time.monotonic() < deadline:
        yield


class ReplayingTape(Tape):
    """Answers the steps of one decision.

    `is_close(recorded, new)` says whether a model's new output differs only by rounding. With `find_candidate`, another
    model is being compared with the recorded one, so models' outputs are not checked.
    """

    is_replay = True

    def __init__(
        self, trail: Trail, is_close: Callable[[Any, Any], bool], find_candidate: FindCandidate | None = None
    ) -> None:
        super().__init__()
        self._trail, self._is_close, self.find_candidate = trail, is_close, find_candidate
        self._unasked: dict[tuple[str, str], list[Step]] = {}
        self._unanswered_ranks: set[int] = set()
        self._draws: dict[tuple[str, str], dict[str, deque[Any]]] = {}
        self._lock = threading.Lock()
        self._steps_asked, self._steps_taken = 0, Counter[str]()
        self.is_rounded, self._has_branches = False, any(step.branch for step in trail.steps)
        self.difference: dict[str, Any] | None = None
        """The first way in which the replay departed from the record."""
        self.failure: Exception | None = None
        """The error from rebuilding a recorded result. It is our failure, so it is not reported as a difference."""
        for step in trail.steps:
            if step.use != "shown":
                self._unasked.setdefault((step.kind, step.name), []).append(step)
            if step.use == "answered" and step.ending != "stopped":
                self._unanswered_ranks.add(step.rank)

    def _note_difference(self, why: str, step: Step, recorded: str | None, replayed: str | None) -> None:
        if recorded and replayed:
            recorded, replayed = where_they_differ(recorded, replayed, _CHARACTERS_SHOWN)
        self.difference = self.difference or {
            "why": why,
            "step": {"number": step.number, "kind": step.kind, "name": step.name},
            "texts": [text[: _CHARACTERS_SHOWN + 1] if text else "nothing" for text in (recorded, replayed)],
        }

    def _match(self, kind: Kind, request: StepRequest) -> tuple[Step, Step | None]:
        """Return the step as it is asked now, and the first unused recorded step that equals it."""
        encode = encode_model_value if kind == "model" else encode_replayed
        name, data = mask_step_name(kind, request.name), encode(request.request)
        branch = current_branch()
        with self._lock:
            self._steps_asked += 1
            asked = Step(self._steps_asked, kind, name, data, use=request.use)
            same_name = self._unasked.get((kind, name), [])
            equal = (step for step in same_name if step.request == data)
            match = next(equal, None)
            if match and match.branch != branch:
                match = next((step for step in equal if step.branch == branch), match)
            if same_name and not match:  # The order of a dict's keys does not count.
                text = _as_text(asked)
                match = next((step for step in same_name if _as_text(step) == text), None)
            if match:
                same_name.remove(match)
        return asked, match

    def next_request(self, kind: Kind, name: str) -> Any:
        branch = current_branch()
        with self._lock:
            waiting = self._unasked.get((kind, mask_step_name(kind, name)), [])
            step = min(waiting, key=lambda step: step.branch != branch, default=None)
        return payloads.decode(step.request) if step and step.request else None

    def cannot_compare(self, why: str) -> NoReturn:
        if not self.difference:
            self.failure = self.failure or IncompleteRecord(why)
        raise UnrecordedStep

    def _unused_steps(self) -> list[Step]:
        unused = (step for steps in self._unasked.values() for step in steps if step.use != "optional")
        return sorted(unused, key=lambda step: step.number)

    def _refuse(self, asked: Step) -> NoReturn:
        """Stop the decision, and note the nearest recorded step as the difference."""
        text, unused = _as_text(asked), self._unused_steps()
        if self._trail.ending == "stopped" and all(step.ending == "stopped" for step in unused):
            raise UnrecordedStep  # The recorded decision was cancelled at this point.
        nearest = max(
            [step for step in unused if step.kind == asked.kind][:50] or unused[:1],
            key=lambda step: (
                step.name == asked.name,
                difflib.SequenceMatcher(None, _as_text(step), text).quick_ratio(),
            ),
            default=None,
        )
        asked.number = nearest.number if nearest else len(self._trail.steps) + 1
        self._note_difference("unrecorded", asked, _as_text(nearest) if nearest else None, text)
        raise UnrecordedStep

    def wait_for_branches(self) -> Iterator[None]:
        """Give the decision's threads and tasks a moment to ask for their remaining steps."""
        if self._has_branches:
            yield from _poll(
                _RACE_SECONDS,
                lambda: not self.difference and any(step.branch for step in self._unused_steps()),
            )

    def wait_for_cancellation(self) -> Iterator[None]:
        """Wait until a decision that was cancelled has taken all its recorded steps.

        Its last steps may be those of its clean-up. So also stop once it has been idle for as long as it ran then.
        """

        def has_steps_left() -> bool:
            return bool(self._unanswered_ranks) or any(
                step.ending != "stopped" for step in self._unused_steps()
            )

        asked, idle_polls = 0, 0
        while has_steps_left() and idle_polls * POLL_SECONDS < self._trail.seconds + _RACE_SECONDS:
            asked, idle_polls = self._steps_asked, idle_polls + 1 if asked == self._steps_asked else 0
            yield

    def _wait_for_turn(self, asked: Step, step: Step | None) -> Iterator[None]:
        """Wait until the recorded step may be answered. Raise `UnrecordedStep` if it never may."""
        if step is None:
            # The recorded decision may have ended before this task began. If it does so again, nothing differs.
            yield from _poll(_RACE_SECONDS, lambda: current_branch() and self.is_open)
            if not self.is_open:
                raise UnrecordedStep
            self._refuse(asked)
        self._steps_taken[step.kind] += 1
        if step.ending == "stopped":
            # The step never ended, as after a timeout. Its caller must give up on it again.
            if self._trail.ending != "stopped" or self._unanswered_ranks:
                yield from _poll(self._trail.seconds + _WAIT_SECONDS, lambda: self.is_open)
            raise UnrecordedStep
        if step.use == "answered" and step.after < step.rank:
            earlier = range(step.after, step.rank)  # The steps that overlapped this one, and ended first.
            yield from _poll(_WAIT_SECONDS, lambda: not self._unanswered_ranks.isdisjoint(earlier))
            yield  # Their callers get to act on them first.

    def _answer(self, step: Step | None, codec: ResultCodec) -> Any:
        assert step
        self._unanswered_ranks.discard(step.rank)
        if step.ending == "raised":
            raise self._rebuild(step.error)["exception"]
        return codec.restore(self._rebuild(step.output), self._items(step))

    def _items(self, step: Step) -> Iterator[Any]:
        yield from map(self._rebuild, step.items)
        if step.error:
            raise self._rebuild(step.error)["exception"]

    def _rebuild(self, data: bytes) -> Any:
        try:
            return objects.rebuild(data)
        except Exception as error:
            self.failure = self.failure or error
            raise UnrecordedStep from None

    def call(
        self, kind: Kind, request: LazyRequest, run: Callable[[], Any], codec: ResultCodec = PLAIN_RESULT
    ) -> Any:
        asked, step = self._match(kind, request())
        if step is None and asked.use == "optional":
            return run()
        for _ in self._wait_for_turn(asked, step):
            _sleep(POLL_SECONDS)
        return self._answer(step, codec)

    async def acall(
        self,
        kind: Kind,
        request: LazyRequest,
        run: Callable[[], Awaitable[Any]],
        codec: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        asked, step = self._match(kind, request())
        if step:
            await asyncio.sleep(0)  # Let other tasks begin, as they did while the live call was waiting.
        for _ in self._wait_for_turn(asked, step):
            await asyncio.sleep(POLL_SECONDS)
        return self._answer(step, codec)

    def call_model(self, request: LazyRequest, run: Callable[[], Any]) -> Any:
        """Run a local model again, and compare its input and its output with the record."""
        self._steps_taken["model"] += 1
        if self.find_candidate:
            return run()
        asked, step = self._match("model", request())
        if step is None:
            self._refuse(asked)
        result = run()
        if (output := encode_model_value(result)) == step.output or step.gap:
            return result
        if step.output and self._is_close(payloads.decode(step.output), payloads.decode(output)):
            self.is_rounded = True
            return self._rebuild(step.output)  # With the recorded numbers, later requests still match.
        self._note_difference(
            "answer", step, _as_text(step, step.output or step.error), _as_text(step, output)
        )
        return result

    def draw(self, kind: Kind, name: str, library: str, run: Callable[[], Any]) -> Any:
        """Once the recorded draws run out, draws are live. If that matters, a later step or the answer differs."""
        if (name, library) not in self._draws:
            own_steps = [] if library else self._unasked.get((kind, name), [])
            recorded = self._trail.draws.get(f"{name} {library}") or {
                step.branch: step.output for step in own_steps
            }
            self._draws[name, library] = {
                branch: deque(payloads.decode(data)) for branch, data in recorded.items()
            }
            self._steps_taken.update(step.kind for step in own_steps)
        branches = self._draws[name, library]
        values = branches.get(current_branch()) or next(filter(None, branches.values()), None)
        return values.popleft() if values else run()

    def close(self) -> dict[str, Any]:
        """End the replay, and return its report."""
        self.is_open = False
        # A stream that its reader abandoned may have taken steps after the last item that was read.
        is_abandoned = self._trail.ending == "stopped" and self._trail.yielded is not None
        unused = [step for step in self._unused_steps() if step.ending != "stopped"]
        if unused and not (self.find_candidate or is_abandoned):
            self._note_difference("unasked", unused[0], _as_text(unused[0]), None)
        return {
            "difference": self.difference,
            "is_rounded": self.is_rounded,
            "steps": dict(self._steps_taken),
        }
