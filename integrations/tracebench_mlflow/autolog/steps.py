"""Turns MLflow's traced functions into decisions (at a trace's root) and steps (tools and retrievers).

In a replay it also stops MLflow from logging, and loads models and prompts from the capsule.
"""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

from tracebench.adapter.hooks import traced_decision
from tracebench.adapter.models import JobCapture, ModelCall
from tracebench.adapter.steps import (
    Kind,
    StepInstrumentor,
    StepRequest,
    Tape,
    as_step,
    open_position,
    unrecorded,
)
from tracebench.process.mode import Mode
from tracebench.process.patches import in_place_of
from tracebench.source.loaded_files import user_modules
from tracebench.source.ownership import is_user_file
from tracebench_mlflow.autolog.pins import FLAVORS, Pyfunc
from tracebench_mlflow.supported import MLFLOW

_KINDS: dict[str, Kind] = {"TOOL": "tool", "RETRIEVER": "retrieval"}
_TRACE_WRAPPERS = ("_wrap_function", "_wrap_generator")
_LOGGING_PREFIXES = (
    "log_",
    "set_tag",
    "set_experiment",
    "set_active_model",
    "update_current_trace",
    "flush_",
    "end_run",
)


def _active_span() -> Any:
    return sys.modules["mlflow.tracing.fluent"].get_current_active_span()


def _is_root() -> bool:
    return (span := _active_span()) is not None and span.parent_id is None


def _wrap_traced(function: Any, name: str | None, span_type: object) -> Any:
    """Return the function for MLflow to call inside its span. A notebook's function has no file, so it stays a trace."""
    if kind := _KINDS.get(str(span_type)):
        return in_place_of(function, as_step(function, kind, name or getattr(function, "__name__", kind)))
    code = getattr(inspect.unwrap(function), "__code__", None)
    is_own = (
        code
        and os.path.isfile(code.co_filename)
        and is_user_file(code.co_filename)
        and not hasattr(function, "tracebench_decision")
    )
    return in_place_of(function, traced_decision(function, _is_root)) if is_own else function


