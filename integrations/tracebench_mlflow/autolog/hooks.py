"""Autologging. Every hook calls MLflow's own function exactly as the job did, and no fault of ours gets out."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracebench.capsule.format import payloads
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.recorder import Recorder
from tracebench.capture import autologging
from tracebench.capture.calls import is_inside_call, outermost_call
from tracebench.config import load_settings
from tracebench.evidence.record import Component
from tracebench.parallel import wait_for_workers
from tracebench_mlflow.autolog import internals, pinning, plugin
from tracebench_mlflow.autolog.pinning import Loaded
from tracebench_mlflow.autolog.starting import open_service_run, runtime_tags
from tracebench_mlflow.autolog.watched import WatchedModels
from tracebench_mlflow.tracker import job_run

if TYPE_CHECKING:
    from tracebench_mlflow.autolog.session import Session

_SERVICE = "service"


@cache
def install() -> "Autolog | None":
    if internals.is_mlflows_own_process():
        return None
    hooks = Autolog()
    internals.install(hooks)
    autologging.watch("mlflow", hooks.current_recorder, hooks.faults)
    plugin.hooks = hooks
    atexit.register(hooks.exiting)
    os.register_at_fork(before=hooks.forking, after_in_child=hooks.forked)
    return hooks


class Autolog:
    def __init__(self) -> None:
        self.settings = load_settings()
        self._is_on, self._is_checked = True, False
        self._lock = threading.RLock()
        self._thread = threading.local()
        self.faults = Faults(self.settings.raise_errors)
        self._sessions: dict[str, Session] = {}
        self._service: tuple[str, str] | None = None
        self._inherited: Session | None = None
        self._loaded: dict[tuple[str | None, tuple[str, ...]], Loaded] = {}
        self._models = WatchedModels(self._predict, self._lose_sight)
        self._unseen: set[str | None] = set()
        """Runs with calls that we cannot count. None, for outside any run, bears on every later one."""

    def turn_off(self, why: str) -> None:
        if self._is_on:
            self._is_on = False
            self.faults.report("watch this job, so autologging is off", why)

    def _is_watching(self) -> bool:
        if not self._is_checked:
            self._is_checked = True
            internals.require_all(self)
        return self._is_on and not getattr(self._thread, "is_logging", False)

    def start_tags(self) -> dict[str, str]:
        with self.faults.guard("describe the runtime"):
            return runtime_tags() if self._is_watching() else {}
        return {}

    def model_logging(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """MLflow loads a model that it logs, and predicts on its example. Those are no decisions."""
        was, self._thread.is_logging = getattr(self._thread, "is_logging", False), True
        try:
            return original(*args, **kwargs)
        finally:
            self._thread.is_logging = was

    def version_resolving(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        resolved = original(*args, **kwargs)
        if load := getattr(self._thread, "load", None):
            load.setdefault("resolved", resolved)
        return resolved

    def model_downloading(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        folder = original(*args, **kwargs)
        if load := getattr(self._thread, "load", None):
            load.setdefault("folder", folder)
        return folder

    def model_loading(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_watching():
            return original(*args, **kwargs)
        outer, load = (
            getattr(self._thread, "load", None),
            {"uri": args[0] if args else kwargs.get("model_uri")},
        )
        self._thread.load = load
        try:
            with outermost_call():  # A model that warms itself up makes no decision.
                model = original(*args, **kwargs)
        finally:
            self._thread.load = outer
        with self.faults.guard("pin a model that was loaded"):
            config = args[3] if len(args) > 3 else kwargs.get("model_config")
            self._pin_model(model, original.__module__.removeprefix("mlflow."), load, config)
        return model

    def _pin_model(self, model: Any, flavor: str, load: Mapping[str, Any], config: object) -> None:
        name, version, _ = load.get("resolved") or (None, None, None)
        uris = tuple(dict.fromkeys([str(load["uri"]), *([f"models:/{name}/{version}"] if name else [])]))
        loaded = pinning.unstored(Component.MODEL, uris, self._run_id())
        try:
            if isinstance(config, str | Path):
                config = sys.modules["yaml"].safe_load(Path(config).read_text())
            call = {"flavor": flavor, "model_config": payloads.plain(config)}
            loaded = pinning.pin_model(uris, Path(load["folder"]), loaded.run, call)
        finally:
            self._loaded[loaded.run, uris] = loaded
            self._models.add(model, flavor, loaded)

    def _lose_sight(self, why: str) -> None:
        with self.faults.guard("count a call that is not recorded"):
            if self._is_watching() and not is_inside_call():
                self._unseen.add(self._run_id())
                self.faults.report("count every decision", why)

    def class_patching(self, original: Callable[..., Any], patch: Any) -> Any:
        result = original(patch)
        with self.faults.guard("keep watching a loaded model"):
            self._models.wrap_again(patch.destination)
        return result

    def prompt_loading(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prompt = original(*args, **kwargs)
        with self.faults.guard("pin a prompt that was loaded"):
            if prompt is not None and self._is_watching():
                asked = str(args[1] if len(args) > 1 else kwargs.get("name_or_uri"))
                uris = tuple(dict.fromkeys([*([asked] if asked.startswith("prompts:/") else []), prompt.uri]))
                key, text = (self._run_id(), uris), prompt.template
                if key not in self._loaded or self._loaded[key].call.get("template") != text:
                    self._loaded[key] = pinning.pin_prompt(uris, text, key[0])
        return prompt

    def predicting(self, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._predict(model, "predict", partial(original, model), args, kwargs)

    def _predict(
        self, model: Any, method: str, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if (loaded := self._models.get(model)) is None:
            return run(*args, **kwargs)
        with outermost_call() as is_outermost:
            if not (is_outermost and self._is_watching()):
                return run(*args, **kwargs)
            from tracebench_mlflow.autolog.predictions import Prediction

            prediction, fault = None, None
            try:
                prediction = Prediction(loaded, method, args, kwargs)
            except Exception as error:
                fault = error
            result = run(*args, **kwargs)
        with self.faults.guard("record a prediction"):
            writer = self.session().writer
            try:
                if prediction is None:
                    raise fault or RuntimeError
                prompts = [
                    each for each in self._loaded_for(self._run_id()) if each.component is Component.PROMPT
                ]
                prediction.record(writer, result, prompts, self.settings.subject_column)
            except Exception as error:
                writer.drop(prediction.size if prediction else 1, error)
        return result

    def current_recorder(self) -> Recorder | None:
        return self.session().recorder if self._is_watching() else None

    def _run_id(self) -> str | None:
        run = internals.current_run()
        return run.info.run_id if run else None

    def _loaded_for(self, run_id: str | None) -> list[Loaded]:
        return [each for each in list(self._loaded.values()) if each.run in (None, run_id)]

    def session(self) -> "Session":
        """That of the active run, or else of a run that we open."""
        run_id, mlflow = self._run_id(), sys.modules["mlflow"]
        with self._lock:
            if run_id is None and self._inherited:
                return self._inherited
            if run_id is None and _SERVICE not in self._sessions:
                with self.faults.guard("open a run for these decisions, so they stay in the local store"):
                    self._service = open_service_run(self.settings.experiment)
                return self._session(_SERVICE, self._service)
            return self._session(run_id or _SERVICE, (mlflow.get_tracking_uri(), run_id or ""))

    def _session(self, key: str, place: tuple[str, str] | None) -> "Session":
        from tracebench_mlflow.autolog.session import Session

        if key not in self._sessions:
            self._sessions[key] = Session(job_run(*place) if place else None, self.settings, self.faults)
        return self._sessions[key]

    def forking(self) -> None:
        """Workers end without exit hooks, so they write to a recording that this process will seal."""
        self._thread.for_child = None
        expects_decisions = self._models.has_had_any or "transformers.modeling_utils" in sys.modules
        if expects_decisions and "mlflow" in sys.modules and self._is_watching():
            with self.faults.guard("prepare for a forked worker"):
                self._thread.for_child = self.session()

    def forked(self) -> None:
        self._lock, self._sessions = threading.RLock(), {}
        self._inherited, self._service = getattr(self._thread, "for_child", None), None

    def run_ending(self, original: Callable[..., Any], client: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(client, *args, **kwargs)
        finally:
            with self.faults.guard("seal and audit the run"):
                self.finish(client.tracking_uri, args[0] if args else kwargs["run_id"])

    def finish(self, uri: str, run_id: str) -> None:
        """Seal, audit, attach. The job waits no longer than the settings allow."""
        from tracebench.capture.finishing import within

        if self._is_watching():
            within(self.settings.finish_seconds, partial(self._finish, uri, run_id), run_id)

    def _finish(self, uri: str, run_id: str) -> None:
        from tracebench.audit.assessment import attach_audit, audit_run

        key = _SERVICE if self._service and self._service[1] == run_id else run_id
        with self._lock:
            session, loaded = self._session(key, (uri, run_id)), self._loaded_for(run_id)
            del self._sessions[key]
            has_unseen_calls = not self._unseen.isdisjoint((run_id, None))
            self._unseen.discard(run_id)
            self._service = None if key == _SERVICE else self._service
            self._loaded = {name: each for name, each in self._loaded.items() if each.run != run_id}
        session.finish(loaded, has_unseen_calls)
        run = job_run(uri, run_id).open()
        run.set_labels({name.removeprefix("tracebench."): value for name, value in runtime_tags().items()})
        if uris := [each for model in loaded for each in model.uris if each.startswith("models:/")]:
            run.set_labels({"loaded": ",".join(dict.fromkeys(uris))[:5000]})  # For `audit models:/NAME`.
        attach_audit(run, audit_run(run, self.settings))

    def exiting(self) -> None:
        if "mlflow.tracking.fluent" not in sys.modules or not self._is_watching():
            return
        mlflow = sys.modules["mlflow"]
        with self.faults.guard("seal and audit the run"):
            wait_for_workers()
            mlflow.end_run()  # As MLflow's own exit hook would, whichever of the two runs first.
            left = [run.info.run_id for run in internals.open_runs()] + [
                key for key in self._sessions if key != _SERVICE
            ]
            for run_id in dict.fromkeys(left):
                self.finish(mlflow.get_tracking_uri(), run_id)
        with self.faults.guard("seal and audit the run"):
            if self._service:
                uri, run_id = self._service
                try:
                    job_run(uri, run_id).open()  # Fails fast where MLflow would retry for minutes.
                except Exception:
                    self._sessions.pop(_SERVICE).recorder.close()
                    raise
                mlflow.MlflowClient(uri).set_terminated(run_id)
        for session in list(self._sessions.values()):
            session.recorder.close()
        pinning.release_pins()
