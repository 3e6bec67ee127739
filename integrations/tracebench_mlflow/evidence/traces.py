"""Each trace is a decision. Its spans show the payloads, the models called and any retrieval."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

from tracebench.discovery import logged_values
from tracebench.discovery.timeline import in_period
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, Needs, Signal, State
from tracebench.evidence.sampling import UNSEEDED, is_unseeded
from tracebench.text.safe_text import shorten
from tracebench_mlflow.backends.interface import MODEL_ID, Backend, RawSpan, Trace
from tracebench_mlflow.evidence.models import label_aside
from tracebench_mlflow.evidence.spans import SpanReader, as_tree, in_order

_SPAN_FILE_LIMIT = 512 << 20
LINKED_PROMPTS = "mlflow.linkedPrompts"
PARTIAL_TAG = "tracebench.partial"
_VERSIONS = (MODEL_ID, LINKED_PROMPTS, "mlflow.source.git.commit")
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
_CALL = "a span"
"""A span's own name can hold a path or an id, so it stays out of reports and manifests."""
_WAIT = "audit again once the trace has ended"
_DECLARE = "@tracebench.decision  # on the function that calls the server, so that its weights can be bound"
_UNNAMED = Evidence(
    State.MISSING, "a span calls a model that it does not name", 'span.set_attribute("model", dated_name)'
)
_MESSAGES = Evidence(State.STORED, "the rendered messages in its spans", in_steps=True)
_SETTINGS = Evidence(State.STORED, "each call's settings, in its spans", in_steps=True)
_SEED = Evidence(State.STORED, "the seed of a call, in its spans", in_steps=True)


class _Call(NamedTuple):
    """What a span shows of its call of a model."""

    model: str | None
    is_hosted: bool
    seed: Evidence | None
    has_settings: bool
    has_messages: bool
    llama_build: str | None


class _Shape(NamedTuple):
    """All of a trace that its evidence depends on. Most traces share theirs with many others."""

    model_id: str | None
    prompts: str | None
    payloads: tuple[Evidence, Evidence]
    is_unread: bool = False
    calls: tuple[_Call, ...] = ()
    indexes: tuple[str | None, ...] = ()
    """The name of each index that it searched, if a span gives it."""
    signals: frozenset[Signal] = frozenset()


class Looking(Protocol):
    """Finds the models and prompts that a trace names. `Lookups` documents it."""

    def resolve(
        self, component: Component, value: str, source: str, siblings: Mapping[str, str]
    ) -> Findings | None: ...

    def linked_prompts(self, tags: Mapping[str, str], holder: str) -> list[Evidence]: ...


