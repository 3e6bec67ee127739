"""The answer in an OpenAI-compatible reply. Ids, times, token counts and the way that it was streamed are no part of it."""

import base64
import json
import math
from array import array
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

_TEXTS = ("content", "reasoning_content", "reasoning", "refusal", "text")
_LOG_PROBABILITY_TOLERANCE = 0.05
_EMBEDDING_TOLERANCE = 1e-3


class Answer(NamedTuple):
    """What a model said. `texts` are by choice and field, such as `0 content` or `0 tool 1 arguments`."""

    texts: dict[str, str]
    numbers: list[float]
    """Its embeddings, or its log-probabilities."""
    is_whole: bool
    """False for a stream that was not read to its end."""
    cached: int | None = None
    """How many of the prompt's tokens llama.cpp had in its cache."""
    is_abridged: bool = False
    """Whether some of its fields may not have been recorded."""

    @property
    def tolerance(self) -> float:
        return _LOG_PROBABILITY_TOLERANCE if self.texts else _EMBEDDING_TOLERANCE

    def shown(self) -> str:
        return json.dumps(list(self.texts.values()), ensure_ascii=False)


def _events(body: str) -> Iterator[Any]:
    """A stream's events. Its last line is left out, since it is empty or was cut."""
    for line in body.split("\n")[:-1]:
        if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
            yield json.loads(data)


def answer_in(reply: Any) -> Answer:
    """`reply` is a response's body, or its JSON. Raises one of `servers.FAILURES` if it holds no answer."""
    is_stream = isinstance(reply, str) and not reply.lstrip().startswith(("{", "["))
    events = list(_events(reply)) if is_stream else [json.loads(reply) if isinstance(reply, str) else reply]
    texts: dict[str, str] = {}
    numbers: dict[int, list[float]] = {}
    unfinished: set[int] = set()
    cached = None
    for event in events:
        cached = event["timings"].get("cache_n") if "timings" in event else cached
        if "error" in event:
            raise ValueError("it holds an error")
        # llama.cpp's own endpoints give one choice, or a list of them, with nothing around it.
        for each in event if isinstance(event, list) else event.get("choices", event.get("data", [event])):
            if (at := each.get("index", 0)) not in numbers:
                unfinished.add(at)
            numbers.setdefault(at, []).extend(_numbers(each))
            for name, text in _texts(each):
                if text:
                    texts[f"{at} {name}"] = texts.get(f"{at} {name}", "") + text
            if f"{at} stopped by" in texts:
                unfinished.discard(at)
    answer = Answer(
        dict(sorted(texts.items())),
        [each for at in sorted(numbers) for each in numbers[at]],
        not (is_stream and unfinished),
        cached,
    )
    if not (answer.texts or answer.numbers):
        raise ValueError("it holds no answer")
    return answer


def _texts(choice: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    message = choice.get("message") or choice.get("delta") or choice
    yield from ((name, message.get(name)) for name in _TEXTS)
    calls = message.get("tool_calls") or [{"function": message.get("function_call")}]
    for at, call in enumerate(calls):
        for name in ("name", "arguments"):
            yield f"tool {call.get('index', at)} {name}", (call.get("function") or {}).get(name)
    yield "stopped by", choice.get("finish_reason") or choice.get("stop_type")


def _numbers(choice: dict[str, Any]) -> Iterator[float]:
    if isinstance(embedding := choice.get("embedding"), str):
        return iter(array("f", base64.b64decode(embedding)))
    return _floats([embedding, choice.get("logprobs"), choice.get("completion_probabilities")])


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, dict):
        value = [each for name, each in value.items() if name not in ("id", "bytes", "text_offset")]
    if isinstance(value, list):
        for each in value:
            yield from _floats(each)
    elif isinstance(value, int | float):
        yield value


def likeness(recorded: Answer, new: Answer) -> Literal["same", "close", "other texts", "other numbers"]:
    texts, numbers = new.texts, new.numbers
    if recorded.is_abridged:
        texts = {name: texts.get(name, "") for name in recorded.texts}
        numbers = numbers if recorded.numbers else []
    if not recorded.is_whole:
        texts = {name: texts.get(name, "")[: len(text)] for name, text in recorded.texts.items()}
        numbers = numbers[: len(recorded.numbers)]
    if texts != recorded.texts:
        return "other texts"
    if numbers == recorded.numbers:
        return "same"
    is_close = len(numbers) == len(recorded.numbers) and all(
        math.isclose(*pair, abs_tol=recorded.tolerance)
        for pair in zip(numbers, recorded.numbers, strict=True)
    )
    return "close" if is_close else "other numbers"