def _cells(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _trace_wrappers_in(values: Iterable[Any]) -> Iterator[Any]:
    """Yield MLflow's wrappers among these functions and the methods of these classes."""
    for value in values:
        for each in list(vars(value).values()) if isinstance(value, type) else [value]:
            while type(each) is FunctionType:
                if each.__code__.co_qualname.partition(".")[0] in _TRACE_WRAPPERS:
                    yield each
                each = vars(each).get("__wrapped__")


def _pickled_with(model: Any) -> list[Any]:
    """List a loaded pyfunc's classes, and the script's functions that cloudpickle copied with it."""
    found = list(type(getattr(model._model_impl, "python_model", None)).__mro__)
    for each in found:
        members = vars(each).values() if isinstance(each, type) else inspect.unwrap(each).__globals__.values()
        is_copy = each.__module__ == "__main__"
        found += [
            one for one in members if is_copy and type(one) in (type, FunctionType) and one not in found
        ]
    return found


class MlflowSteps(StepInstrumentor):
    """It is installed early, since a function is traced as it is defined."""

    versions = MLFLOW
    is_early = True
    ignored_modules = (
        *(f"mlflow.{each}" for each in ("store", "tracking", "telemetry", "artifacts", "system_metrics")),
        *(f"mlflow.tracing.{each}" for each in ("export", "client", "processor", "provider")),
        "tracebench_mlflow.backends",
    )

    def patch(self, library: Any) -> None:
        for name in _TRACE_WRAPPERS:
            self.patches.wrap(library, name, _on_trace)
        self._wrap_already_traced(value for module in user_modules() for value in list(vars(module).values()))
        self.patches.when_imported("mlflow", self._patch_for_replay if self.is_replay else self._watch_spans)
        self.patches.when_imported(
            "mlflow.pyfunc",
            lambda module: self.patches.wrap(module.PyFuncModel, "__init__", self._on_pyfunc_init),
        )

    def _wrap_already_traced(self, values: Iterable[Any]) -> None:
        """Watch the functions that were traced before we were installed, or in another process."""
        for wrapper in list(_trace_wrappers_in(values)):
            with suppress(KeyError, AttributeError):
                cells = _cells(wrapper)
                opener = (cells.get("_WrappingContext") or cells["_start_stream_span"]).cell_contents
                options = _cells(getattr(opener, "_wrapping_logic", opener))
                arguments = (options[each].cell_contents for each in ("name", "span_type"))
                if type(function := cells["fn"].cell_contents) is FunctionType:
                    self.patches.replace(cells["fn"], "cell_contents", _wrap_traced(function, *arguments))

    def _on_pyfunc_init(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> None:
        run(*args, **kwargs)
        with suppress(AttributeError):
            self._wrap_already_traced(_pickled_with(model))

    def _watch_spans(self, mlflow: Any) -> None:
        self.patches.wrap(mlflow.entities.LiveSpan, "end", _on_span_end)

    def on_decision_end(self, tape: Tape) -> None:
        if (span := _active_span()) is not None:
            _note_trace(tape, span)

    def _patch_for_replay(self, mlflow: Any) -> None:
        mlflow.tracing.disable()
        # Even so, this one would look for an experiment.
        self.patches.wrap(
            sys.modules[self.name], "start_span_no_context", lambda *_: mlflow.entities.NoOpSpan()
        )
        for name in [each for each in vars(mlflow) if each.startswith(_LOGGING_PREFIXES)]:
            self.patches.wrap(mlflow, name, lambda *_: None)
        for name in ("mlflow.genai.prompts", "mlflow.genai", "mlflow"):
            self.patches.when_imported(
                name, lambda module: self.patches.wrap(module, "load_prompt", _load_sealed_prompt)
            )
        self.patches.wrap(mlflow.MlflowClient, "load_prompt", _load_sealed_prompt)
        self.patches.when_imported(
            "mlflow.pyfunc", lambda module: self.patches.wrap(module.PyFuncModel, "predict", on_predict)
        )
        for flavor in FLAVORS:
            self.patches.when_imported(
                f"mlflow.{flavor}", lambda module: self.patches.wrap(module, "load_model", _load_sealed_model)
            )

    def describe(self, value: Any) -> dict[str, Any] | None:
        if type(value).__name__ != "PromptVersion" or not type(value).__module__.startswith("mlflow."):
            return None
        return {"name": value.name, "version": value.version, "template": json.dumps(value.template)}

    def stand_in(self, description: dict[str, Any]) -> Any:
        return _prompt(description["name"], description["version"], json.loads(description["template"]))


def _on_trace(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    arguments = inspect.signature(run).bind(*args, **kwargs)
    named = arguments.arguments
    named["fn"] = _wrap_traced(named["fn"], named.get("name"), named.get("span_type"))
    return run(*arguments.args, **arguments.kwargs)


def _note_trace(tape: Tape, span: Any) -> None:
    manager = sys.modules["mlflow.tracing.trace_manager"].InMemoryTraceManager.get_instance()
    with manager.get_trace(span.trace_id) as trace:
        known = {**trace.info.tags, **trace.info.trace_metadata} if trace else {}
    if trace and str(trace.info.state).endswith("IN_PROGRESS") and JobCapture.current().is_autologging:
        JobCapture.current().runs.traces.in_decisions.add(span.trace_id)
    tape.link_trace(span.trace_id, known.get("mlflow.trace.user"), known.get("mlflow.trace.session"))


def _on_span_end(run: Callable[..., Any], span: Any, args: Any, kwargs: Any) -> Any:
    """Show a `with start_span()` block as a step. A replay cannot skip a block, so the steps inside it are recorded too."""
    if here := open_position():
        with suppress(Exception):
            if span.parent_id is None:
                _note_trace(here.tape, span)
            kind = _KINDS.get(span.span_type)
            if (
                kind
                and not (here.inside_step or span.get_attribute("mlflow.spanFunctionName"))
                and _is_block()
            ):
                here.tape.note(
                    kind, partial(StepRequest, span.name, span.inputs), kwargs.get("outputs", span.outputs)
                )
    return run(*args, **kwargs)


def _is_block() -> bool:
    return any(each.function == "start_span" for each in inspect.stack(0)[:6])


def _prompt(name: str, version: Any, template: Any) -> Any:
    return sys.modules["mlflow.entities.model_registry"].PromptVersion(name, version, template)


def _load_sealed_prompt(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    arguments = dict(zip(("name_or_uri", "version"), args, strict=False), **kwargs)
    asked = arguments["name_or_uri"]
    uri = asked if asked.startswith("prompts:/") else f"prompts:/{asked}/{arguments.get('version') or ''}"
    loaded = Mode.current().loaded_folders
    names = [each for each in loaded if each == uri or (uri.endswith("/") and each.startswith(uri))]
    if not names:
        raise LookupError(f"{asked} was not loaded while autologging was on, so it was not sealed")
    folder = loaded[names[-1]]
    pinned = [each for each in loaded if loaded[each] == folder and each.rpartition("/")[2].isdigit()][-1]
    template: Any = (folder / "prompt.txt").read_bytes().decode()
    with suppress(ValueError):
        template = json.loads(template) if template.startswith('[{"role"') else template
    _, name, version = pinned.split("/")
    return _prompt(name, version, template)


def on_predict(run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    """A replay installs no tracker hooks, so this makes a pyfunc's call a step there."""
    return ModelCall(Pyfunc(), model, "predict", run, args, kwargs).watch()


def _load_sealed_model(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    uri = str(args[0] if args else kwargs.pop("model_uri"))
    with unrecorded():
        return run(str(Mode.current().loaded_folders.get(uri, uri)), *args[1:], **kwargs)
