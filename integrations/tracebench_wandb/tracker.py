"""`WandbTracker`, the entry point. Every command loads it, so the SDK is imported only when a run needs it."""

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
from tracebench.errors import BadInput, Unreachable, import_extra
from tracebench.store.folder import is_absent
from tracebench_wandb.evidence.source import NAMESPACE
from tracebench_wandb.locators import find_log, is_mistyped_path, parse_project_locator, parse_run_locator


def _locator_of(run_id: str, address: str) -> str:
    return f"{address}/runs/{run_id}" if "://" in address else address


class WandbTracker(Tracker):
    """The tracker that resolves locators to W&B runs and scopes."""

    def recognises(self, locator: str) -> bool:
        return bool(locator and (find_log(Path(locator)) or parse_run_locator(locator)))

    def active(self) -> ActiveRun | None:
        run = getattr(sys.modules.get("wandb"), "run", None)
        if run is None or run.disabled:
            return None
        from tracebench_wandb.autolog.live_run import WandbJob

        return WandbJob(run)

    def arguments_for(self, run: RunIdentity) -> list[str]:
        return [_locator_of(run.id, run.address)]

    def scope(self, locator: str, access: AccessOptions) -> Scope | None:
        # A folder wins over a project of the same name, unless a handle names the project's server.
        is_folder = os.path.isdir(locator) and not (access.from_handle and access.uri)
        project = None if is_folder else parse_project_locator(locator)
        if project and not (access.tracker_is_named or access.from_handle) and is_mistyped_path(locator):
            raise BadInput(f"there is no folder {locator}: for a W&B project, write wandb:{locator}")
        if not (project or os.path.isdir(locator)):
            return None
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if access.many_runs:
            os.environ.setdefault("WANDB_HTTP_TIMEOUT", "60")
        import_extra("wandb", "wandb", "reading W&B runs")
        from tracebench_wandb.offline.scope import FolderScope
        from tracebench_wandb.server.scope import ProjectScope

        if project:
            return ProjectScope(access.uri if access.from_handle else project[0], *project[1:])
        return FolderScope(Path(locator))

    def configured_scopes(self, access: AccessOptions) -> list[ScopeHandle]:
        entity, project = os.environ.get("WANDB_ENTITY"), os.environ.get("WANDB_PROJECT")
        is_online = os.environ.get("WANDB_MODE") not in ("offline", "dryrun", "disabled")
        handles = [ScopeHandle("wandb", f"{entity}/{project}")] if entity and project and is_online else []
        folder = Path(os.environ.get("WANDB_DIR") or ".", "wandb").resolve()
        if any(folder.glob(f"*/files/{NAMESPACE}")):
            handles.append(ScopeHandle("wandb", str(folder)))
        return handles

    def scope_containing(self, address: str) -> ScopeHandle | None:
        if project := parse_project_locator(address):
            return ScopeHandle("wandb", "/".join(project[1:]), project[0])
        folder = os.path.dirname(address)
        return None if is_absent(folder) else ScopeHandle("wandb", folder)

    def reopen(self, run_id: str, address: str, access: AccessOptions) -> TrackedRun | None:
        locator = _locator_of(run_id, address)
        if not self.recognises(locator):
            raise Unreachable(f"{locator} is not on this machine: give the run's current folder")
        return self.open(locator, access)

    def open(self, locator: str, access: AccessOptions) -> TrackedRun:
        if access.own_process:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if location := find_log(Path(locator)):
            from tracebench_wandb.offline.run import FolderRun

            return FolderRun.open(location)
        if on_server := parse_run_locator(locator):
            from tracebench_wandb.server.api import Server
            from tracebench_wandb.server.run import ServerRun

            base_url, path = on_server
            return ServerRun.open(Server(base_url), path)
        raise BadInput(f"'{locator}' is not a W&B run: give ENTITY/PROJECT/ID, its URL or its folder")
