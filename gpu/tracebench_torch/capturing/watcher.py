"""`tracebench_torch.capture()`: each call of a model becomes a recorded batch."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from types import MethodType
from typing import Any, Self

import torch

from tracebench import record
from tracebench.adapter.custom_calls import (
    CallWriter,
    Capsule,
    Loss,
    Part,
    Parts,
    WatchedCall,
    files_part,
    given_subjects,
    open_writer,
    prove_on_close,
    tensor_rows,
    unwatched_library,
)
from tracebench.adapter.models import outermost_call
from tracebench.adapter.steps import open_position
from tracebench.errors import BadInput
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import Component, State
from tracebench.evidence.subjects import subject_name
from tracebench.process.library_versions import Unsupported, require_versions
from tracebench.store.blobs import Blob, digest_of
from tracebench.store.ingest import Ingest
from tracebench_torch import calls, torch_runtime
from tracebench_torch.calls import Call, Method
from tracebench_torch.capturing import logit_tap, sentences
from tracebench_torch.snapshot import Snapshot
from tracebench_torch.supported import require_supported
from tracebench_torch.wrappers import as_returned

_IN_THE_REQUEST = Part(state=State.NOT_APPLICABLE, source="all that the model saw is in the request")
_IN_A_GRAPH = CaptureGap(
    what="a CUDA graph holds a call of the model, and the graph's runs are not seen",
    fix="call the model itself, and not through a CUDA graph",
)


def can_generate(model: Any) -> bool:
    return hasattr(model, "_get_logits_processor") and hasattr(model, "generation_config")


def base_of(model: Any) -> Any:
    """Unwrap a PEFT model. PEFT puts its layers inside the base model, and calls that."""
    return model.get_base_model() if type(model).__module__.startswith("peft.") else model


def is_being_traced() -> bool:
    """Return whether torch.compile, torch.export or TorchScript is tracing.

    The tensors then hold no real data, and our code must stay out of the graph.
    """
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


class Watcher:
    """Records one model's calls. It holds no reference to the model, and never changes a call."""

    def __init__(self, writer: CallWriter, tokenizer: Any, condense: bool = False) -> None:
        self.condense = condense
        self.writer = writer
        self.tokenizer = tokenizer
        self.subjects: deque[str | None] = deque()
        self._stored: dict[object, dict[str, Blob]] = {}

    def watch(
        self,
        model: Any,
        method: Method,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        has_pieces: bool = False,
    ) -> Any:
        """Make the call and record it. If recording fails, its decisions are counted as dropped.

        `has_pieces` says that several rows may be pieces of one input. Each is then about all the given subjects.
        """
        if is_being_traced() or open_position():
            return run(*args, **kwargs)
        is_training_step = model.training and torch.is_grad_enabled() and kwargs.get("labels") is not None
        with outermost_call() as scope:
            if not scope or (method == "forward" and is_training_step):
                return run(*args, **kwargs)
            call = _TorchCall(self, model, method, args, kwargs, has_pieces)
            return call.run(call.with_tap, [run], {})

    def take_subjects(self, rows: int, size: int, has_pieces: bool) -> Sequence[str | tuple[str, ...] | None]:
        queued = [self.subjects.popleft() if self.subjects else None for _ in range(rows)]
        if named := given_subjects(1 if has_pieces else size, self.writer.faults):
            return named * size if has_pieces else named
        return queued if size == rows else [tuple(dict.fromkeys(filter(None, queued))) or None]

    def keep(self, model: Any) -> None:
        """Store the model as it is now, even if it is never called."""
        context = self.context_id(
            Call("forward"), Snapshot(model, self.tokenizer), torch_runtime.describe(model)
        )
        self.writer.run_writer.recording().spool.keep(context)

    def context_id(
        self, call: Call, snapshot: Snapshot, runtime: dict[str, Any], gaps: Sequence[CaptureGap | str] = ()
    ) -> str:
        called, settings = (
            json.dumps(each, sort_keys=True).encode() for each in (call.description(), runtime)
        )

        def store(ingest: Ingest) -> Parts:
            facts = runtime["facts"]
            parts = {
                Component.MODEL: snapshot.store(ingest, self._stored),
                Component.PROMPT: _IN_THE_REQUEST,
                Component.INDEX: _IN_THE_REQUEST,
                Component.CONFIG: files_part(
                    ingest, f"the effective settings of {call.method}", {"call.json": called}
                ),
                Component.RUNTIME: files_part(
                    ingest, f"torch {facts['torch']} on {facts['processor']}", {"torch.json": settings}
                ),
            }
            if template := getattr(snapshot.tokenizer, "chat_template", None):
                parts[Component.PROMPT] = files_part(
                    ingest, "the chat template", {"chat_template.jinja": str(template).encode()}
                )
            return {component: (part,) for component, part in parts.items()}

        gaps = [*call.blockers, *snapshot.blockers, *gaps]
        return self.writer.context_id("torch", (snapshot.state, called, settings), store, gaps)


