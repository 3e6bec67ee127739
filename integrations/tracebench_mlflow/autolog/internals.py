"""All that the hooks need of MLflow's internals. It has no entry point for a run's end, or a model's load."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tracebench.capture.patching import Around, patch, when_imported

if TYPE_CHECKING:
    from tracebench_mlflow.autolog.hooks import Autolog

FLAVORS = ("pyfunc", "sklearn", "xgboost", "lightgbm", "catboost", "statsmodels", "pytorch", "transformers")
_DOWNLOAD = "_download_artifact_from_uri"
_NOT_A_JOB = ("_MLFLOW_SERVER_FILE_STORE", "MLFLOW_IN_CAPTURE_MODULE_PROCESS")


def is_mlflows_own_process() -> bool:
    """Its server, and the process in which it infers a model's requirements, load us too."""
    return any(name in os.environ for name in _NOT_A_JOB)


def _patches(hooks: "Autolog") -> dict[str, dict[str, Around]]:
    patches: dict[str, dict[str, Around]] = {
        "mlflow.tracking._tracking_service.client": {
            "TrackingServiceClient.set_terminated": hooks.run_ending
        },
        "mlflow.tracking.client": {"MlflowClient.load_prompt": hooks.prompt_loading},
        "mlflow.utils.gorilla": dict.fromkeys(("apply", "revert"), hooks.class_patching),
        "mlflow.models.model": {"Model.log": hooks.model_logging},
        "mlflow.store.artifact.models_artifact_repo": {
            "ModelsArtifactRepository._get_model_uri_infos": hooks.version_resolving
        },
        **{
            f"mlflow.{flavor}": {"load_model": hooks.model_loading, _DOWNLOAD: hooks.model_downloading}
            for flavor in FLAVORS
        },
    }
    patches["mlflow.pyfunc"]["PyFuncModel.predict"] = hooks.predicting
    return patches


def install(hooks: "Autolog") -> None:
    """Each module is patched once it has been imported: doing it sooner would be circular."""

    def apply(name: str, wanted: dict[str, Around]) -> Callable[[Any], None]:
        def to(module: Any) -> None:
            for path, around in wanted.items():
                owner, _, attribute = path.rpartition(".")
                holder = getattr(module, owner, None) if owner else module
                if not callable(getattr(holder, attribute, None)):
                    return hooks.turn_off(f"this MLflow has no {name}.{path}")
                patch(holder, attribute, around)
            return None

        return to

    for name, wanted in _patches(hooks).items():
        when_imported(name, apply(name, wanted))


def require_all(hooks: "Autolog") -> None:
    """Call it after `import mlflow`: a module that has been renamed would never be imported, nor patched."""
    fluent = importlib.import_module("mlflow.tracking.fluent")
    absent = [name for name in _patches(hooks) if name.count(".") > 1 and name not in sys.modules]
    absent += [name for name in ("_get_latest_active_run", "_active_run_stack") if not hasattr(fluent, name)]
    if absent:
        hooks.turn_off(f"this MLflow has no {absent[0]}")


def current_run() -> Any:
    """This thread's run, else that of the thread which started one last."""
    fluent = sys.modules["mlflow.tracking.fluent"]
    return fluent.active_run() or fluent._get_latest_active_run()


def open_runs() -> list[Any]:
    """At exit MLflow ends only the innermost."""
    stacks = sys.modules["mlflow.tracking.fluent"]._active_run_stack.get_all_thread_values()
    return [run for stack in stacks.values() for run in reversed(stack)]


def is_chosen_evaluator() -> bool:
    """MLflow asks `can_evaluate` twice: to pick default evaluators, and before it runs a chosen one."""
    return sys._getframe(2).f_code.co_name == "_evaluate"
