"""Commit an artifact through the project's helper run, since W&B accepts artifacts only from a live run.

The helper runs in a child process. A run started in the user's process would share its settings, its
WANDB_RUN_ID and its exit hooks, and could replace `wandb.run`.
"""

import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tracebench_wandb.server.connection import Connection, sdk

JOB_TYPE = "tracebench"
_NAME = "tracebench-store"
_SLOWEST_BYTES_PER_SECOND = 100_000


def is_helper(run_id: str) -> bool:
    return re.fullmatch(rf"{_NAME}(-[0-9a-f]{{8}})?", run_id) is not None


def choose_id(run_ids: Iterable[str]) -> str:
    """Return the id of a helper run among these, or a new id.

    No fixed id would do: a server refuses the id of a deleted run, and does not show that there was one.
    """
    return next(filter(is_helper, run_ids), None) or f"{_NAME}-{secrets.token_hex(4)}"


def commit(connection: Connection, files: Mapping[str, Path], **request: str) -> str:
    """Upload the files as an artifact, and return its version, such as "v3"."""
    size = sum(source.stat().st_size for source in files.values())
    sources = {name: str(source.absolute()) for name, source in files.items()}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        folders = {f"WANDB_{name}": folder for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR")}
        search_path = os.pathsep.join(os.path.abspath(each) for each in sys.path)
        result = Path(folder, "result.json")
        try:
            subprocess.run(
                [sys.executable, "-m", __name__, result],
                input=json.dumps({**request, "files": sources, "timeout": connection.timeout}).encode(),
                env=connection.environment() | folders | {"PYTHONPATH": search_path},
                cwd=folder,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=20 + 3 * connection.timeout + len(files) + size / _SLOWEST_BYTES_PER_SECOND,
                check=False,
            )
        except subprocess.TimeoutExpired:
            outcome = {"error": "the upload did not finish in time"}
        else:
            outcome = {"error": "the upload process ended early"}
        if result.exists():
            outcome = json.loads(result.read_bytes())
    if "error" in outcome:
        raise connection.unreachable(f"artifact {request['name']} was not stored: {outcome['error']}")
    return outcome["version"]


def _log_artifact(request: Mapping[str, Any], result: Path) -> None:
    wandb = sdk("wandb")
    timeout = request["timeout"]
    retries = {"max": 5, "wait_min_seconds": timeout / 40, "wait_max_seconds": timeout / 2}
    settings = wandb.Settings(
        silent=True,
        console="off",
        disable_git=True,
        disable_code=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
        init_timeout=timeout + 5,
        x_graphql_timeout_seconds=timeout,
        **{f"x_graphql_retry_{name}": value for name, value in retries.items()},
        **{f"x_file_transfer_retry_{name}": value for name, value in retries.items()},
    )
    artifact = wandb.Artifact(request["name"], request["type"], description=request["description"])
    artifact.ttl = None
    for name, source in request["files"].items():
        artifact.add_file(source, name=name, skip_cache=True, policy="immutable")
    with wandb.init(
        entity=request["entity"],
        project=request["project"],
        id=request["run"],
        name=_NAME,
        job_type=JOB_TYPE,
        resume="allow",
        settings=settings,
    ) as run:
        result.write_text(json.dumps({"version": run.log_artifact(artifact).wait().version}))


if __name__ == "__main__":
    _result = Path(sys.argv[1])
    try:
        _log_artifact(json.load(sys.stdin), _result)
    except Exception as error:
        if not _result.exists():
            _result.write_text(json.dumps({"error": str(error)}))
