"""`replay --server`: sends a run's model calls to a server again, and compares its answers.

This process asks, and not the clean room's worker. So the user's code reaches no address, and never sees the key.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, get_args
from urllib.parse import urlsplit

from tracebench.capsule.format.verdicts import AskedServer, Outcome, Reason
from tracebench.capsule.read.contents import Segment
from tracebench.errors import BadInput, Unreachable
from tracebench.evidence.sampling import CACHED, UNSEEDED, is_unseeded
from tracebench.process import known_secrets
from tracebench.replay import prompt_cache
from tracebench.replay.answers import answer_in, likeness
from tracebench.replay.interface import Result
from tracebench.replay.model_calls import ModelCall, model_calls
from tracebench.replay.progress import Replayed
from tracebench.steps import servers
from tracebench.store.blobs import digest_of_stream
from tracebench.text.safe_text import MASK, shorten, where_they_differ

_KEY = "TRACEBENCH_SERVER_KEY"
_GREETING_SECONDS, _ANSWER_SECONDS = 10, 600
_RESTORED = "some calls gave their answer only once the server's prompt cache was put back as it had been"
_NO_CALL = (
    "--server has nothing to ask: no chosen decision holds an answered call for a chat completion, a completion or "
    "embeddings"
)


def _rank(result: Result) -> int:
    return get_args(Outcome).index(result.outcome)


def _at(call: ModelCall, outcome: Outcome, code: Reason, why: str, **more: Any) -> Result:
    step = {"number": call.step.number, "kind": call.step.kind, "name": call.step.name}
    return Result(outcome, f"step {call.step.number}: {why}", code=code, step=step, **more)


@cache
def _digest(file: servers.ServedFile) -> str | None:
    with suppress(OSError):
        if file.stamp:
            with open(file.path, "rb") as stream:
                return digest_of_stream(stream)
    return None


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url := url.strip())
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not url.isprintable() or " " in url:
        raise BadInput("--server takes an address such as http://127.0.0.1:8080")
    if "@" in parts.netloc or parts.query:
        raise BadInput(f"--server takes no login and no query: put its key in {_KEY}")
    return servers.root_of(url)


class ServerReplay:
    """One server, and how its answers compare with the recorded ones."""

    def __init__(self, url: str) -> None:
        self._root, key = _checked(url), os.environ.get(_KEY, "").strip()
        known_secrets.remember(key)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._is_llama, self._calls = False, 0
        self._facts: dict[str | None, dict[str, Any]] = {}
        self._results: dict[tuple[str, int], tuple[Result, bool]] = {}
        """For each decision: the worst of its calls' results, and whether it was nothing but one call."""

    def summary(self) -> AskedServer:
        build = next((each["build"] for each in self._facts.values() if each), None)
        return AskedServer(address=self._root, build=build, calls=self._calls)

    def ask(
        self, wanted: Sequence[tuple[Segment, Sequence[int]]], advance: Callable[[int, int], None]
    ) -> list[Sequence[int]]:
        """Ask again, and return for each segment the positions of the decisions that this concerns."""
        sources: dict[str, ModelCall] = {}
        counts = Counter[str]()
        for segment, positions in wanted:
            for _, calls in model_calls(segment, positions):
                sources.update((each.source, each) for each in calls)
                counts.update(each.source for each in calls)
        if not sources:
            raise BadInput(_NO_CALL)
        chosen, done = self._stands_for(sources), 0
        concerned: list[Sequence[int]] = []
        for segment, positions in wanted:
            concerned.append(found := [])
            latest: dict[int, tuple[ModelCall, Result]] = {}
            for position, calls in model_calls(segment, positions):
                if mine := [each for each in calls if each.source in chosen]:
                    # The rows of a batch may share a call, which is then asked once.
                    fresh = [each for each in mine if id(each) not in latest]
                    latest = {id(each): latest.get(id(each)) or (each, self._compare(each)) for each in mine}
                    result = max((each for _, each in latest.values()), key=_rank)
                    differences = (line for each in mine for line in self._differences(each))
                    notes = [note for _, each in latest.values() for note in each.notes]
                    notes += (
                        f"the calls of {each.source} were not asked again"
                        for each in calls
                        if each not in mine
                    )
                    asked = sum(each.step.use == "answered" for each in fresh)
                    result = replace(
                        result, differences=tuple(differences), notes=tuple(notes), steps={"http": asked}
                    )
                    self._results[segment.digest, position] = result, mine[0].is_all
                    found.append(position)
                    advance(done := done + len(mine), sum(counts[each] for each in chosen))
        return concerned

    def _stands_for(self, sources: Mapping[str, ModelCall]) -> set[str]:
        """Which of the recorded servers this one replaces."""
        headers, _, body = self._fetch("/v1/models", _GREETING_SECONDS)
        self._is_llama, served = servers.is_llama(headers), []
        with suppress(*servers.FAILURES):
            served = [each["id"] for each in json.loads(body)["data"]]
        named = {source for source, call in sources.items() if any(each in served for each in call.names)}
        if known := named or sources.keys() & {urlsplit(self._root).netloc}:
            return known
        for others in (set(sources), {source for source, call in sources.items() if call.server}):
            if len(others) == 1:
                return others
        raise BadInput(
            f"these decisions called {', '.join(sorted(sources))}, and nothing says which of them {self._root} "
            "replaces: serve the model at its recorded address, or under its recorded name"
        )

    def _fetch(self, path: str, seconds: float, body: object = None) -> tuple[dict[str, str], int, bytes]:
        try:
            response, data = servers.fetch(self._root + path, self._headers, seconds, body)
        except servers.FAILURES as error:
            why = known_secrets.masked(str(error)) if isinstance(error, OSError) else type(error).__name__
            raise Unreachable(f"the server {self._root} did not answer: {why}") from None
        if response.status in (401, 403):
            raise Unreachable(f"the server {self._root} refused the request: put its key in {_KEY}")
        if response.status in (429, 502, 503, 504):
            raise Unreachable(f"the server {self._root} is not ready: it answered HTTP {response.status}")
        return dict(response.headers), response.status, data

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        return json.loads(self._fetch(path, _ANSWER_SECONDS, body)[2])

    def _compare(self, call: ModelCall) -> Result:
        is_text = "embedding" not in call.path
        if is_text and is_unseeded(call.request, call.server.get("settings", {})):
            return _at(call, "not_replayable", Reason.UNSEEDED, UNSEEDED)
        self._calls += 1
        result = self._try(call, call.request)
        if result.outcome != "exact" and self._is_llama and is_text:
            with suppress(*servers.FAILURES):
                again = self._try(call, prompt_cache.restored(call, self._post))
                result = min(result, replace(again, notes=(*again.notes, _RESTORED)), key=_rank)
        if result.outcome != "diverged":
            return result
        if MASK in json.dumps([call.request, call.answer.texts]):
            why = "the server's answer differs, but a secret may have been masked in what was recorded"
            return _at(call, "not_replayable", Reason.PAYLOAD_NOT_KEPT, why)
        is_cached = is_text and call.answer.cached != 0 and call.request.get("cache_prompt") is not False
        if is_cached and self._is_the_recorded_one(call):
            return _at(
                call,
                "not_replayable",
                Reason.PARTIAL_BATCH,
                f"the same weights gave another answer. {CACHED}",
            )
        return replace(result, notes=(CACHED,) if is_cached and self._is_llama else ())

    def _is_the_recorded_one(self, call: ModelCall) -> bool:
        """Whether this is the very process that answered, or one like it that has the bound weights."""
        now = self._described(call)
        if not (call.server and now) or any(self._differences(call)):
            return False
        if now["process"] and now["process"] == call.server["process"]:
            return True
        return bool(call.server["bound"]) and all(
            _digest(each) in call.server["bound"] for each in now["files"]
        )

    def _try(self, call: ModelCall, request: dict[str, Any]) -> Result:
        _, status, body = self._fetch(call.path, _ANSWER_SECONDS, request)
        text, recorded, answer = body.decode(errors="replace"), call.answer, None
        with suppress(*servers.FAILURES):
            answer = answer_in(text) if status == 200 else None
        if not (answer and answer.is_whole):
            why = f"the server gave no whole answer (HTTP {status})"
            private = shorten(known_secrets.masked(text), 200)
            return _at(call, "not_replayable", Reason.OTHER_RUNTIME, why, private=private)
        match likeness(recorded, answer):
            case "same":
                return Result("exact")
            case "close":
                note = (
                    f"the server's numbers were compared within {recorded.tolerance:g}; texts had to be equal"
                )
                why = "the server's numbers differ by rounding"
                return _at(call, "within_tolerance", Reason.ROUNDING, why, notes=(note,))
            case "other texts":
                candidates = where_they_differ(recorded.shown(), answer.shown())
            case "other numbers":
                candidates = where_they_differ(str(recorded.numbers), str(answer.numbers))
        return _at(
            call, "diverged", Reason.STEP_DIFFERS, "the server gave another answer", candidates=candidates
        )

    def _described(self, call: ModelCall) -> dict[str, Any]:
        """What the server says of itself, with its `files`. Empty unless it is llama.cpp."""
        model = name if isinstance(name := call.request.get("model"), str) else None
        if model not in self._facts:
            self._facts[model] = {}
            with suppress(*servers.FAILURES):
                if self._is_llama:
                    server = servers.describe(self._root, self._headers, model)
                    self._facts[model] = {**json.loads(server.facts), "files": server.files}
        return self._facts[model]

    def _differences(self, call: ModelCall) -> Iterator[str]:
        then, now = call.server, self._described(call)
        if not (then and now):
            if then:
                yield f"the server was llama.cpp {then['build']}, and this one does not tell its build"
            elif now:
                yield f"the server is llama.cpp {now['build']}, and the recorded one's build is not known"
            return
        for name in ("build", "model", "adapters", "slots", "context"):
            if then[name] != now[name]:
                yield f"the server's {name} was {then[name]}, and is {now[name]}"
        for name in ("shape", "chat_template"):
            if then[name] != now[name]:
                yield f"the server's model has another {name.replace('_', ' ')}"
        for name, value in then["settings"].items():
            if call.request.get(name) is None and now["settings"].get(name, value) != value:
                yield f"the server's default {name} was {value}, and is {now['settings'][name]}"

    def joined(self, replayed: Replayed) -> Replayed:
        """A decision's result, given how its code replayed with the recorded answers."""
        (asked, is_all), own = self._results[replayed[:2]], replayed.result
        result = asked if is_all else max(asked, own, key=_rank)
        if result is own and own.outcome == "not_replayable" and asked.outcome == "exact":
            result = replace(own, reason=f"the server gave the same answers, but {own.reason}")
        return replayed._replace(
            result=replace(
                result,
                differences=(*own.differences, *asked.differences),
                notes=(*own.notes, *asked.notes),
                isolation=own.isolation,
                # A batch's first row counts the steps of all, so another row's count can be negative.
                steps={**own.steps, "http": own.steps.get("http", 0) - asked.steps["http"]},
            )
        )