class _TorchCall(WatchedCall):
    """One `generate` or `forward`. Each row of its tensors is a decision."""

    def __init__(
        self,
        watcher: Watcher,
        model: Any,
        method: Method,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        has_pieces: bool,
    ) -> None:
        super().__init__(watcher.writer)
        self._watcher, self._model, self._args, self._kwargs = watcher, model, args, kwargs
        self._call, self._has_pieces, self._tokenizer = Call(method), has_pieces, watcher.tokenizer
        if method == "generate" and kwargs.get("tokenizer") is not None:
            self._tokenizer = kwargs["tokenizer"]

    def prepare(self) -> None:
        model, is_forward = self._model, self._call.method == "forward"
        self.watch_overlaps()
        if torch_runtime.is_capturing_graph():
            raise BadInput(_IN_A_GRAPH.what)
        self._call = (calls.forward_call if is_forward else calls.generate_call)(
            self._args, self._kwargs, model
        )
        self._call.is_condensed = self._watcher.condense and is_forward
        self._model_state = Snapshot(model, self._tokenizer), torch_runtime.describe(model)
        self._context_id = self._watcher.context_id(self._call, *self._model_state)
        self.has_own_code = self._model_state[0].has_own_code
        self._torch_rng = torch_runtime.rng_states(torch_runtime.device_of(model))
        self.watch_generators()

    def with_tap(self, run: Callable[..., Any]) -> Any:
        with logit_tap.tapping(None if self._call.own_generate else self._model) as self._tap:
            return run(*self._args, **self._kwargs)

    def count_dropped(self) -> Loss:
        """The dropped rows use up their queued subjects, or later rows would get them."""
        if torch_runtime.is_capturing_graph():
            return _IN_A_GRAPH
        rows = self._call.size if self._call.tensors else tensor_rows(self._args, self._kwargs)
        for _ in range(min(rows if isinstance(rows, int) else 1, len(self._watcher.subjects))):
            self._watcher.subjects.popleft()
        return rows

    def write(self, writer: CallWriter, result: Any, error: BaseException | None) -> None:
        call, model, watcher, rng = self._call, self._model, self._watcher, self._torch_rng
        has_subjects = bool(watcher.subjects or given_subjects(1, writer.faults))
        rows, size = calls.rows_and_decisions(call, result, has_subjects)
        if call.method == "generate":
            outputs, details = _generated(call, size, result, model, self._tokenizer, self._tap)
        else:
            outputs, details = _forwarded(call, size, result, model)
            if not (outputs[0] and calls.holds_only_tensors(result)):
                raise BadInput("the model's output is not made of tensors")
        requests, shared = calls.requests_of(call.tensors, size, self._tokenizer)
        common = {"layouts": call.layouts, "options": call.options, "noise": details[0].get("noise")}
        if "cuda" in rng:
            common["on_cpu"] = call.on_cpu
        if self.drawn.keys() - {"torch"}:  # The model used Python's or NumPy's generator.
            common["other_rng"] = {name: state for name, state in self.generators.items() if name != "torch"}
        if rng != torch_runtime.rng_states(torch_runtime.device_of(model)):
            common["rng"] = rng
        blockers = self.generator_blockers(common.keys() & {"rng", "other_rng"})
        if gaps := list[CaptureGap | str]([*self.gap_tape.all_gaps(), *blockers]):
            self._context_id = watcher.context_id(call, *self._model_state, gaps)
        # Every row has all that a replay needs, so that it can be run after the first row is erased.
        details = [{**each, **common} for each in details]
        details[0] |= {"inputs": shared, "rng": rng}
        decisions = list(
            zip(requests, outputs, watcher.take_subjects(rows, size, self._has_pieces), strict=True)
        )
        writer.add_rows(
            self._context_id, decisions, f"rng-state:{digest_of(b''.join(rng.values()))[:16]}", details
        )


_Rows = tuple[list[dict[str, Any]], list[dict[str, Any]]]


