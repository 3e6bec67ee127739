"""Read a trace's spans, whether MLflow, OpenTelemetry's `gen_ai` conventions or OpenInference wrote them."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tracebench.evidence.record import Span, SpanKind
from tracebench_mlflow.backends.interface import RawSpan

_INPUTS = (
    "mlflow.spanInputs",
    "gen_ai.input.messages",
    "gen_ai.tool.call.arguments",
    "gen_ai.prompt",
    "input.value",
)
_OUTPUTS = (
    "mlflow.spanOutputs",
    "gen_ai.output.messages",
    "gen_ai.tool.call.result",
    "gen_ai.completion",
    "output.value",
)
_KINDS: Mapping[str, SpanKind] = {
    **dict.fromkeys(("LLM", "CHAT_MODEL", "chat", "text_completion", "generate_content"), "model"),
    **dict.fromkeys(("RETRIEVER", "RERANKER", "EMBEDDING", "retrieval", "embeddings"), "retrieval"),
    **dict.fromkeys(("TOOL", "execute_tool"), "tool"),
    "MEMORY": "memory",
}
_SETTINGS = {
    *("temperature", "top_p", "top_k", "seed", "do_sample", "num_beams"),
    *("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
    *("response_format", "tool_choice", "reasoning_effort"),
}
"""These keys are always model settings. In a provider's own request, so is every key but those in `_CONTENT`."""
_CONTENT = ("messages", "input", "prompt", "contents", "system", "instructions")
_MESSAGE_EVENT = re.compile(r"gen_ai\.(\w+)\.message")
_LLAMA_BUILD = re.compile(r"b\d+-(?:[0-9a-f]{7,40}|unknown)")
_NUMBERED = re.compile(r"(\d+)\.(.+)")


