"""The tape that answers from a record. It makes no live call, and never guesses."""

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
from tracebench.steps.requests import encoded_request, model_value
from tracebench.steps.tape import PLAIN_RESULT, ResultCodec, StepRequest, Tape, current_branch
from tracebench.text.safe_text import where_they_differ

_WAIT_SECONDS = 1
"""How long a step waits for one that ended before it, and that the replay may never ask for."""
_RACE_SECONDS = 0.25
_SETTLE_SECONDS = 0.002
_SHOWN = 300
_pause = threading.Event().wait  # `time.sleep` does nothing in a replay.


class UnrecordedStep(BaseException):
    """Stops code that asks for something that was not recorded. It is no `Exception`, so that no client retries."""


class StartUpTape(Tape):
    """Refuses every step while an application starts, and from threads that belong to no decision."""

    is_replay = is_start_up = True

    def call(
        self,
        kind: Kind,
        ask: Callable[[], StepRequest],
        run: Callable[[], Any],
        form: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        raise UnrecordedStep(f"the {kind} {ask().name} is not part of a decision, so it was not recorded")

    async def acall(
        self,
        kind: Kind,
        ask: Callable[[], StepRequest],
        run: Callable[[], Awaitable[Any]],
        form: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        self.call(kind, ask, run)

    def draw(self, kind: Kind, name: str, library: str, run: Callable[[], Any]) -> Any:
        return run()


def _text(step: Step, data: bytes | None = None) -> str:
    value = payloads.plain(payloads.decode(data or step.request or b"s"))
    return f"{step.name} {json.dumps(value, sort_keys=True, ensure_ascii=False)}"


class ReplayingTape(Tape):
    """Answers one decision's steps. `difference` is the first way in which the replay left its record.

    `is_close` says whether a model's new output may pass for the recorded one. With none, another model is being
    compared, and its outputs stand.
    """

    is_replay = True

    def __init__(self, trail: Trail, is_close: Callable[[Any, Any], bool] | None) -> None:
        super().__init__()
        self._trail, self._is_close = trail, is_close
        self._waiting: dict[tuple[str, str], list[Step]] = {}
        self._undelivered: set[int] = set()
        self._draws: dict[tuple[str, str], dict[str, deque[Any]]] = {}
        self._lock = threading.Lock()
        self._asked, self._taken = 0, Counter[str]()
        self.is_rounded, self._has_branches = False, any(each.branch for each in trail.steps)
        self.difference: dict[str, Any] | None = None
        self.failure: Exception | None = None
        """Why a recorded result could not be built again. That is no difference, and the code must not catch it."""
        for step in trail.steps:
            if step.use != "shown":
                self._waiting.setdefault((step.kind, step.name), []).append(step)
            if step.use == "answered" and step.ending != "stopped":
                self._undelivered.add(step.rank)

    def _differs(self, why: str, step: Step, recorded: str | None, replayed: str | None) -> None:
        texts = (
            where_they_differ(recorded, replayed, _SHOWN) if recorded and replayed else [recorded, replayed]
        )
        self.difference = self.difference or {
            "why": why,
            "step": {"number": step.number, "kind": step.kind, "name": step.name},
            "texts": [each[: _SHOWN + 1] if each else "nothing" for each in texts],
        }

    def _take(self, kind: Kind, ask: StepRequest) -> tuple[Step, Step | None]:
        """The step as it is asked now, and the first unused recorded one that matches it."""
        name, request, _, use = encoded_request(kind, ask)
        branch = current_branch()
        with self._lock:
            self._asked += 1
            asked, named = (
                Step(self._asked, kind, name, request, use=use),
                self._waiting.get((kind, name), []),
            )
            alike = (each for each in named if each.request == request)
            found = next(alike, None)
            if found and found.branch != branch:
                found = next((each for each in alike if each.branch == branch), found)
            if named and not found:  # The order of a dict's keys does not count.
                text = _text(asked)
                found = next((each for each in named if _text(each) == text), None)
            if found:
                named.remove(found)
        return asked, found

    def _unused(self) -> list[Step]:
        unused = (each for steps in self._waiting.values() for each in steps if each.use != "optional")
        return sorted(unused, key=lambda each: each.number)

    def _refuse(self, asked: Step) -> NoReturn:
        text, unused = _text(asked), self._unused()
        if self._trail.ending == "stopped" and all(each.ending == "stopped" for each in unused):
            raise UnrecordedStep  # This is as far as it got.
        nearest = max(
            [each for each in unused if each.kind == asked.kind][:50] or unused[:1],
            key=lambda each: (
                each.name == asked.name,
                difflib.SequenceMatcher(None, _text(each), text).quick_ratio(),
            ),
            default=None,
        )
        asked.number = nearest.number if nearest else len(self._trail.steps) + 1
        self._differs("unrecorded", asked, _text(nearest) if nearest else None, text)
        raise UnrecordedStep

    def _left_behind(self) -> Iterator[None]:
        """A decision may end before a task of its own begins. If it does so again, that task is no difference."""
        deadline = time.monotonic() + _RACE_SECONDS
        while current_branch() and self.is_open and time.monotonic() < deadline:
            yield
        if not self.is_open:
            raise UnrecordedStep

    def stragglers(self) -> Iterator[None]:
        """Yield for a moment while a step that a task or a thread took has not been asked for."""
        deadline = time.monotonic() + _RACE_SECONDS
        while (
            self._has_branches
            and not self.difference
            and any(each.branch for each in self._unused())
            and time.monotonic() < deadline
        ):
            yield

    def _earlier(self, step: Step) -> Iterator[None]:
        """Yield until the steps that overlapped this one, and ended first, have been answered."""
        if step.use == "answered" and step.after < step.rank:
            deadline = time.monotonic() + _WAIT_SECONDS
            while (
                not self._undelivered.isdisjoint(range(step.after, step.rank)) and time.monotonic() < deadline
            ):
                yield
            yield  # Their callers get to act on them first.

    def _answer(self, step: Step, form: ResultCodec) -> Any:
        self._taken[step.kind] += 1
        self._undelivered.discard(step.rank)
        if step.ending == "raised":
            raise self._rebuilt(step.error)["exception"]
        return form.restore(self._rebuilt(step.output), self._items(step))

    def _items(self, step: Step) -> Iterator[Any]:
        yield from map(self._rebuilt, step.items)
        if step.error:
            raise self._rebuilt(step.error)["exception"]

    def _rebuilt(self, data: bytes) -> Any:
        try:
            return objects.rebuild(data)
        except Exception as error:
            self.failure = self.failure or error
            raise UnrecordedStep from None

    def _running(self, step: Step) -> Iterator[None]:
        """A step that never ended does not end now. Whoever gave up on it must give up again."""
        self._taken[step.kind] += 1
        is_the_end = self._trail.ending == "stopped" and not self._undelivered
        deadline = time.monotonic() + (0 if is_the_end else self._trail.seconds + _WAIT_SECONDS)
        while self.is_open and time.monotonic() < deadline:
            yield
        raise UnrecordedStep

    def call(
        self,
        kind: Kind,
        ask: Callable[[], StepRequest],
        run: Callable[[], Any],
        form: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        asked, step = self._take(kind, ask())
        if step is None:
            if asked.use == "optional":
                return run()
            for _ in self._left_behind():
                _pause(_SETTLE_SECONDS)
            self._refuse(asked)
        for _ in self._running(step) if step.ending == "stopped" else self._earlier(step):
            _pause(_SETTLE_SECONDS)
        return self._answer(step, form)

    async def acall(
        self,
        kind: Kind,
        ask: Callable[[], StepRequest],
        run: Callable[[], Awaitable[Any]],
        form: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        asked, step = self._take(kind, ask())
        if step is None:
            for _ in self._left_behind():
                await asyncio.sleep(_SETTLE_SECONDS)
            self._refuse(asked)
        await asyncio.sleep(0)  # Let its neighbours begin, as they did while it was under way.
        for _ in self._running(step) if step.ending == "stopped" else self._earlier(step):
            await asyncio.sleep(_SETTLE_SECONDS)
        return self._answer(step, form)

    def model(self, ask: Callable[[], StepRequest], run: Callable[[], Any]) -> Any:
        """Run a local model again, and compare what it was given and what it gave."""
        self._taken["model"] += 1
        if self._is_close is None:
            return run()
        asked, step = self._take("model", ask())
        if step is None:
            self._refuse(asked)
        result = run()
        if (output := model_value(result)) == step.output or step.gap:
            return result
        if step.output and self._is_close(payloads.decode(step.output), payloads.decode(output)):
            self.is_rounded = True
            return self._rebuilt(step.output)  # So that later steps ask what they asked before.
        self._differs("answer", step, _text(step, step.output or step.error), _text(step, output))
        return result

    def draw(self, kind: Kind, name: str, library: str, run: Callable[[], Any]) -> Any:
        """Draws past the recorded ones are made anew. If one matters, a later step or the answer differs."""
        if (name, library) not in self._draws:
            own = [] if library else self._waiting.get((kind, name), [])
            recorded = self._trail.draws.get(f"{name} {library}") or {
                each.branch: each.output for each in own
            }
            self._draws[name, library] = {
                branch: deque(payloads.decode(data)) for branch, data in recorded.items()
            }
            self._taken.update(each.kind for each in own)
        branches = self._draws[name, library]
        values = branches.get(current_branch()) or next(filter(None, branches.values()), None)
        return values.popleft() if values else run()

    def close(self) -> dict[str, Any]:
        """End the replay, and say how it went."""
        self.is_open = False
        # A generator may have taken steps after the last item that was read.
        is_cut = self._trail.ending == "stopped" and self._trail.yielded is not None
        if (
            self._is_close
            and not is_cut
            and (unused := [each for each in self._unused() if each.ending != "stopped"])
        ):
            self._differs("unasked", unused[0], _text(unused[0]), None)
        return {
            "difference": self.difference,
            "is_rounded": self.is_rounded,
            "steps": dict(self._taken),
        }
