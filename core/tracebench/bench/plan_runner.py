"""Run a plan and write its bundle. Each finished schedule is saved, so an interrupted run can resume."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tracebench.bench.bundle import CHECKSUMS, read_bundle
from tracebench.bench.plan import PINNED_VARIANT, Plan, Schedule, hash_of, plan_hashes
from tracebench.environment.runtime import describe_runtime
from tracebench.errors import BadInput
from tracebench.store import durable, instants, strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.objects import checked_key

_REQUEST_FIELDS = ("request_id", "prompt", "input_sha256")


class BatchRun(NamedTuple):
    """The result of one batch: its tokens or its error, and how long it took."""

    tokens: list[list[int]] | None
    error: str | None
    milliseconds: float


class Engine(Protocol):
    """The interface to the code that runs the experiment's model."""

    def describe(self) -> dict[str, Any]: ...

    def generate(self, schedule: Schedule, seal: bool) -> tuple[list[BatchRun], str | None]:
        """Run the batches in order. Return their results and, if `seal` is set, the capsule's path."""

    def replay(self, schedule: Schedule, capsule: str | None) -> list[BatchRun]: ...


def require_planned_model(plan: Plan, folder: Path) -> None:
    for name, expected in plan.model.files_sha256.items():
        if not (file := folder / checked_key(name)).is_file():
            raise BadInput(f"{file}, which the plan names, is not there")
        with file.open("rb") as stream:
            if (digest := hashlib.file_digest(stream, "sha256").hexdigest()) != expected:
                raise BadInput(f"{file} has SHA-256 {digest}, and the plan says {expected}")


def _now() -> str:
    return instants.to_datetime(instants.now()).isoformat().replace("+00:00", "Z")


def _indented(document: object) -> bytes:
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def _json_lines(documents: Iterable[object]) -> bytes:
    return b"".join(strict_json.canonical(each) + b"\n" for each in documents)


def _records(
    plan: Plan, schedule: Schedule, runs: list[BatchRun], shared: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    inputs = {each.request_id: each.input_sha256 for each in plan.requests}
    for number, (members, run) in enumerate(zip(schedule.batches, runs, strict=True)):
        for position, request in enumerate(members):
            tokens = None if run.tokens is None else run.tokens[position]
            yield {
                **shared,
                **dict(zip(("mode", "cell", "schedule_id", "repetition"), schedule.key, strict=True)),
                "schema": "tracebench/gpu-execution/v1",
                "request_id": request,
                "input_sha256": inputs[request],
                "global_seed": plan.schedule.global_seed,
                "batch_id": f"{schedule.id}-batch-{number:03d}",
                "batch_members": members,
                "batch_position": position,
                "batch_fingerprint": plan.batch_fingerprint(schedule, members),
                "batch_duration_ms": round(run.milliseconds, 3),
                "status": "failed" if tokens is None else "completed",
                "error": run.error,
                "output_token_ids": tokens,
                "output_sha256": None if tokens is None else hash_of({"output_token_ids": tokens}),
            }


def run_plan(
    plan: Plan,
    document: dict[str, Any],
    engine: Engine,
    output: Path,
    commit: str,
    advance: Callable[[int, int], None],
) -> dict[str, Any]:
    """Run a plan, and return its manifest. `output` appears only once the bundle is complete and verified."""
    installed = describe_runtime()["packages"]
    packages = "".join(f"{name}=={version}\n" for name, version in installed.items()).encode()
    shared = {"experiment_id": plan.experiment_id, "tracebench_commit": commit}
    hashes = plan_hashes(plan, document)
    environment = {
        **shared,
        **hashes,
        **engine.describe(),
        "schema": "tracebench/gpu-environment/v1",
        "model_files_sha256": plan.model.files_sha256,
        "package_inventory_sha256": digest_of(packages),
    }
    runtime = environment["runtime_digest"] = hash_of(environment)
    staging = output.with_name(f"{output.name}.partial")
    if not (start := staging / "start.json").exists():
        durable.write(start, _indented({"started_at": _now(), "runtime_digest": runtime}))
    if (started := json.loads(start.read_bytes()))["runtime_digest"] != runtime:
        raise BadInput(f"{staging} was started with another plan or runtime: remove it, or change --output")

    schedules = list(plan.schedules())
    records: list[dict[str, Any]] = []
    capsules: dict[str, str | None] = {}
    advance(len(list(staging.glob("schedule-*.json"))), len(schedules))
    for number, schedule in enumerate(schedules):
        if not (checkpoint := staging / f"schedule-{number:05d}.json").exists():
            if schedule.cell == "pinned_replay":
                runs, capsule = engine.replay(schedule, capsules[schedule.mode.name]), None
            else:
                runs, capsule = engine.generate(schedule, seal=schedule.id == PINNED_VARIANT)
            durable.write(checkpoint, _indented([runs, capsule]))
            advance(number + 1, len(schedules))
        runs, capsule = json.loads(checkpoint.read_bytes())
        if (schedule.cell, schedule.id) == ("unpinned", PINNED_VARIANT):
            capsules[schedule.mode.name] = capsule
        in_records = {**shared, "runtime_digest": runtime}
        records += _records(plan, schedule, [BatchRun(*run) for run in runs], in_records)

    requests = (
        {"schema": "tracebench/gpu-request/v1", **{name: getattr(each, name) for name in _REQUEST_FIELDS}}
        for each in plan.requests
    )
    files = {
        "environment.json": _indented(environment),
        "executions.jsonl": _json_lines(records),
        "requests.jsonl": _json_lines(requests),
    }
    failed = sum(each["status"] == "failed" for each in records)
    manifest = {
        **shared,
        **hashes,
        **{f"{name.split('.')[0]}_sha256": digest_of(data) for name, data in files.items()},
        "schema": "tracebench/gpu-evidence-manifest/v1",
        "started_at": started["started_at"],
        "completed_at": _now(),
        "execution_records": len(records),
        "completed_records": len(records) - failed,
        "failed_records": failed,
    }
    files |= {
        "manifest.json": _indented(manifest),
        "packages.txt": packages,
        "plan.json": _indented(document),
    }
    checksums = (f"{digest_of(data)}  {name}\n" for name, data in sorted(files.items()))
    files[CHECKSUMS] = "".join(checksums).encode()
    for name, data in files.items():
        durable.write(staging / "bundle" / name, data)
    read_bundle(staging / "bundle")
    durable.move_into_place(staging / "bundle", output)
    shutil.rmtree(staging)
    return manifest
