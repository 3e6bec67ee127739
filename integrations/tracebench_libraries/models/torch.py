"""Plain torch modules. The `torch` extra records them, and is imported only when one makes a decision."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from tracebench.adapter.models import (
    Instrumentor,
    JobCapture,
    ModelCall,
    ModelKind,
    is_called_from,
    is_inside_call,
)
from tracebench.adapter.steps import open_position

_MODULE_CALL = ("torch.nn.modules.module",)
_WATCHED_ELSEWHERE = ("transformers", "peft", "sentence_transformers")
_HELD = "tracebench_torch.capturing.held"
_MOST_VERSIONS = 3
_COMPILED = "the calls of a compiled, exported or TorchScript module are not recorded"


class _Model:
    """What is known of one watched module, in the run that it last made a decision in."""

    def __init__(self) -> None:
        self.watcher: Any = None
        self.versions: set[int] = set()
        """How often its weights had been written to, at each of its calls."""


class TorchInstrumentor(Instrumentor):
    """Records the calls of each module that the job has loaded, or has called `eval()` on.

    Only the classes of those modules, and of their top layers, are patched. A call of such a layer from outside its
    module shows that the module was used some other way, as by `forward` or a method of the user's.
    """

    versions = "torch>=2.4,<3"
    non_deciding_callers = (
        "captum",
        "torch.fx._symbolic_trace",
        "lightning.pytorch.loops.evaluation_loop",
        "pytorch_lightning.loops.evaluation_loop",
    )

    def patch(self) -> None:
        self.capture = JobCapture.current()
        self._torch = torch = sys.modules["torch"]
        self._models: WeakKeyDictionary[Any, _Model] = WeakKeyDictionary()
        self._layers: WeakSet[Any] = WeakSet()
        self._usual_call = torch.nn.Module.__call__
        for name in ("eval", "load_state_dict"):
            self.patches.wrap(torch.nn.Module, name, self._preparing)
        self.patches.wrap(torch.nn.Module, "train", self._setting_mode)
        self.patches.when_imported(
            "torch.export.exported_program",
            lambda module: self.patches.wrap(module.ExportedProgram, "module", self._loading),
        )
        for module in (torch, torch.jit):
            self.patches.wrap(module, "load", self._loading)
        self.patches.when_imported(
            "torch._dynamo.eval_frame",
            lambda module: self.patches.wrap(module.OptimizedModule, "__call__", self._calling_compiled),
        )

    def kind_of(self, value: object) -> ModelKind | None:
        if not issubclass(type(value), self._torch.nn.Module) or _package(value) == "sentence_transformers":
            return None
        self._watch(value)
        with suppress(ImportError):
            return import_module(_HELD).HeldModule()  # type: ignore[no-any-return]
        return None

    def load(self, folder: Path, trust_code: bool) -> Any:
        return import_module(_HELD).load(folder, trust_code)

    def _preparing(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        """transformers 4 loads a model layer by layer, and those layers are no models."""
        if not (self._is_being_traced() or is_called_from(("transformers.modeling_utils",))):
            self._watch(model)
        return run(*args, **kwargs)

    def _setting_mode(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        """`train(False)` is `eval()`. A module also calls it on each of its parts."""
        if False in (*args, *kwargs.values()) and not (
            self._is_being_traced() or is_called_from(_MODULE_CALL)
        ):
            self._watch(model)
        return run(*args, **kwargs)

    def _loading(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        if isinstance(loaded := run(*args, **kwargs), self._torch.nn.Module):
            self._watch(loaded)
        return loaded

    def _watch(self, model: Any) -> None:
        if self._is_being_traced():
            return
        with self.capture.faults.guard("watch a torch module"):
            model = getattr(model, "_orig_mod", model)  # Look inside torch.compile's wrapper.
            if model not in self._models and self._is_model(model):
                self._models[model], self.expects_calls = _Model(), True
                self._layers.update(layers := list(self._top_layers(model)))
                for cls in {type(each) for each in (model, *layers)} - {self._torch.nn.Module}:
                    self.patches.wrap(cls, "__call__", self._calling)

    def _top_layers(self, module: Any) -> Iterator[Any]:
        for each in module.children():
            if isinstance(each, self._torch.nn.ModuleList | self._torch.nn.ModuleDict):
                yield from self._top_layers(each)
            elif self._is_model(each):
                yield each

    def _is_model(self, module: Any) -> bool:
        """Losses and transforms are no models. One with a transformers model's head is recorded at that head."""
        if isinstance(module, self._torch.nn.modules.loss._Loss) or _package(module) in _WATCHED_ELSEWHERE:
            return False
        parts = list(module.modules())
        has_head = any(_package(each) == "transformers" and "For" in type(each).__name__ for each in parts)
        has_weights = next(module.parameters(), None) is not None or any(
            hasattr(each, "_packed_params") for each in parts
        )
        return has_weights and not has_head

    def _is_being_traced(self) -> bool:
        return bool(self._torch.compiler.is_compiling() or self._torch.jit.is_tracing())

    def _may_decide(self, model: Any, args: Any, kwargs: Any) -> bool:
        """A call that has labels, or that a gradient flows through, is part of training, or of an explanation."""
        is_training = model.training and not isinstance(
            model, self._torch.fx.GraphModule
        )  # An export has no mode.
        is_learning = self._torch.is_grad_enabled() and (
            is_training
            or any(getattr(each, "requires_grad", False) is True for each in (*args, *kwargs.values()))
        )
        return (
            not is_learning
            and self.capture.is_autologging
            and kwargs.get("labels") is None
            and (model in self._models or model in self._layers)
            and not (
                is_inside_call() or is_called_from(_MODULE_CALL) or self.capture.is_training_or_explaining()
            )
            and not getattr(vars(model).get("forward"), "tracebench_patch", False)
        )

    def _calling(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        current = self._torch.nn.Module.__call__
        if current is not self._usual_call and getattr(run, "__func__", None) is self._usual_call:
            run = partial(current, model)  # torch.fx traces by replacing the call that we wrapped.
        if self._is_being_traced():
            return run(*args, **kwargs)
        if open_position():
            cuda = self._torch.cuda
            if (
                cuda.is_initialized() and cuda.is_current_stream_capturing()
            ):  # Reading a tensor breaks the graph.
                return run(*args, **kwargs)
            kind = model in self._models and not is_called_from(_MODULE_CALL) and self.kind_of(model)
            return (
                ModelCall(kind, model, "forward", run, args, kwargs).watch() if kind else run(*args, **kwargs)
            )
        call = partial(run, *args, **kwargs)
        with self.capture.faults.guard("record a torch module's call"):
            if self._may_decide(model, args, kwargs) and (watcher := self._watcher(model)):
                call = partial(watcher.watch, model, "forward", run, args, kwargs)
        return call()

    def _calling_compiled(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_being_traced():
            with self.capture.faults.guard("record a torch module's call"):
                if self._may_decide(model._orig_mod, args, kwargs):
                    self.capture.report_uncounted(_COMPILED)
        return run(*args, **kwargs)

    def _watcher(self, model: Any) -> Any:
        """The module's recorder, or None after noting why there is a gap."""
        if model not in self._models:
            return self.capture.report_uncounted(
                "a layer of a torch module was called by itself: call model(…), not its methods"
            )
        if isinstance(model, self._torch.fx.GraphModule | self._torch.jit.ScriptModule):
            return self.capture.report_uncounted(_COMPILED)
        if model.training:
            return self.capture.report_uncounted(
                "a torch module was called in training mode: call its eval()"
            )
        try:
            watcher_type = import_module("tracebench_torch.capturing.watcher").Watcher
        except ImportError:
            return self.capture.report_uncounted("recording a torch module needs TraceBench's `torch` extra")
        known, writer = self._models[model], self.capture.runs.writer()
        if known.watcher is None or known.watcher.writer is not writer:
            known.watcher, known.versions = watcher_type(writer, None), set()
        if len(known.versions) <= _MOST_VERSIONS:
            known.versions.add(sum(each._version for each in model.parameters() if not each.is_inference()))
        if (
            len(known.versions) > _MOST_VERSIONS
        ):  # Sealing each epoch's weights would slow training, and fill the store.
            return self.capture.report_uncounted(
                "a torch module's weights keep changing: put its validation inside tracebench.exclude()"
            )
        return known.watcher


def _package(module: object) -> str:
    return type(module).__module__.partition(".")[0]
