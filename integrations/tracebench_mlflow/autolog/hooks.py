"""Autologging under MLflow. MLflow has no entry point for a run's end, so this wraps a few of its internals.

Every hook calls MLflow's own function exactly as the job did, and no fault of ours gets out.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

from tracebench.adapter.hooks import TrackerHooks
from tracebench.adapter.models import JobCapture, ModelCall, ModelKind, outermost_call
from tracebench.adapter.steps import unrecorded
from tracebench.adapter.trackers import ActiveRun
from tracebench.process.exit_notice import ExitNotice
from tracebench.process.patches import Wrapper, wrap_again
from tracebench.store.blobs import digest_of
from tracebench_mlflow.autolog.pins import FLAVORS, Pyfunc, pin_model, pin_prompt, served
from tracebench_mlflow.autolog.prompts import PromptReads
from tracebench_mlflow.autolog.traces import MlflowTrace
from tracebench_mlflow.job import MlflowJob, open_service_run, runtime_tags
from tracebench_mlflow.supported import MLFLOW
from tracebench_mlflow.tracker import found_uri

_TRACKED = ("models:/", "runs:/", "prompts:/")
_PROCESSOR = "mlflow.tracing.processor.base_mlflow"  # MLflow imports it for its first trace.
_FLUENT = "mlflow.tracking.fluent"
_is_logging_model: ContextVar[bool] = ContextVar("tracebench_logging_model", default=False)
_current_load: ContextVar[dict[str, Any] | None] = ContextVar("tracebench_loading_model", default=None)

Original = Callable[..., Any]


class MlflowHooks(TrackerHooks):
    """Reports when MLflow's runs start and end, and pins the models and prompts that a job loads."""

    versions = MLFLOW
    non_deciding_callers = (
        "mlflow.sklearn.utils",
        "mlflow.utils.autologging_utils",
        "mlflow.models.signature",
    )  # They predict to log training metrics, or to infer a signature.
    _is_on, _is_checked, _has_had_run = True, False, False

    def is_trackers_process(self) -> bool:
        """Detect MLflow's server and its requirements-inference process, which also load the plugin."""
        return "_MLFLOW_SERVER_FILE_STORE" in os.environ or "MLFLOW_IN_CAPTURE_MODULE_PROCESS" in os.environ

    def _wrappers(self) -> dict[str, dict[str, Wrapper]]:
        load_wrappers: dict[str, Wrapper] = {
            "load_model": self._load_model,
            "_download_artifact_from_uri": partial(_note_load_result, "folder"),
        }
        return {
            "mlflow.tracking._tracking_service.client": {
                "TrackingServiceClient.set_terminated": self._on_run_end
            },
            _FLUENT: {"ActiveRun.__init__": self._on_run_start},
            "mlflow.tracking.client": {"MlflowClient.load_prompt": self._load_prompt},
            _PROCESSOR: {"BaseMlflowSpanProcessor.on_end": self._on_span_end},
            "mlflow.tracing.client": {"TracingClient.delete_traces": self._delete_traces},
            "mlflow.utils.gorilla": dict.fromkeys(("apply", "revert"), self._after_mlflow_patch),
            "mlflow.models.model": {"Model.log": _log_model},
            "mlflow.store.artifact.models_artifact_repo": {
                "ModelsArtifactRepository._get_model_uri_infos": partial(_note_load_result, "resolved")
            },
            **{f"mlflow.{flavor}": load_wrappers for flavor in FLAVORS},
            "mlflow.pyfunc": {
                **load_wrappers,
                "PyFuncModel.predict": self.on_predict,
                "PyFuncModel.unwrap_python_model": self._unwrap_model,
                "PyFuncModel.predict_stream": self._predict_stream,
                "PyFuncModel.__reduce_ex__": self.capture.on_pickle,
            },
        }

    def patch(self) -> None:
        self.capture = JobCapture.current()
        self._prompts = PromptReads(self.capture, self.patches)
        if run := self.active_run():
            self.capture.runs.start(run)
        for name, wrappers in self._wrappers().items():
            self.patches.when_imported(name, partial(self._wrap_all, wrappers))
        self.patches.when_imported("mlflow.entities.model_registry.prompt_version", self._prompts.watch)
        self.patches.when_imported("mlflow.pyfunc.backend", self._watch_serving)

    def _watch_serving(self, module: Any) -> None:
        with self.capture.faults.guard("find which model version is served"):
            self.patches.wrap(module.PyFuncBackend, "serve", _serve)
            self.patches.wrap(module.scoring_server, "get_cmd", _server_command)

    def kind_of(self, value: object) -> ModelKind | None:
        is_pyfunc = type(value).__name__ == "PyFuncModel" and type(value).__module__ == "mlflow.pyfunc"
        return Pyfunc() if is_pyfunc else None

    def _wrap_all(self, wrappers: dict[str, Wrapper], module: Any) -> None:
        for path, wrapper in wrappers.items():
            owner, _, name = path.rpartition(".")
            target = getattr(module, owner, None) if owner else module
            if callable(getattr(target, name, None)):
                self.patches.wrap(target, name, wrapper)
            else:
                self._turn_off(f"{module.__name__}.{path}")

    def _turn_off(self, absent: str) -> None:
        self._is_on = False
        ExitNotice.current().stop()
        self.capture.faults.report("watch this job, so autologging is off", f"this MLflow has no {absent}")

    def _is_watching(self) -> bool:
        if not hasattr(sys.modules.get("mlflow"), "end_run"):  # It is not imported, or is still importing.
            return False
        if not self._is_checked:  # A module that has been renamed would never be imported, nor patched.
            self._is_checked = True
            absent = [
                name
                for name in self._wrappers()
                if name.count(".") > 1 and name not in (*sys.modules, _PROCESSOR)
            ]
            absent += (
                name
                for name in ("_get_latest_active_run", "_active_run_stack")
                if not hasattr(sys.modules.get(_FLUENT), name)
            )
            if absent:
                self._turn_off(absent[0])
        return self._is_on and not _is_logging_model.get()

    def start_tags(self) -> dict[str, str]:
        with self.capture.faults.guard("describe the runtime"):
            return runtime_tags() if self._is_watching() else {}
        return {}

    def active_run(self) -> MlflowJob | None:
        """Return this thread's active run, or else the one most recently started in any thread."""
        if not self._is_watching():
            return None
        fluent = sys.modules[_FLUENT]
        run = fluent.active_run() or fluent._get_latest_active_run()
        return MlflowJob(sys.modules["mlflow"].get_tracking_uri(), run.info.run_id) if run else None

    def open_run(self, has_rival: bool) -> MlflowJob | None:
        """Open a run only if the job has a store. If it imported another tracker too, it must also have used MLflow."""
        uris = [uri for pin in self.capture.pins.of_run(None) for uri in pin.uris]
        named = getattr(sys.modules.get("mlflow.tracking._tracking_service.utils"), "_tracking_uri", None)
        is_chosen = named or self._has_had_run or any(uri.startswith(_TRACKED) for uri in uris)
        is_at_hand = uris or "MLFLOW_TRACKING_URI" in os.environ or ("mlflow" in sys.modules and found_uri())
        is_used = is_chosen or (is_at_hand and not has_rival)
        return open_service_run(self.capture.settings.experiment) if is_used and self._is_on else None

    def on_model_use(self, run: ActiveRun, uris: Sequence[str]) -> None:
        """Label the run now, so that `audit models:/NAME` finds it even if the job is killed."""
        if names := ",".join(uri for uri in uris if uri.startswith("models:/")):
            with self.capture.faults.guard("tag the run with its model's name"):
                run.open().set_labels({f"loaded.{digest_of(names.encode())[:8]}": names})

    def finish(self, uri: str, run_id: str) -> None:
        if self._is_watching():
            self.capture.runs.finish(MlflowJob(uri, run_id))

    def on_exit(self) -> None:
        if self._is_watching():
            mlflow = sys.modules["mlflow"]
            mlflow.end_run()  # As MLflow's own exit hook would, whichever runs first. It ends only the innermost.
            for stack in sys.modules[_FLUENT]._active_run_stack.get_all_thread_values().values():
                for run in reversed(stack):
                    self.finish(mlflow.get_tracking_uri(), run.info.run_id)

    def _on_run_start(self, original: Original, run: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        if self._is_watching():
            self._has_had_run = True
            self.capture.runs.start(MlflowJob(sys.modules["mlflow"].get_tracking_uri(), run.info.run_id))

    def _on_run_end(self, original: Original, client: Any, args: Any, kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            with self.capture.faults.guard("seal and audit the run"):
                self.finish(client.tracking_uri, args[0] if args else kwargs["run_id"])

    def _on_span_end(self, original: Original, processor: Any, args: Any, kwargs: Any) -> Any:
        with self.capture.faults.guard("record a trace"):
            if (span := args[0] if args else kwargs["span"]).parent is None and self._is_watching():
                manager = processor._trace_manager
                with manager.get_trace(
                    manager.get_mlflow_trace_id_from_otel_id(span.context.trace_id)
                ) as trace:
                    ended = trace and MlflowTrace(trace)
                    if trace:
                        self._prompts.tag(trace.info)
                if ended:
                    self._has_had_run = True
                    self.capture.runs.traces.on_end(ended)
        return original(*args, **kwargs)

    def _delete_traces(self, original: Original, _: object, args: Any, kwargs: Any) -> Any:
        """An evaluation deletes the traces that it made along the way. They were not dropped."""
        self.capture.runs.traces.forget(kwargs.get("trace_ids") or ())
        return original(*args, **kwargs)

    def _load_model(self, original: Original, _: object, args: Any, kwargs: Any) -> Any:
        if not self._is_watching():
            return original(*args, **kwargs)
        token = _current_load.set(load := {"uri": args[0] if args else kwargs.get("model_uri")})
        try:
            with outermost_call(), unrecorded():  # A model that warms itself up makes no decision.
                model = original(*args, **kwargs)
        finally:
            _current_load.reset(token)
        with self.capture.faults.guard("store a model that the job loaded"), unrecorded():
            self.expects_calls = True
            config = args[3] if len(args) > 3 else kwargs.get("model_config")
            pin_model(self.capture, model, original.__module__.removeprefix("mlflow."), load, config)
        return model

    def _load_prompt(self, original: Original, _: object, args: Any, kwargs: Any) -> Any:
        prompt = original(*args, **kwargs)
        with self.capture.faults.guard("store a prompt that the job loaded"):
            if prompt is not None and self._is_watching():
                pin_prompt(self.capture, str(args[0] if args else kwargs.get("name_or_uri")), prompt)
                self._prompts.note(prompt)
        return prompt

    def on_predict(self, original: Original, model: Any, args: Any, kwargs: Any) -> Any:
        if not self.capture.pins.latest(model) and hasattr(model._model_impl, "sklearn_model"):
            return original(*args, **kwargs)  # It is a copy, and the estimator inside it is watched.
        return ModelCall(Pyfunc(), model, "predict", original, args, kwargs).watch()

    def _unwrap_model(self, original: Original, model: Any, args: Any, kwargs: Any) -> Any:
        inner = original(*args, **kwargs)
        with self.capture.faults.guard("watch an unwrapped model"):
            self.patches.wrap(type(inner), "predict", self._predict_unwrapped)
        return inner

    def _predict_unwrapped(self, original: Original, model: Any, args: Any, kwargs: Any) -> Any:
        self.capture.report_uncounted(
            "a call of an unwrapped PythonModel is not recorded", "call the loaded model's own predict"
        )
        with outermost_call():
            return original(*args, **kwargs)

    def _predict_stream(self, original: Original, model: Any, args: Any, kwargs: Any) -> Any:
        return ModelCall(Pyfunc(), model, "predict_stream", original, args, kwargs).watch_stream()

    def _after_mlflow_patch(self, original: Original, _: object, args: Any, kwargs: Any) -> Any:
        """Reapply our wrappers after MLflow's own autologging patches or restores a method.

        The method that it restores may predate our wrapper.
        """
        result = original(*args, **kwargs)
        with self.capture.faults.guard(
            "restore its hooks after MLflow replaced a method, so predictions may go unrecorded"
        ):
            wrap_again(args[0].destination)
        return result


def installed_hooks() -> MlflowHooks | None:
    return cast(MlflowHooks | None, JobCapture.current().runs.hooks.get("mlflow"))


def _log_model(original: Original, _: object, args: Any, kwargs: Any) -> Any:
    """Ignore calls during `log_model`, where MLflow loads the model and predicts on its input example."""
    token = _is_logging_model.set(True)
    try:
        with outermost_call():
            return original(*args, **kwargs)
    finally:
        _is_logging_model.reset(token)


def _serve(original: Original, _: object, args: Any, kwargs: Any) -> Any:
    """`mlflow models serve` resolves the URI, and starts a server that is given only the downloaded folder."""
    token = _current_load.set({"uri": args[0] if args else kwargs.get("model_uri")})
    try:
        return original(*args, **kwargs)
    finally:
        _current_load.reset(token)


def _server_command(original: Original, _: object, args: Any, kwargs: Any) -> Any:
    command, environment = original(*args, **kwargs)
    if load := _current_load.get():
        environment.update(served({**load, "folder": args[0] if args else kwargs.get("model_uri")}))
    return command, environment


def _note_load_result(name: str, original: Original, _: object, args: Any, kwargs: Any) -> Any:
    """Remember a result from inside `load_model`: the version that it resolved, or the folder that it downloaded."""
    result = original(*args, **kwargs)
    if load := _current_load.get():
        load.setdefault(name, result)
    return result
