"""Finds the calls of plain torch modules. `tracebench_torch` records them, and is imported at the first decision."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module
from itertools import compress
from pathlib import Path
from types import FrameType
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
_DYNAMO_CALL = "torch._dynamo.eval_frame"
_WATCHED_ELSEWHERE = ("transformers", "peft", "sentence_transformers")
_STORED_MODULES = "tracebench_torch.capturing.application_models"
_MAX_VERSIONS = 3
_COMPILED = "the calls of a compiled, exported or TorchScript module are not recorded"


class _WatchedModule:
    """The state of one watched module, in the run in which it last made a decision."""

    def __init__(self) -> None:
        self.watcher: Any = None
        self.versions: set[int] = set()
        """The distinct sums of its weights' write counters, over its calls."""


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
        self._models: WeakKeyDictionary[Any, _WatchedModule] = WeakKeyDictionary()
        self._layers: WeakSet[Any] = WeakSet()
        self._prepared: WeakSet[Any] = WeakSet()
        """The `_models`, and those that another instrumentor records."""
        self._revision = 0
        """The number of modules that have been added to `_prepared`."""
        self._usual_call = torch.nn.Module.__call__
        for name in ("eval", "load_state_dict"):
            self.patches.wrap(torch.nn.Module, name, self._on_prepare)
        self.patches.wrap(torch.nn.Module, "train", self._on_train)
        self.patches.when_imported(
            "torch.export.exported_program",
            lambda module: self.patches.wrap(module.ExportedProgram, "module", self._on_load),
        )
        self.patches.wrap(torch.nn.Module, "__setstate__", self._on_copy)
        for module, name in (
            (torch, "load"),
            (torch.jit, "load"),
            (torch.jit, "trace"),
            (torch.jit._recursive, "create_script_module"),
        ):
            self.patches.wrap(module, name, self._on_load)
        self.patches.when_imported(
            _DYNAMO_CALL,
            lambda module: self.patches.wrap(module.OptimizedModule, "__call__", self._on_compiled_call),
        )
        self.patches.when_imported(
            "torch._dynamo.output_graph",
            lambda module: self.patches.wrap(module.OutputGraph, "install_global_unsafe", self._on_graph),
        )
        self._watch_existing()

    def _watch_existing(self) -> None:
        """Watch the modules that were put in eval mode before autologging began."""
        base = self._torch.nn.Module
        modules = (each for each in gc.get_objects() if issubclass(type(each), base))
        ready = [each for each in modules if vars(each).get("training") is False]
        parts = {id(part) for each in ready for part in each.children()}
        for each in ready:
            if id(each) not in parts:
                self._watch(each)

    def kind_of(self, value: object) -> ModelKind | None:
        if not issubclass(type(value), self._torch.nn.Module) or _package(value) == "sentence_transformers":
            return None
        self._watch(value)
        with suppress(ImportError):
            return import_module(_STORED_MODULES).ApplicationModule()  # type: ignore[no-any-return]
        return None

    def load(self, folder: Path, trust_code: bool) -> Any:
        return import_module(_STORED_MODULES).load(folder, trust_code)

    def _on_prepare(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        """transformers 4 loads a model layer by layer, and those layers are no models."""
        if not self._is_being_traced() and (
            _package(model) in _WATCHED_ELSEWHERE or not is_called_from(("transformers.modeling_utils",))
        ):
            self._watch(model)
        return run(*args, **kwargs)

    def _on_copy(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> None:
        """A module that is unpickled or copied keeps its eval mode. Its parts came first, and are no models."""
        run(*args, **kwargs)
        if vars(model).get("training") is False and not self._is_being_traced():
            parts = list(model.children())
            # Patching the class of each of torch's own layers would slow every model down.
            self._watch(model, patches_class=bool(parts) or _package(model) != "torch")
            for part in parts:
                self._models.pop(part, None)
                self._prepared.discard(part)

    def _on_train(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        """`train(False)` is `eval()`. A module also calls it on each of its parts."""
        if False in (*args, *kwargs.values()) and not (
            self._is_being_traced() or is_called_from(_MODULE_CALL)
        ):
            self._watch(model)
        return run(*args, **kwargs)

    def _on_load(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        if isinstance(loaded := run(*args, **kwargs), self._torch.nn.Module):
            self._watch(loaded)
        return loaded

    def _watch(self, model: Any, patches_class: bool = True) -> None:
        if self._is_being_traced():
            return
        with self.capture.faults.guard("watch a torch module"):
            model = getattr(model, "_orig_mod", model)  # Look inside torch.compile's wrapper.
            if _package(model) in _WATCHED_ELSEWHERE:
                self._add_prepared(model)
            elif (model not in self._models or "__call__" not in vars(type(model))) and self._is_model(model):
                self._add_prepared(model)
                self._models.setdefault(model, _WatchedModule())
                self.expects_calls = True
                self._layers.update(layers := list(self._top_layers(model)))
                if not patches_class:
                    return
                if not layers and inspect.isfunction(inspect.getattr_static(type(model), "forward", None)):
                    self.patches.wrap(type(model), "forward", self._on_forward)
                for cls in {type(each) for each in (model, *layers)} - {self._torch.nn.Module}:
                    self.patches.wrap(cls, "__call__", self._on_call)

    def _add_prepared(self, model: Any) -> None:
        if model not in self._prepared:
            self._prepared.add(model)
            self._revision += 1

    def _top_layers(self, module: Any) -> Iterator[Any]:
        for each in module.children():
            if isinstance(each, self._torch.nn.ModuleList | self._torch.nn.ModuleDict):
                yield from self._top_layers(each)
            elif self._is_model(each):
                yield each

    def _is_model(self, module: Any) -> bool:
        """Losses and transforms are not models. A module that contains a transformers head is recorded at that head."""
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
        is_export = isinstance(model, self._torch.fx.GraphModule)  # An exported module has no mode.
        is_training = model.training and not is_export
        is_learning = self._torch.is_grad_enabled() and (
            is_training
            or any(getattr(each, "requires_grad", False) is True for each in (*args, *kwargs.values()))
        )
        return (
            not is_learning
            and self.capture.is_autologging
            and kwargs.get("labels") is None
            and not (is_inside_call() or self.capture.is_training_or_explaining())
        )

    def _is_decision(self, model: Any, args: Any, kwargs: Any) -> bool:
        return (
            (model in self._models or model in self._layers)
            and not is_called_from(_MODULE_CALL)
            and self._may_decide(model, args, kwargs)
            and not getattr(vars(model).get("forward"), "tracebench_patch", False)
        )

    def _on_call(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        current = self._torch.nn.Module.__call__
        if current is not self._usual_call and getattr(run, "__func__", None) is self._usual_call:
            run = partial(current, model)  # torch.fx traces by replacing the call that we wrapped.
        if self._is_being_traced():
            return run(*args, **kwargs)
        if open_position():
            cuda = self._torch.cuda
            if cuda.is_initialized() and cuda.is_current_stream_capturing():
                return run(*args, **kwargs)  # Reading a tensor would break the CUDA graph.
            kind = model in self._models and not is_called_from(_MODULE_CALL) and self.kind_of(model)
            return (
                ModelCall(kind, model, "forward", run, args, kwargs).watch() if kind else run(*args, **kwargs)
            )
        call = partial(run, *args, **kwargs)
        with self.capture.dropping_on_failure(args, kwargs):
            if self._is_decision(model, args, kwargs) and (watcher := self._watcher(model)):
                call = partial(watcher.watch, model, "forward", run, args, kwargs)
        return call()

    def _on_forward(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        """A module with no layers has no other call that would show that its `forward` was called by name."""
        if self._is_being_traced() or is_called_from(_MODULE_CALL):
            return run(*args, **kwargs)
        return self._on_call(run, model, args, kwargs)

    def _on_compiled_call(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_being_traced():
            with self.capture.dropping_on_failure(args, kwargs):
                if self._is_decision(model._orig_mod, args, kwargs):
                    self.capture.report_uncounted(_COMPILED)
        return run(*args, **kwargs)

    def _on_graph(self, install: Callable[..., Any], output: Any, args: Any, kwargs: Any) -> Any:
        """A compiled function runs a graph in place of its modules' calls, so the finished graph is watched."""
        with self.capture.faults.guard("watch a compiled function"):
            if args[0].startswith("__compiled_fn") and not output.export:
                args = args[0], self._watched_graph(args[1], output)
        return install(*args, **kwargs)

    def _watched_graph(self, graph: Callable[..., Any], output: Any) -> Any:
        """One graph serves every module of a class, so the module is found by the weights that the graph is given."""
        nn = self._torch.nn
        # torch 2.4 keeps the modules in the graph, and later versions pass their weights to it.
        held = [each for each in output.nn_modules.values() if isinstance(each, nn.Module)]
        held_ids = {id(weight) for each in held for weight in each.parameters()}
        is_weight = [isinstance(each.example, nn.Parameter) for each in output.graphargs]
        if not (held_ids or any(is_weight)):
            return graph
        # An optimizer's graph has the weights too, but calls no module.
        calls_modules = any(node.meta.get("nn_module_stack") for node in output.graph.nodes)

        @lru_cache(maxsize=8)
        def owners(weight_ids: tuple[int, ...], _revision: int) -> "WeakSet[Any]":
            ids = held_ids.union(weight_ids)
            return WeakSet(each for each in self._prepared if not ids.isdisjoint(map(id, each.parameters())))

        def run(*args: Any) -> Any:
            try:
                inputs = [each for each, is_one in zip(args, is_weight, strict=False) if not is_one]
                models = owners(tuple(map(id, compress(args, is_weight))), self._revision)
                candidates = (each for each in models if calls_modules or not each.training)
                if (
                    any(self._may_decide(each, inputs, {}) for each in candidates)
                    and not _is_inside_module_call()
                ):
                    self.capture.report_uncounted(_COMPILED)
            except Exception as error:
                self.capture.faults.report("count a compiled function's calls", error)
            return graph(*args)

        return self._torch.compiler.disable(run)

    def _watcher(self, model: Any) -> Any:
        """Return the module's `Watcher`, or report a gap and return None."""
        if model not in self._models:
            return self.capture.report_uncounted(
                "a layer of a torch module was called by itself", "call model(…), not its methods"
            )
        if isinstance(model, self._torch.fx.GraphModule | self._torch.jit.ScriptModule):
            return self.capture.report_uncounted(_COMPILED)
        if model.training:
            return self.capture.report_uncounted(
                "a torch module was called in training mode", "call its eval() first"
            )
        try:
            watcher_type = import_module("tracebench_torch.capturing.watcher").Watcher
        except ImportError:
            return self.capture.report_uncounted(
                "recording a torch module needs TraceBench's `torch` extra", 'pip install "tracebench[torch]"'
            )
        watched, writer = self._models[model], self.capture.runs.writer()
        if watched.watcher is None or watched.watcher.writer is not writer:
            watched.watcher, watched.versions = watcher_type(writer, None), set()
        if len(watched.versions) <= _MAX_VERSIONS:
            watched.versions.add(sum(each._version for each in model.parameters() if not each.is_inference()))
        # Storing each epoch's weights would slow training, and fill the store.
        if len(watched.versions) > _MAX_VERSIONS:
            return self.capture.report_uncounted(
                "a torch module's weights keep changing", "put its validation inside tracebench.exclude()"
            )
        return watched.watcher


def _is_inside_module_call() -> bool:
    """Whether the running graph is part of a module's own call, which has been judged, and not of a compiled function."""
    is_inside = False
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if (module := frame.f_globals.get("__name__")) in _MODULE_CALL:
            is_inside = True
        elif module == _DYNAMO_CALL and frame.f_code.co_name != "__call__":
            is_inside = False
        frame = frame.f_back
    return is_inside


def _package(module: object) -> str:
    return type(module).__module__.partition(".")[0]
