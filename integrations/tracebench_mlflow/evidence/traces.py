"""Each trace is a decision. Its spans show the payloads, the models called and any retrieval."""

import json
from collections.abc import Mapping
from typing import Any

from tracebench.adapter import (
    PAYLOADS,
    Component,
    Decision,
    Evidence,
    Signal,
    State,
    TraceBenchError,
    mask_secrets,
    shorten,
)
from tracebench.adapter.evidence import Findings, values
from tracebench_mlflow.backends.interface import Backend, Span, Trace
from tracebench_mlflow.evidence.models import label_aside
from tracebench_mlflow.evidence.registry import Lookups

_SPAN_FILE_LIMIT = 512 << 20
_PAYLOAD_KEYS = {
    Component.REQUEST: ("mlflow.spanInputs", "gen_ai.input.messages", "gen_ai.prompt"),
    Component.OUTPUT: ("mlflow.spanOutputs", "gen_ai.output.messages", "gen_ai.completion"),
}
_SETTINGS = ("temperature", "top_p", "top_k", "max_tokens", "max_new_tokens", "max_completion_tokens")
_HOSTED_PROVIDERS = (
    "openai",
    "anthropic",
    "azure",
    "aws",
    "bedrock",
    "gcp",
    "gemini",
    "cohere",
    "mistral",
    "groq",
)
_UNNAMED = Evidence(State.MISSING, "a span calls a model that it does not name")


class _Attributes:
    """A span's attributes, decoded from the JSON text in which MLflow keeps them."""

    def __init__(self, span: Span) -> None:
        attributes = span.get("attributes")
        self._raw: Mapping[str, Any] = attributes if isinstance(attributes, dict) else {}

    def first(self, *names: str) -> Any:
        for name in names:
            value = self._raw.get(name)
            try:
                value = json.loads(value) if isinstance(value, str) else value
            except (ValueError, RecursionError):
                return value
            if value is not None:
                return value
        return None

    def fields(self, name: str) -> Mapping[str, Any]:
        value = self.first(name)
        return value if isinstance(value, dict) else {}


def trace_decision(trace: Trace, run: Findings, backend: Backend, lookups: Lookups) -> Decision:
    own = Findings()
    if model_id := trace.metadata.get("mlflow.modelId"):
        own.absorb(label_aside(lookups.uri(Component.MODEL, f"models:/{model_id}", "the trace")))
    if prompts := lookups.linked_prompts(trace.tags, "the trace"):
        own.default(Component.PROMPT, *prompts)
    payloads: dict[Component, object] = {}
    spans = _spans(trace, backend)
    if isinstance(spans, Evidence):
        for component in PAYLOADS:
            own.default(component, spans)
        if spans.state is State.UNKNOWN:
            for component in (Component.MODEL, Component.PROMPT, Component.CONFIG, Component.SEED):
                own.hint(component, spans)
    else:
        for span in spans:
            _read_span(span, own, lookups)
        _ask_for_unnamed_model(own, run)
        root = next((span for span in spans if not (span.get("parent_span_id") or span.get("parent_id"))), {})
        for component, keys in _PAYLOAD_KEYS.items():
            payloads[component] = value = _Attributes(root).first(*keys)
            if value is None or (component is Component.REQUEST and value == {}):
                own.default(component, Evidence(State.MISSING, "not on the trace's root span"))
            else:
                own.default(component, values.payload(value, "the trace's root span"))
    request, output = (payloads.get(component) for component in PAYLOADS)
    subject = trace.metadata.get("mlflow.trace.user")
    return Decision(trace.time, run.needs(own), trace.id, request, output, frozenset(own.signals), subject)


def _ask_for_unnamed_model(own: Findings, run: Findings) -> None:
    """Require another model if a span calls an unnamed one and the run has only classifiers.

    Any other kind of model in the run may be the one that the span called.
    """
    signals = run.signals | own.signals
    only_classifies = Signal.OPAQUE_MODEL not in signals and signals & {
        Signal.TABULAR_MODEL,
        Signal.CLASSIFIER_MODEL,
    }
    if only_classifies and _UNNAMED in own.hints.get(Component.MODEL, ()):
        own.need(Component.MODEL, *run.defaults.get(Component.MODEL, [_UNNAMED]))