class TraceReader:
    """Turns traces into decisions. `run` is the evidence that applies to them all."""

    def __init__(self, run: Findings, lookups: Looking) -> None:
        self._run, self._lookups = run, lookups
        self._needs = lru_cache(1024)(self._read_shape)

    def decision(self, trace: Trace, raw: list[RawSpan] | Evidence) -> Decision:
        shape = partial(_Shape, trace.metadata.get(MODEL_ID), trace.tags.get(LINKED_PROMPTS))
        known = {**trace.tags, **trace.metadata}
        user, session = known.get("mlflow.trace.user"), known.get("mlflow.trace.session")
        if isinstance(raw, Evidence):
            needs, signals = self._needs(shape((raw, raw), raw.state is State.UNKNOWN))
            return Decision(trace.time, needs, trace.id, signals=signals, subject=user)
        spans = in_order(raw)
        request, output, payloads = _payloads(spans)
        needs, signals = self._needs(shape(payloads, False, *_what_it_did(spans)))
        tags = {
            name: value
            for name, value in known.items()
            if name.startswith(_VERSIONS) or not name.startswith("mlflow.")
        }
        return Decision(
            trace.time,
            in_period(needs, trace.time, max(trace.time, spans[0].ended // 1000)),
            trace.id,
            request,
            output,
            signals,
            user or _named(spans, "user.id", "enduser.id"),
            spans=partial(as_tree, spans, tags),
            session=session or _named(spans, "session.id", "gen_ai.conversation.id"),
        )

    def _read_shape(self, shape: _Shape) -> tuple[Needs, frozenset[Signal]]:
        own, lookups = Findings(signals=set(shape.signals)), self._lookups
        if shape.model_id and (
            model := lookups.resolve(Component.MODEL, f"models:/{shape.model_id}", "the trace", {})
        ):
            own.absorb(label_aside(model))
        if shape.prompts and (
            prompts := lookups.linked_prompts({LINKED_PROMPTS: shape.prompts}, "the trace")
        ):
            own.default(Component.PROMPT, *prompts)
        for component, evidence in zip(PAYLOADS, shape.payloads, strict=True):
            own.default(component, evidence)
        for component in (Component.MODEL, Component.PROMPT, Component.CONFIG, Component.SEED):
            own.hint(component, *(shape.payloads[:1] if shape.is_unread else ()))
        for index in shape.indexes:
            named = index and logged_values.classify(Component.INDEX, index, _CALL, State.STORED)
            own.hint(
                Component.INDEX,
                named or Evidence(State.MISSING, f"{_CALL} holds results, but not their index"),
            )
        for call in shape.calls:
            self._read_call(call, own)
        _ask_for_unnamed_model(own, self._run)
        needs = dict(self._run.needs(own))
        # What the run logged tells how a call was made up, and only the span tells what was sent.
        for component, sent, is_there in (
            (Component.PROMPT, _MESSAGES, any(call.has_messages for call in shape.calls)),
            (Component.CONFIG, _SETTINGS, any(call.has_settings for call in shape.calls)),
        ):
            if is_there:
                needs[component] = (*needs.get(component, ()), sent)
        return needs, frozenset(own.signals)

    def _read_call(self, call: _Call, own: Findings) -> None:
        if call.model is None:
            own.hint(Component.MODEL, _UNNAMED)
        elif resolved := self._lookups.resolve(Component.MODEL, call.model, _CALL, {}):
            own.absorb(resolved)
        elif call.llama_build:
            # A trace shows too little of the server to run it again, so it scores as a hosted model does.
            source = f"'{shorten(call.model)}' in {_CALL}, served by llama.cpp {call.llama_build}"
            own.default(Component.MODEL, Evidence(State.REFERENCE, source, _DECLARE, hosted=True))
        else:
            source = f"'{shorten(call.model)}' in {_CALL}"
            own.default(
                Component.MODEL, logged_values.classify_model_name(call.model, source, hosted=call.is_hosted)
            )
        if call.seed:
            own.default(Component.SEED, call.seed)


def spans_of(trace: Trace, backend: Backend) -> list[RawSpan] | Evidence:
    """A trace's spans, or why they cannot be had."""
    if trace.unreadable:
        return Evidence(State.UNKNOWN, trace.unreadable)
    if PARTIAL_TAG in trace.tags:
        return Evidence(State.LOST, "part of the trace never reached the tracker")
    if not trace.finished:
        return Evidence(State.UNKNOWN, "the trace is still being written, or its job was killed", _WAIT)
    spans = trace.spans
    if spans is None:
        try:
            files = backend.files(trace.tags["mlflow.artifactLocation"])
            spans = list(map(dict, json.loads(files.read("traces.json", _SPAN_FILE_LIMIT))["spans"]))
        except TraceBenchError as error:
            return Evidence(State.UNKNOWN, f"the trace's span file: {str(error).replace(trace.id, 'TRACE')}")
        except (FileNotFoundError, KeyError, ValueError, TypeError, RecursionError):
            spans = []
    if not spans:
        return Evidence(State.LOST, "the trace's spans are gone or malformed")
    if len(spans) < _spans_made(trace):
        return Evidence(State.LOST, "some of the trace's spans never reached the tracker")
    return spans


def _spans_made(trace: Trace) -> int:
    try:
        return int(json.loads(trace.metadata["mlflow.trace.sizeStats"])["num_spans"])
    except (KeyError, ValueError, TypeError):
        return 0


def _named(spans: Sequence[SpanReader], *names: str) -> str | None:
    return next((str(value) for span in spans if (value := span.first(*names)) is not None), None)


def _payloads(spans: Sequence[SpanReader]) -> tuple[object, object, tuple[Evidence, Evidence]]:
    """The request, the answer, and the evidence of each.

    A root with neither, such as a web server's, only wraps the decision. The spans under it are then searched: the
    first that was asked something, and the last to answer. A model's or an agent's span goes before a tool's.
    """
    asked = answered = root = spans[0]
    where = "the trace's root span"
    if root.parent or (root.request is None and root.output is None):
        inner = [span for span in spans if span.request is not None or span.output is not None]
        if inner := [span for span in inner if span.kind in ("model", "span")] or inner:
            asked, answered = inner[0], max(inner, key=lambda span: span.ended)
            where = "a span under the trace's root"
    request, output = asked.request, answered.output
    missing = Evidence(State.MISSING, f"not on {where}", "span.set_inputs(request); span.set_outputs(answer)")
    return (
        request,
        output,
        (
            missing if request is None or request == {} else logged_values.classify_payload(request, where),
            missing if output is None else logged_values.classify_payload(output, where),
        ),
    )


def _what_it_did(
    spans: Sequence[SpanReader],
) -> tuple[tuple[_Call, ...], tuple[str | None, ...], frozenset[Signal]]:
    calls: dict[_Call, None] = {}
    indexes: dict[str | None, None] = {}
    for span in spans:
        if span.kind == "model":
            calls[_call(span)] = None
        elif span.kind == "retrieval":
            index = span.first("gen_ai.data_source.id")
            if index or {"RETRIEVER", "retrieval"}.intersection(span.types):
                indexes[str(index) if index else None] = None
    kinds = {span.kind for span in spans}
    shown = (("model", Signal.MODEL_CALL), ("tool", Signal.TOOL_CALL), ("retrieval", Signal.RETRIEVAL))
    return tuple(calls), tuple(indexes), frozenset(signal for kind, signal in shown if kind in kinds)


def _call(span: SpanReader) -> _Call:
    provider = span.first("gen_ai.provider.name", "gen_ai.system", "mlflow.llm.provider", "llm.provider")
    seed = None
    if (given := span.settings.get("seed")) is not None:
        is_seed = (
            logged_values.classify(Component.SEED, str(given), _CALL, State.STORED).state is State.STORED
        )
        seed = _SEED if is_seed else Evidence(State.MISSING, f"the seed of {_CALL} is not a seed")
    if (build := span.llama_build) and is_unseeded(span.settings, {}):
        seed = Evidence(State.MISSING, UNSEEDED)
    # MLflow gives that format to the calls of OpenAI's client, whichever server answers them.
    is_hosted = str(provider or span.first("mlflow.message.format")).lower().startswith(_HOSTED_PROVIDERS)
    return _Call(span.model, is_hosted, seed, bool(span.settings), span.has_messages, build)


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
