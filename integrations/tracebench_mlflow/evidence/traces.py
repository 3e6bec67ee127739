"""Turn a trace into a decision. Its spans give the payloads, the model calls and any retrieval."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

from tracebench.discovery import logged_values
from tracebench.discovery.timeline import in_period
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings, mark_doubted
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, Needs, Signal, State
from tracebench.evidence.sampling import UNSEEDED, is_unseeded
from tracebench.text.safe_text import shorten
from tracebench_mlflow.backends.interface import MODEL_ID, Backend, RawSpan, Trace
from tracebench_mlflow.evidence.models import demote_external_model
from tracebench_mlflow.evidence.spans import SpanReader, as_tree, in_order

_SPAN_FILE_LIMIT = 512 << 20
LINKED_PROMPTS = "mlflow.linkedPrompts"
PROMPTS_TAG = "tracebench.prompts"
"""Has the form of `LINKED_PROMPTS`. Autologging sets it if the job has loaded several versions of a prompt."""
PARTIAL_TAG = "tracebench.partial"
_VERSIONS = (MODEL_ID, LINKED_PROMPTS, "mlflow.source.git.commit")
_HOSTED_PROVIDERS = (
    *("openai", "anthropic", "gemini", "cohere", "mistral", "groq"),
    *("azure", "aws", "bedrock", "gcp"),
)
_A_SPAN = "a span"
"""A span's own name can hold a path or an id, so it stays out of reports and manifests."""
_FIX_UNFINISHED = "audit again once the trace has ended"
_FIX_LLAMA = "@tracebench.decision  # on the function that calls the server, so that its weights can be bound"
_UNNAMED_MODEL = Evidence(
    State.MISSING, "a span calls a model that it does not name", 'span.set_attribute("model", dated_name)'
)
_UNNAMED_INDEX = Evidence(State.MISSING, "a span holds results, but not their index")
_MESSAGES = Evidence(State.STORED, "the rendered messages in its spans", in_steps=True)
_SETTINGS = Evidence(State.STORED, "each call's settings, in its spans", in_steps=True)
_SEED = Evidence(State.STORED, "the seed of a call, in its spans", in_steps=True)


class _ModelCall(NamedTuple):
    """The facts that a span gives about its model call."""

    model: str | None
    is_hosted: bool
    seed: Evidence | None
    has_settings: bool
    has_messages: bool
    llama_build: str | None


class _TraceSummary(NamedTuple):
    """The facts that a trace's evidence depends on. Many traces have the same, so they serve as a cache key."""

    model_id: str | None
    prompts: str | None
    payloads: tuple[Evidence, Evidence]
    is_unread: bool = False
    calls: tuple[_ModelCall, ...] = ()
    indexes: tuple[str | None, ...] = ()
    """The name of each index that the trace searched, if a span gives it."""
    signals: frozenset[Signal] = frozenset()


class Resolver(Protocol):
    """The part of `UriResolver` that looks up the models and prompts which a trace names."""

    def resolve(
        self, component: Component, value: str, source: str, siblings: Mapping[str, str]
    ) -> Findings | None: ...

    def linked_prompts(self, tags: Mapping[str, str], holder: str) -> list[Evidence]: ...


