"""Describe an MLflow run's activity other than decisions, and find its source code."""

import posixpath
from collections.abc import Collection

from tracebench.discovery.logged_files import name_artifacts
from tracebench.evidence.record import Activity, Evidence, State
from tracebench_mlflow.backends.interface import Run

_LOG_CODE = "mlflow.log_artifact(__file__)  # or run the job from a git checkout"


def activity_of(run: Run, files: Collection[str], has_model_files: bool) -> Activity:
    script = posixpath.basename(run.tags.get("mlflow.source.name", "").replace("\\", "/"))
    names_a_model = any(value.startswith(("models:/", "runs:/")) for value in run.params.values())
    has_other_input = not set(run.model_inputs) <= set(run.model_outputs)
    return Activity(
        logged_model=bool(run.model_outputs or has_model_files),
        used_model=names_a_model or has_other_input or "tracebench.loaded" in run.tags,
        metrics=run.metrics,
        files=files,
        labels=(run.name, script, *(each.context for each in run.datasets)),
        code=_code(run, [each for each in files if each.endswith((".py", ".ipynb"))]),
    )


def _code(run: Run, sources: list[str]) -> Evidence:
    if sources:
        return Evidence(State.STORED, name_artifacts(sources), collectable=run.deleted)
    if not (commit := run.tags.get("mlflow.source.git.commit")):
        return Evidence(State.MISSING, "no commit or source file is logged", _LOG_CODE)
    dirty, source_tag = run.tags.get("mlflow.source.git.dirty"), run.tags.get("tracebench.source", "")
    if str(dirty).lower() == "true" or source_tag.endswith("(changed)"):
        why = f"commit {commit[:12]}, with changes that were not kept"
        return Evidence(State.LOST, why, "commit before you run the job")
    unsure = "" if dirty or source_tag else "; the run does not say whether its checkout had changes"
    return Evidence(State.PINNED, f"commit {commit[:12]}, if your repository keeps it{unsure}", _LOG_CODE)