def _decode(value: Any) -> Any:
    """Decode an attribute, which MLflow stores as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _as_dict(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


class SpanReader:
    """A reader of one raw span. Each attribute is decoded when it is first needed."""

    def __init__(self, span: RawSpan) -> None:
        self._span, self._raw = span, _as_dict(span.get("attributes"))
        self.id = span.get("span_id") or _as_dict(span.get("context")).get("span_id")
        self.parent = span.get("parent_span_id") or span.get("parent_id")
        self.began = _nanoseconds(span.get("start_time_unix_nano") or span.get("start_time"))
        self.ended = _nanoseconds(span.get("end_time_unix_nano") or span.get("end_time"))

    def first(self, *names: str) -> Any:
        """Return the first of these attributes that has a value."""
        for name in names:
            if name in self._raw and (value := _decode(self._raw[name])) is not None:
                return value
        return None

    @cached_property
    def types(self) -> list[str]:
        names = ("mlflow.spanType", "gen_ai.operation.name", "openinference.span.kind")
        return [str(self.first(name)) for name in names if name in self._raw]

    @cached_property
    def kind(self) -> SpanKind:
        if "gen_ai.data_source.id" in self._raw:
            return "retrieval"
        named: SpanKind = "model" if self.first("gen_ai.request.model", "gen_ai.response.model") else "span"
        return next((_KINDS[each] for each in self.types if each in _KINDS), named)

    @cached_property
    def request(self) -> Any:
        if (value := self.first(*_INPUTS)) is not None:
            return value
        events = ((_MESSAGE_EVENT.fullmatch(str(each.get("name"))), each) for each in self._events)
        messages = [{"role": role[1], **_as_dict(each.get("attributes"))} for role, each in events if role]
        return messages or self._numbered_messages("gen_ai.prompt.")

    @cached_property
    def output(self) -> Any:
        if (value := self.first(*_OUTPUTS)) is not None:
            return value
        choices = [each.get("attributes") for each in self._events if each.get("name") == "gen_ai.choice"]
        return choices or self._numbered_messages("gen_ai.completion.")

    @property
    def _events(self) -> list[Mapping[str, Any]]:
        events = self._span.get("events")
        return list(map(_as_dict, events)) if isinstance(events, list) else []

    def _with_prefix(self, prefix: str) -> dict[str, Any]:
        return {
            name[len(prefix) :]: _decode(each) for name, each in self._raw.items() if name.startswith(prefix)
        }

    def _numbered_messages(self, prefix: str) -> list[dict[str, Any]] | None:
        """Collect messages from attributes such as `gen_ai.prompt.0.content`."""
        messages: dict[str, dict[str, Any]] = {}
        for name, value in self._with_prefix(prefix).items():
            if match := _NUMBERED.fullmatch(name):
                messages.setdefault(match[1].zfill(9), {})[match[2]] = value
        return [messages[number] for number in sorted(messages)] or None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """A model call's own settings, wherever its library puts them."""
        inputs = _as_dict(self.request)
        is_whole_request = "model" in inputs and not inputs.keys().isdisjoint(_CONTENT)
        settings = {
            **{name: self.first(name) for name in sorted(_SETTINGS.intersection(self._raw))},
            "tools": self.first("mlflow.chat.tools", "gen_ai.tool.definitions"),
            **_as_dict(self.first("invocation_params") or _decode(self.first("llm.invocation_parameters"))),
            **{name: each for name, each in self._with_prefix("gen_ai.request.").items() if name != "model"},
            **{
                name: each
                for name, each in inputs.items()
                if (name not in _CONTENT if is_whole_request else name in _SETTINGS)
            },
        }
        return {name: each for name, each in settings.items() if each is not None}

    @property
    def model(self) -> str | None:
        """The model's name. The response's is preferred, since the request may use an alias."""
        name = (
            self.first("gen_ai.response.model")
            or _as_dict(self.output).get("model")
            or self.first("mlflow.llm.model", "gen_ai.request.model", "llm.model_name", "model")
            or _as_dict(self.request).get("model")
            or self.settings.get("model")
            or self.settings.get("model_name")
        )
        return name if isinstance(name, str) else None

    @property
    def llama_build(self) -> str | None:
        """llama.cpp's build, if llama.cpp answered the call."""
        build = _LLAMA_BUILD.fullmatch(str(_as_dict(self.output).get("system_fingerprint")))
        return build[0] if build else None

    @property
    def has_messages(self) -> bool:
        """Whether the span holds the messages sent to the model, and not only a calling function's arguments."""
        request = self.request
        if isinstance(request, dict):
            return bool(request.get("messages") or ("model" in request and any(map(request.get, _CONTENT))))
        is_standard = any(name == "invocation_params" or name.startswith("gen_ai.") for name in self._raw)
        return bool((request and is_standard) or self.first("gen_ai.system_instructions"))

    def as_span(self, parent: int, extra_details: Mapping[str, object]) -> Span:
        status = _as_dict(self._span.get("status"))
        has_failed = str(status.get("code") or self._span.get("status_code")).endswith("ERROR")
        payload_keys = {
            next((name for name in names if name in self._raw), "") for names in (_INPUTS, _OUTPUTS)
        }
        details = {
            "began_ns": self.began,
            "ended_ns": self.ended,
            "attributes": {
                name: _decode(each) for name, each in self._raw.items() if name not in payload_keys
            },
            "events": self._events,
            "links": self._span.get("links"),
            **extra_details,
        }
        return Span(
            self.kind,
            str(self._span.get("name")),
            parent,
            self.request,
            self.output,
            {"message": status.get("message") or self._span.get("status_message")} if has_failed else None,
            self.settings if self.kind == "model" else {},
            {name: each for name, each in details.items() if each},
        )


def _nanoseconds(value: object) -> int:
    return int(value) if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()) else 0


def in_order(raw: Sequence[RawSpan]) -> list[SpanReader]:
    """Sort spans with the root first, and then by start time."""
    return sorted(map(SpanReader, raw), key=lambda span: (bool(span.parent), span.began))


def as_tree(spans: Sequence[SpanReader], tags: Mapping[str, str]) -> list[Span]:
    """Convert spans to core's form. The trace's `tags` are stored with the first."""
    numbers = {str(span.id): number for number, span in enumerate(spans, 1)}
    return [
        span.as_span(numbers.get(str(span.parent), 0) if span.parent else 0, {} if at else {"tags": tags})
        for at, span in enumerate(spans)
    ]