def _generated(call: Call, size: int, result: Any, model: Any, tokenizer: Any, tap: logit_tap.Tap) -> _Rows:
    outputs = calls.generated_outputs(calls.new_tokens(result, call.tensors, model).tolist(), size, tokenizer)
    chosen = tap.log_probabilities(calls.sequences_of(result), call.size)
    details: list[dict[str, Any]] = [
        {"log_probabilities": each} for each in (chosen.chunk(size) if chosen is not None else [None] * size)
    ]
    if chosen is not None and tap.profiles is not None:
        profiles = tap.profiles[: chosen.shape[1]].transpose(0, 1).cpu().contiguous()
        for detail, each in zip(details, profiles.chunk(size), strict=True):
            detail["profiles"] = each
    details[0]["numbers"] = calls.numbers_digest(result)
    if tap.shape and call.generation and call.generation.get("do_sample"):
        details[0]["noise"] = {
            "device": tap.device.type,
            "vocabulary": tap.shape[1],
            "probe": torch_runtime.noise_probe(tap.device, *tap.shape),
        }
    return outputs, details


def _forwarded(call: Call, size: int, result: Any, model: Any) -> _Rows:
    rows, shared = calls.split(as_returned(model, calls.forward_tensors(result)), size)
    outputs = [calls.condense(calls.with_label(row, model), call.description()) for row in rows]
    return outputs, [{"outputs": shared}, *({} for _ in rows[1:])]


def capture(model: torch.nn.Module, tokenizer: Any = None) -> "Capture":
    """Record each `generate` of a generative model, or each `forward` of any other. See docs/replay.md."""
    if not isinstance(model, torch.nn.Module):
        raise BadInput(
            f"capture() takes a torch module, not a {type(model).__name__}: for a pipeline, pass its .model"
        )
    return Capture(model, tokenizer)


class Capture:
    """The context manager that `capture()` returns. It records the model's calls while it is open."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = base_of(model)
        self._tokenizer = tokenizer
        self._undo = ExitStack()
        self._watcher: Watcher | None = None

    @property
    def capsule(self) -> Capsule | None:
        """What the recorder has sealed so far."""
        return self._watcher.writer.run_writer.capsule if self._watcher else None

    def subjects(self, subjects: Iterable[object]) -> None:
        """Say whom the next decisions are about, one subject for each row, so that they can be erased."""
        if self._watcher is None or isinstance(subjects, str):
            raise BadInput("call subjects() inside the `with` block, with a list")
        self._watcher.subjects.extend(map(subject_name, subjects))

    def __enter__(self) -> Self:
        model = self._model
        method: Method = "generate" if can_generate(model) else "forward"
        encoding = sentences.method_of(model)
        if getattr(vars(model).get(encoding or method), "tracebench_patch", False):
            raise BadInput("this model is already being captured")
        if open_writer() is None:
            self._undo.enter_context(record())
        writer = open_writer()
        assert writer
        prove_on_close(writer)
        watcher = self._watcher = Watcher(CallWriter(writer), self._tokenizer)
        try:
            require_supported(model)
            if encoding:
                require_versions(sentences.SentenceTransformersInstrumentor.versions)
        except Unsupported as error:
            writer.lose(unwatched_library(error.library, error))
            writer.faults.report("record a decision", error)
            return self

        def watch(
            run: Callable[..., Any], called: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
        ) -> Any:
            is_watched = not is_being_traced() and called is model and method in vars(model)
            return watcher.watch(model, method, run, args, kwargs) if is_watched else run(*args, **kwargs)

        def encode(
            run: Callable[..., Any], called: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
        ) -> Any:
            is_watched = encoding and called is model and encoding in vars(model)
            return (
                sentences.recorded(model, run, args, kwargs, watcher.writer, watcher.subjects)
                if is_watched
                else run(*args, **kwargs)
            )

        self._patch(*((encoding, encode) if encoding else (method, watch)))
        if method == "generate":
            self._patch("_get_logits_processor", tapped)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def _patch(self, name: str, around: Callable[..., Any]) -> None:
        """Wrap a method of the model.

        The wrapper is a bound method, so a deep copy or a pickle of the model calls the copy and not the
        original.
        """
        model, previous = self._model, vars(self._model).get(name)

        @wraps(getattr(type(model), name))
        def patched(called: Any, *args: Any, **kwargs: Any) -> Any:
            run = previous if previous and called is model else partial(getattr(type(called), name), called)
            return around(run, called, args, kwargs)

        vars(patched).update(tracebench_patch=True, tracebench_previous=previous)
        vars(model)[name] = MethodType(patched, model)
        self._undo.callback(
            lambda: vars(model).update({name: previous}) if previous else vars(model).pop(name, None)
        )


def tapped(run: Callable[..., Any], model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The wrapper of `_get_logits_processor`."""
    return logit_tap.with_tap(
        model, run(*args, **kwargs), args[0] if args else kwargs.get("generation_config")
    )
