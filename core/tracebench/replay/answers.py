"""Extracts a model's answer from an OpenAI-compatible reply, and compares two answers.

Ids, times, token counts and the boundaries of streamed chunks are ignored.
"""

import base64
import json
import math
from array import array
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from tracebench.steps.servers import server_adapters

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal", "text")
_LOG_PROBABILITY_TOLERANCE = 0.05
_EMBEDDING_TOLERANCE = 1e-3


class Answer(NamedTuple):
    """A model's answer. `texts` are keyed by choice and field, such as `0 content` or `0 tool 1 arguments`."""

    texts: dict[str, str]
    numbers: list[float]
    """Its embeddings, or its log-probabilities."""
    is_complete: bool
    """False for a stream that was not read to its end."""
    cached_tokens: int | None = None
    """How many of the prompt's tokens the server had in its cache."""
    is_abridged: bool = False
    """Whether some of its fields may not have been recorded."""

    @property
    def tolerance(self) -> float:
        return _LOG_PROBABILITY_TOLERANCE if self.texts else _EMBEDDING_TOLERANCE

    def texts_as_json(self) -> str:
        return json.dumps(list(self.texts.values()), ensure_ascii=False)


def _events(body: str) -> Iterator[Any]:
    """Yield a stream's events. Skip its last line, which is empty or was cut off."""
    for line in body.split("\n")[:-1]:
        if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
            yield json.loads(data)


def parse_answer(reply: Any) -> Answer:
    """Parse a response's body, or its JSON. Raise one of `SERVER_ERRORS` if it holds no answer."""
    is_stream = isinstance(reply, str) and not reply.lstrip().startswith(("{", "["))
    events = list(_events(reply)) if is_stream else [json.loads(reply) if isinstance(reply, str) else reply]
    texts: dict[str, str] = {}
    numbers: dict[int, list[float]] = {}
    unfinished: set[int] = set()
    cached = None
    for event in events:
        if "error" in event:
            raise ValueError("the reply holds an error")
        for adapter in server_adapters():  # A recording does not say which program answered.
            event = adapter.to_openai_event(event)
        cached = event.get("cached_tokens", cached)
        for each in event.get("choices", event.get("data", ())):
            if (index := each.get("index", 0)) not in numbers:
                unfinished.add(index)
            numbers.setdefault(index, []).extend(_numbers(each))
            for name, text in _texts(each):
                if text:
                    texts[f"{index} {name}"] = texts.get(f"{index} {name}", "") + text
            if f"{index} stopped by" in texts:
                unfinished.discard(index)
    all_numbers = [each for index in sorted(numbers) for each in numbers[index]]
    if not (texts or all_numbers):
        raise ValueError("the reply holds no answer")
    return Answer(dict(sorted(texts.items())), all_numbers, not (is_stream and unfinished), cached)


def _texts(choice: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    message = choice.get("message") or choice.get("delta") or choice
    yield from ((name, message.get(name)) for name in _TEXT_FIELDS)
    calls = message.get("tool_calls") or [{"function": message.get("function_call")}]
    for index, call in enumerate(calls):
        for name in ("name", "arguments"):
            yield f"tool {call.get('index', index)} {name}", (call.get("function") or {}).get(name)
    yield "stopped by", choice.get("finish_reason")


def _numbers(choice: dict[str, Any]) -> Iterator[float]:
    if isinstance(embedding := choice.get("embedding"), str):
        return iter(array("f", base64.b64decode(embedding)))
    return _floats([embedding, choice.get("logprobs")])


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, dict):
        value = [each for name, each in value.items() if name not in ("id", "bytes", "text_offset")]
    if isinstance(value, list):
        for each in value:
            yield from _floats(each)
    elif isinstance(value, int | float):
        yield value


def compare_answers(
    recorded: Answer, new: Answer
) -> Literal["same", "close", "other texts", "other numbers"]:
    texts, numbers = new.texts, new.numbers
    if recorded.is_abridged:
        texts = {name: texts.get(name, "") for name in recorded.texts}
        numbers = numbers if recorded.numbers else []
    if not recorded.is_complete:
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
