"""`replay --server`: sends a run's model calls to a server again, and compares its answers.

This process sends the requests, so the user's code in the clean room needs no network and never sees the API key.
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
from tracebench.evidence.sampling import UNSEEDED, is_unseeded
from tracebench.process import known_secrets
from tracebench.replay.answers import compare_answers, parse_answer
from tracebench.replay.interface import Result
from tracebench.replay.model_calls import ModelCall, model_calls
from tracebench.replay.progress import Replayed
from tracebench.steps.servers import SERVER_ERRORS, ModelServer, ServedFile, server_adapters
from tracebench.store.blobs import digest_of_stream
from tracebench.text.safe_text import MASK, shorten, where_they_differ

_KEY_VARIABLE = "TRACEBENCH_SERVER_KEY"
_GREETING_SECONDS, _ANSWER_SECONDS = 10, 600
_RESTORED = "some calls gave the recorded answer only after the server's prompt cache was restored"
_NO_CALL = "--server has nothing to send: no chosen decision made a successful completion or embeddings call"


def _severity(result: Result) -> int:
    return get_args(Outcome).index(result.outcome)


def _step_result(call: ModelCall, outcome: Outcome, code: Reason, why: str, **more: Any) -> Result:
    step = {"number": call.step.number, "kind": call.step.kind, "name": call.step.name}
    return Result(outcome, f"step {call.step.number}: {why}", code=code, step=step, **more)


@cache
def _digest(file: ServedFile) -> str | None:
    with suppress(OSError):
        if file.signature:
            with open(file.path, "rb") as stream:
                return digest_of_stream(stream)
    return None


def _validated_root(url: str) -> str:
    try:
        parts = urlsplit(url := url.strip())
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not url.isprintable() or " " in url:
        raise BadInput("--server takes an address such as http://127.0.0.1:8080")
    if "@" in parts.netloc or parts.query:
        raise BadInput(f"--server takes no login and no query: put its key in {_KEY_VARIABLE}")
    return min((adapter.root_of(url) for adapter in server_adapters()), key=len)


class ServerReplay:
    """Sends recorded model calls to one server, and compares its answers with the recorded ones."""

    def __init__(self, url: str) -> None:
        self._root, key = _validated_root(url), os.environ.get(_KEY_VARIABLE, "").strip()
        known_secrets.remember(key)
        self._server = ModelServer(self._root, {"Authorization": f"Bearer {key}"} if key else {})
        self._calls = 0
        self._facts: dict[str | None, dict[str, Any]] = {}
        self._results: dict[tuple[str, int], tuple[Result, bool]] = {}
        """For each decision: the worst of its calls' results, and whether the decision was just one call."""

    def summary(self) -> AskedServer:
        build = next((each["build"] for each in self._facts.values() if each), None)
        return AskedServer(address=self._root, build=build, calls=self._calls)

    def resend(
        self, wanted: Sequence[tuple[Segment, Sequence[int]]], advance: Callable[[int, int], None]
    ) -> list[Sequence[int]]:
        """Send the calls, and return for each segment the positions of the decisions that made them."""
        sources: dict[str, ModelCall] = {}
        counts = Counter[str]()
        for segment, positions in wanted:
            for _, calls in model_calls(segment, positions):
                sources.update((each.source, each) for each in calls)
                counts.update(each.source for each in calls)
        if not sources:
            raise BadInput(_NO_CALL)
        chosen, done = self._replaced_sources(sources), 0
        covered: list[Sequence[int]] = []
        for segment, positions in wanted:
            covered.append(found := [])
            latest: dict[int, tuple[ModelCall, Result]] = {}
            for position, calls in model_calls(segment, positions):
                if resent := [each for each in calls if each.source in chosen]:
                    # The rows of a batch may share a call, which is then asked once.
                    fresh = [each for each in resent if id(each) not in latest]
                    latest = {
                        id(each): latest.get(id(each)) or (each, self._compare(each)) for each in resent
                    }
                    result = max((each for _, each in latest.values()), key=_severity)
                    differences = (line for each in resent for line in self._differences(each))
                    notes = [note for _, each in latest.values() for note in each.notes]
                    skipped = (each.source for each in calls if each not in resent)
                    notes += (f"the calls to {source} were not sent again" for source in skipped)
                    asked = sum(each.step.use == "answered" for each in fresh)
                    result = replace(
                        result, differences=tuple(differences), notes=tuple(notes), steps={"http": asked}
                    )
                    self._results[segment.digest, position] = result, resent[0].is_whole_decision
                    found.append(position)
                    advance(done := done + len(resent), sum(counts[each] for each in chosen))
        return covered

    def _replaced_sources(self, sources: Mapping[str, ModelCall]) -> set[str]:
        """Identify the server's program, and return the recorded servers that this one replaces."""
        headers, _, body = self._fetch("/v1/models", _GREETING_SECONDS)
        adapter = next((each for each in server_adapters() if each.recognises(headers)), ModelServer)
        self._server, served = adapter(self._root, self._server.headers), []
        with suppress(*SERVER_ERRORS):
            served = [each["id"] for each in json.loads(body)["data"]]
        named = {source for source, call in sources.items() if any(each in served for each in call.names)}
        if known := named or sources.keys() & {self._server.address}:
            return known
        for others in (set(sources), {source for source, call in sources.items() if call.server}):
            if len(others) == 1:
                return others
        raise BadInput(
            f"these decisions called {', '.join(sorted(sources))}, and it is unclear which of them {self._root} "
            "replaces: serve the model at its recorded address, or under its recorded name"
        )

    def _fetch(self, path: str, seconds: float, body: object = None) -> tuple[dict[str, str], int, bytes]:
        try:
            response, data = self._server.fetch(path, seconds, body)
        except SERVER_ERRORS as error:
            why = known_secrets.masked(str(error)) if isinstance(error, OSError) else type(error).__name__
            raise Unreachable(f"the server {self._root} did not answer: {why}") from None
        if response.status in (401, 403):
            raise Unreachable(f"the server {self._root} refused the request: put its key in {_KEY_VARIABLE}")
        if response.status in (429, 502, 503, 504):
            raise Unreachable(f"the server {self._root} is not ready: it answered HTTP {response.status}")
        return dict(response.headers), response.status, data

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        return json.loads(self._fetch(path, _ANSWER_SECONDS, body)[2])

    def _compare(self, call: ModelCall) -> Result:
        is_text = "embedding" not in call.path
        if is_text and is_unseeded(call.request, call.server.get("settings", {})):
            return _step_result(call, "not_replayable", Reason.UNSEEDED, UNSEEDED)
        self._calls += 1
        result = self._send(call, call.request)
        cached_tokens = call.answer.cached_tokens
        if result.outcome != "exact" and is_text:
            with suppress(*SERVER_ERRORS):
                if request := self._server.restore_prompt_cache(call.request, cached_tokens or 0, self._post):
                    retry = self._send(call, request)
                    result = min(result, replace(retry, notes=(*retry.notes, _RESTORED)), key=_severity)
        if result.outcome != "diverged":
            return result
        if MASK in json.dumps([call.request, call.answer.texts]):
            why = "the server's answer differs, but a secret may have been masked in the recorded call"
            return _step_result(call, "not_replayable", Reason.PAYLOAD_NOT_KEPT, why)
        warning = self._server.cache_warning(call.request, cached_tokens) if is_text else None
        if warning and self._is_recorded_server(call):
            why = f"the same weights gave a different answer. {warning}"
            return _step_result(call, "not_replayable", Reason.PARTIAL_BATCH, why)
        return replace(result, notes=(warning,) if warning else ())

    def _is_recorded_server(self, call: ModelCall) -> bool:
        """Return whether this is the recorded server process, or has the same settings and the bound weights."""
        current = self._current_facts(call)
        if not (call.server and current) or any(self._differences(call)):
            return False
        if current["process"] and current["process"] == call.server["process"]:
            return True
        bound = call.server["bound"]
        return bool(bound) and all(_digest(each) in bound for each in current["files"])

    def _send(self, call: ModelCall, request: dict[str, Any]) -> Result:
        _, status, body = self._fetch(call.path, _ANSWER_SECONDS, request)
        text, recorded, answer = body.decode(errors="replace"), call.answer, None
        with suppress(*SERVER_ERRORS):
            answer = parse_answer(text) if status == 200 else None
        if not (answer and answer.is_complete):
            why = f"the server gave no complete answer (HTTP {status})"
            private = shorten(known_secrets.masked(text), 200)
            return _step_result(call, "not_replayable", Reason.OTHER_RUNTIME, why, private=private)
        match compare_answers(recorded, answer):
            case "same":
                return Result("exact")
            case "close":
                note = f"the server's numbers were compared within {recorded.tolerance:g}, and texts exactly"
                why = "the server's numbers differ by rounding"
                return _step_result(call, "within_tolerance", Reason.ROUNDING, why, notes=(note,))
            case "other texts":
                candidates = where_they_differ(recorded.texts_as_json(), answer.texts_as_json())
            case "other numbers":
                candidates = where_they_differ(str(recorded.numbers), str(answer.numbers))
        why = "the server gave a different answer"
        return _step_result(call, "diverged", Reason.STEP_DIFFERS, why, candidates=candidates)

    def _current_facts(self, call: ModelCall) -> dict[str, Any]:
        """Return the server's build and settings, with its `files`. Empty if it does not report them."""
        model = name if isinstance(name := call.request.get("model"), str) else None
        if model not in self._facts:
            self._facts[model] = {}
            with suppress(*SERVER_ERRORS):
                if (server := self._server.describe(model)).facts:
                    self._facts[model] = {**json.loads(server.facts), "files": server.files}
        return self._facts[model]

    def _differences(self, call: ModelCall) -> Iterator[str]:
        recorded, current = call.server, self._current_facts(call)
        if not (recorded and current):
            if recorded:
                yield f"the recorded server's build was {recorded['build']}, and this server does not report one"
            elif current:
                yield f"the server's build is {current['build']}, and the recorded server's build is unknown"
            return
        for name in ("build", "model", "adapters", "slots", "context"):
            if recorded[name] != current[name]:
                yield f"the server's {name} was {recorded[name]}, and is {current[name]}"
        for name in ("shape", "chat_template"):
            if recorded[name] != current[name]:
                yield f"the server's model has a different {name.replace('_', ' ')}"
        for name, value in recorded["settings"].items():
            if call.request.get(name) is None and current["settings"].get(name, value) != value:
                yield f"the server's default {name} was {value}, and is {current['settings'][name]}"

    def merge(self, replayed: Replayed) -> Replayed:
        """Combine the result of replaying a decision's code with the results of its resent calls."""
        (asked, is_whole_decision), code_result = self._results[replayed[:2]], replayed.result
        result = asked if is_whole_decision else max(asked, code_result, key=_severity)
        if result is code_result and code_result.outcome == "not_replayable" and asked.outcome == "exact":
            result = replace(
                code_result, reason=f"the server gave the same answers, but {code_result.reason}"
            )
        return replayed._replace(
            result=replace(
                result,
                differences=(*code_result.differences, *asked.differences),
                notes=(*code_result.notes, *asked.notes),
                isolation=code_result.isolation,
                # A batch's first row counts the steps of all, so another row's count can be negative.
                steps={**code_result.steps, "http": code_result.steps.get("http", 0) - asked.steps["http"]},
            )
        )