class TraceReader:
    """A converter of traces to decisions. `run` is the evidence that applies to them all."""

    def __init__(self, run: Findings, lookups: Resolver) -> None:
        self._run, self._lookups = run, lookups
        self._needs = lru_cache(1024)(self._read_summary)

    def decision(self, trace: Trace, raw: list[RawSpan] | Evidence) -> Decision:
        prompts = trace.tags.get(PROMPTS_TAG) or trace.tags.get(LINKED_PROMPTS)
        summarise = partial(_TraceSummary, trace.metadata.get(MODEL_ID), prompts)
        labels = {**trace.tags, **trace.metadata}
        user, session = labels.get("mlflow.trace.user"), labels.get("mlflow.trace.session")
        if isinstance(raw, Evidence):
            needs, signals = self._needs(summarise((raw, raw), raw.state is State.UNKNOWN))
            return Decision(trace.time, needs, trace.id, signals=signals, subject=user)
        spans = in_order(raw)
        request, output, payloads = _payloads(spans)
        needs, signals = self._needs(summarise(payloads, False, *_calls_and_indexes(spans)))
        tags = {
            name: value
            for name, value in labels.items()
            if name.startswith(_VERSIONS) or not name.startswith(("mlflow.", PROMPTS_TAG))
        }
        needs = in_period(needs, trace.time, max(trace.time, spans[0].ended // 1000))
        return Decision(
            trace.time,
            needs if prompts else _with_rivals_doubted(needs),
            trace.id,
            request,
            output,
            signals,
            user or _first_attribute(spans, "user.id", "enduser.id"),
            spans=partial(as_tree, spans, tags),
            session=session or _first_attribute(spans, "session.id", "gen_ai.conversation.id"),
        )

    def _read_summary(self, summary: _TraceSummary) -> tuple[Needs, frozenset[Signal]]:
        own, lookups = Findings(signals=set(summary.signals)), self._lookups
        if summary.model_id:
            model = lookups.resolve(Component.MODEL, f"models:/{summary.model_id}", "the trace", {})
            own.absorb(demote_external_model(model or Findings()))
        if summary.prompts:
            prompts = lookups.linked_prompts({LINKED_PROMPTS: summary.prompts}, "the trace")
            own.default(Component.PROMPT, *prompts)
        for component, evidence in zip(PAYLOADS, summary.payloads, strict=True):
            own.default(component, evidence)
        if summary.is_unread:
            for component in (Component.MODEL, Component.PROMPT, Component.CONFIG, Component.SEED):
                own.hint(component, summary.payloads[0])
        for index in summary.indexes:
            named = index and logged_values.classify(Component.INDEX, index, _A_SPAN, State.STORED)
            own.hint(Component.INDEX, named or _UNNAMED_INDEX)
        for call in summary.calls:
            self._read_call(call, own)
        _require_unnamed_model(own, self._run)
        needs = dict(self._run.needs(own))
        # The run logs the template and the config, but only a span has the messages and settings as sent.
        if any(call.has_messages for call in summary.calls):
            needs[Component.PROMPT] = (*needs.get(Component.PROMPT, ()), _MESSAGES)
        if any(call.has_settings for call in summary.calls):
            needs[Component.CONFIG] = (*needs.get(Component.CONFIG, ()), _SETTINGS)
        return needs, frozenset(own.signals)

    def _read_call(self, call: _ModelCall, own: Findings) -> None:
        if call.model is None:
            own.hint(Component.MODEL, _UNNAMED_MODEL)
        elif resolved := self._lookups.resolve(Component.MODEL, call.model, _A_SPAN, {}):
            own.absorb(resolved)
        elif call.llama_build:
            # A trace shows too little of the server to run it again, so it scores as a hosted model does.
            source = f"'{shorten(call.model)}' in {_A_SPAN}, served by llama.cpp {call.llama_build}"
            own.default(Component.MODEL, Evidence(State.REFERENCE, source, _FIX_LLAMA, hosted=True))
        else:
            source = f"'{shorten(call.model)}' in {_A_SPAN}"
            model = logged_values.classify_model_name(call.model, source, hosted=call.is_hosted)
            own.default(Component.MODEL, model)
        if call.seed:
            own.default(Component.SEED, call.seed)


def _with_rivals_doubted(needs: Needs) -> Needs:
    """A trace that links no prompt gets those of its run, among which may be several versions of one prompt."""
    if len(prompts := needs.get(Component.PROMPT, ())) < 2:
        return needs
    names = [(each.target or "").rpartition("/")[0] if each.period else "" for each in prompts]
    counts = Counter(filter(None, names))
    marked = (
        mark_doubted(each) if counts[name] > 1 else each for each, name in zip(prompts, names, strict=True)
    )
    return {**needs, Component.PROMPT: tuple(marked)}


def spans_of(trace: Trace, backend: Backend) -> list[RawSpan] | Evidence:
    """Return a trace's spans, or evidence of why they cannot be read."""
    if trace.unreadable:
        return Evidence(State.UNKNOWN, trace.unreadable)
    if PARTIAL_TAG in trace.tags:
        return Evidence(State.LOST, "part of the trace never reached the tracker")
    if not trace.finished:
        return Evidence(
            State.UNKNOWN, "the trace is still being written, or its job was killed", _FIX_UNFINISHED
        )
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
    if len(spans) < _expected_span_count(trace):
        return Evidence(State.LOST, "some of the trace's spans never reached the tracker")
    return spans


def _expected_span_count(trace: Trace) -> int:
    try:
        return int(json.loads(trace.metadata["mlflow.trace.sizeStats"])["num_spans"])
    except (KeyError, ValueError, TypeError):
        return 0


def _first_attribute(spans: Sequence[SpanReader], *names: str) -> str | None:
    return next((str(value) for span in spans if (value := span.first(*names)) is not None), None)


def _payloads(spans: Sequence[SpanReader]) -> tuple[object, object, tuple[Evidence, Evidence]]:
    """Return the request, the answer, and the evidence for each.

    A root with neither, such as a web server's, only wraps the decision. The request then comes from the
    first inner span to start, and the answer from the last to end. Model and agent spans outrank tool spans.
    """
    first = last = root = spans[0]
    where = "the trace's root span"
    if root.parent or (root.request is None and root.output is None):
        inner = [span for span in spans if span.request is not None or span.output is not None]
        if inner := [span for span in inner if span.kind in ("model", "span")] or inner:
            first, last = inner[0], max(inner, key=lambda span: span.ended)
            where = "a span under the trace's root"
    request, output = first.request, last.output
    missing = Evidence(State.MISSING, f"not on {where}", "span.set_inputs(request); span.set_outputs(answer)")
    of_request = missing if request in (None, {}) else logged_values.classify_payload(request, where)
    of_output = missing if output is None else logged_values.classify_payload(output, where)
    return request, output, (of_request, of_output)


def _calls_and_indexes(
    spans: Sequence[SpanReader],
) -> tuple[tuple[_ModelCall, ...], tuple[str | None, ...], frozenset[Signal]]:
    calls: dict[_ModelCall, None] = {}
    indexes: dict[str | None, None] = {}
    for span in spans:
        if span.kind == "model":
            calls[_model_call(span)] = None
        elif span.kind == "retrieval":
            index = span.first("gen_ai.data_source.id")
            if index or {"RETRIEVER", "retrieval"}.intersection(span.types):
                indexes[str(index) if index else None] = None
    kinds = {span.kind for span in spans}
    signals = (("model", Signal.MODEL_CALL), ("tool", Signal.TOOL_CALL), ("retrieval", Signal.RETRIEVAL))
    return tuple(calls), tuple(indexes), frozenset(signal for kind, signal in signals if kind in kinds)


def _model_call(span: SpanReader) -> _ModelCall:
    provider = span.first("gen_ai.provider.name", "gen_ai.system", "mlflow.llm.provider", "llm.provider")
    seed = None
    if (value := span.settings.get("seed")) is not None:
        is_seed = (
            logged_values.classify(Component.SEED, str(value), _A_SPAN, State.STORED).state is State.STORED
        )
        seed = _SEED if is_seed else Evidence(State.MISSING, "the seed in a span is not a valid seed")
    if (build := span.llama_build) and is_unseeded(span.settings, {}):
        seed = Evidence(State.MISSING, UNSEEDED)
    # MLflow gives that format to the calls of OpenAI's client, whichever server answers them.
    is_hosted = str(provider or span.first("mlflow.message.format")).lower().startswith(_HOSTED_PROVIDERS)
    return _ModelCall(span.model, is_hosted, seed, bool(span.settings), span.has_messages, build)


def _require_unnamed_model(own: Findings, run: Findings) -> None:
    """Require another model if a span calls an unnamed one and the run has only classifiers.

    Any other kind of model in the run may be the one that the span called.
    """
    signals = run.signals | own.signals
    classifiers = {Signal.TABULAR_MODEL, Signal.CLASSIFIER_MODEL}
    only_classifies = Signal.OPAQUE_MODEL not in signals and signals & classifiers
    if only_classifies and _UNNAMED_MODEL in own.hints.get(Component.MODEL, ()):
        own.need(Component.MODEL, *run.defaults.get(Component.MODEL, [_UNNAMED_MODEL]))
