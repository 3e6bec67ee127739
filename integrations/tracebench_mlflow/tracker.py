"""The MLflow tracker's entry point. It loads with every command, so MLflow is imported only when a store needs it."""

import os
import sys
from pathlib import Path

from tracebench.adapter.trackers import (
    AccessOptions,
    ActiveRun,
    RunIdentity,
    Scope,
    ScopeHandle,
    TrackedRun,
    Tracker,
)
from tracebench.errors import BadInput
from tracebench.store.folder import is_absent
from tracebench.text.safe_text import mask_secrets
from tracebench_mlflow import locators
from tracebench_mlflow.backends.workspaces import with_workspace
from tracebench_mlflow.locators import EVERYTHING


class MlflowTracker(Tracker):
    """The tracker that resolves locators to MLflow runs and scopes."""

    def recognises(self, locator: str) -> bool:
        return locators.parse(locator) is not None

    def active(self) -> ActiveRun | None:
        mlflow = sys.modules.get("mlflow")
        if mlflow is None or (run := mlflow.active_run()) is None:
            return None
        from tracebench_mlflow.job import MlflowJob

        return MlflowJob(mlflow.get_tracking_uri(), run.info.run_id)

    def arguments_for(self, run: RunIdentity) -> list[str]:
        from tracebench_mlflow.backends.connect import address_of

        # Only the variable can have a password. Otherwise it proves nothing, since `set_tracking_uri` sets it too.
        uri = os.environ.get("MLFLOW_TRACKING_URI", "")
        has_password = mask_secrets(uri) != uri and address_of(uri) == run.address
        return [run.id] if has_password or not run.address else [run.id, "--tracking-uri", run.address]

    def scope(self, locator: str, access: AccessOptions) -> Scope | None:
        from tracebench_mlflow.backends.connect import connect
        from tracebench_mlflow.scope import MlflowScope

        uri = access.uri
        is_mlflow = access.from_handle or locator == EVERYTHING or locator.startswith("models:/")
        if access.from_handle:
            pass
        elif link := locators.scope_at(locator):
            uri, locator, is_mlflow = uri or link[0], link[1], True
        elif locators.is_store(locator):
            uri, locator, is_mlflow = locator, EVERYTHING, True
        elif ("://" in locator and not is_mlflow) or (
            os.path.isdir(locator) and not (access.tracker_is_named or is_mlflow)
        ):
            return None
        may_be_other_tracker = "/" in locator and not (is_mlflow or access.tracker_is_named)
        try:
            uri = uri or default_uri()
            backend = connect(uri, access)
            # One spelling for each store, or a run in two scopes would count twice.
            is_local = backend.address.startswith(("/", "sqlite"))
            place = backend.address if is_local else with_workspace(uri.strip().rstrip("/"))
            place = os.path.realpath(place) if os.path.isabs(place) else place
            scope = MlflowScope(
                backend, ScopeHandle("mlflow", locator, place), access.write, mask_secrets(uri)
            )
            if scope.experiments() or is_mlflow:
                return scope
        except BadInput:
            if not may_be_other_tracker:
                raise
        if may_be_other_tracker:
            return None
        raise scope.not_found()

    def configured_scopes(self, access: AccessOptions) -> list[ScopeHandle]:
        uri = access.uri or found_uri()
        return [ScopeHandle("mlflow", EVERYTHING, uri)] if uri else []

    def scope_containing(self, address: str) -> ScopeHandle | None:
        from tracebench_mlflow.backends.artifact_paths import local_path
        from tracebench_mlflow.backends.databases import sqlite_file

        path = local_path(address) or sqlite_file(address)
        return None if path and is_absent(path) else ScopeHandle("mlflow", EVERYTHING, address)

    def open(self, locator: str, access: AccessOptions) -> TrackedRun:
        from tracebench_mlflow.backends.connect import connect
        from tracebench_mlflow.run import open_target

        target = locators.parse(locator)
        if target is None:
            raise BadInput(f"'{locator}' does not name an MLflow run")
        backend = connect(access.uri or target.tracking_uri or default_uri(), access)
        return open_target(backend, target)


def default_uri() -> str:
    if uri := found_uri():
        return uri
    raise BadInput("there is no mlflow.db or mlruns here: pass --tracking-uri, or set MLFLOW_TRACKING_URI")


def found_uri() -> str | None:
    """Return the tracking URI that MLflow itself would use."""
    if (mlflow := sys.modules.get("mlflow")) and mlflow.is_tracking_uri_set():
        return str(mlflow.get_tracking_uri())
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if any(meta.parent.name.isdigit() for meta in Path("mlruns").glob("*/meta.yaml")):
        return "mlruns"
    if Path("mlflow.db").is_file():
        return "sqlite:///mlflow.db"
    return None