def _spans(trace: Trace, backend: Backend) -> list[Span] | Evidence:
    if trace.unreadable:
        return Evidence(State.UNKNOWN, trace.unreadable)
    spans = trace.spans
    if spans is None:
        try:
            files = backend.files(trace.tags["mlflow.artifactLocation"])
            spans = [dict(span) for span in json.loads(files.read("traces.json", _SPAN_FILE_LIMIT))["spans"]]
        except TraceBenchError as error:
            return Evidence(State.UNKNOWN, f"the trace's span file: {str(error).replace(trace.id, 'TRACE')}")
        except (FileNotFoundError, KeyError, ValueError, TypeError, RecursionError):
            spans = []
    if spans:
        return spans
    if trace.finished:
        return Evidence(State.LOST, "the trace's spans are gone or malformed")
    return Evidence(State.UNKNOWN, "the trace is still being written")


def _read_span(span: Span, own: Findings, lookups: Lookups) -> None:
    attributes = _Attributes(span)
    kind, operation = attributes.first("mlflow.spanType"), attributes.first("gen_ai.operation.name")
    name = f"span '{shorten(str(span.get('name')), 40)}'"
    data_source = attributes.first("gen_ai.data_source.id")
    if (
        kind in ("RETRIEVER", "RERANKER", "EMBEDDING")
        or operation in ("retrieval", "embeddings")
        or data_source
    ):
        own.signals.add(Signal.RETRIEVAL)
        if data_source:
            own.hint(Component.INDEX, values.judge(Component.INDEX, str(data_source), name, State.STORED))
        elif kind == "RETRIEVER" or operation == "retrieval":
            own.hint(Component.INDEX, Evidence(State.MISSING, f"{name} holds results, but not their index"))
    elif kind == "TOOL" or operation == "execute_tool":
        own.signals.add(Signal.TOOL_CALL)
    elif kind in ("LLM", "CHAT_MODEL") or attributes.first("gen_ai.request.model", "gen_ai.response.model"):
        own.signals.add(Signal.MODEL_CALL)
        _read_model_call(attributes, name, own, lookups)


def _read_model_call(attributes: _Attributes, span: str, own: Findings, lookups: Lookups) -> None:
    inputs, outputs = attributes.fields("mlflow.spanInputs"), attributes.fields("mlflow.spanOutputs")
    # The name in the response is the one that answered; the one in the request may be its alias.
    model = (
        attributes.first("gen_ai.response.model")
        or outputs.get("model")
        or attributes.first("mlflow.llm.model", "gen_ai.request.model", "model")
        or inputs.get("model")
    )
    if isinstance(model, str) and (resolved := lookups.resolve(Component.MODEL, model, span, {})):
        own.absorb(resolved)
    elif isinstance(model, str):
        provider = str(attributes.first("gen_ai.provider.name", "gen_ai.system", "mlflow.llm.provider"))
        hosted = provider.lower().startswith(_HOSTED_PROVIDERS)
        own.default(Component.MODEL, values.model_name(model, f"'{shorten(model)}' in {span}", hosted=hosted))
    else:
        own.hint(Component.MODEL, _UNNAMED)

    seed = attributes.first("gen_ai.request.seed", "seed")
    if (seed := inputs.get("seed") if seed is None else seed) is not None:
        own.default(
            Component.SEED, values.judge(Component.SEED, str(seed), f"the seed of {span}", State.STORED)
        )
    settings = {
        key: value
        for key in _SETTINGS
        if (value := inputs.get(key, attributes.first(f"gen_ai.request.{key}", key))) is not None
    }
    if settings:
        contents = values.text_contents("settings.json", mask_secrets(json.dumps(settings)))
        own.hint(
            Component.CONFIG, Evidence(State.STORED, f"{', '.join(settings)} in {span}", contents=contents)
        )
    if inputs.get("messages") or attributes.first("gen_ai.system_instructions", "gen_ai.input.messages"):
        own.hint(Component.PROMPT, Evidence(State.STORED, f"the rendered messages in {span}"))
