"""Run a plan and write its bundle. Each finished schedule is saved, so an interrupted run can resume."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tracebench.bench.bundle import CHECKSUMS, read_bundle
from tracebench.bench.plan import PINNED_VARIANT, Plan, Schedule, hash_of
from tracebench.environment.runtime import describe_runtime
from tracebench.errors import BadInput
from tracebench.store import durable, instants, strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.objects import checked_key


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
            if (found := hashlib.file_digest(stream, "sha256").hexdigest()) != expected:
                raise BadInput(f"{file} has SHA-256 {found}, and the plan says {expected}")


def _now() -> str:
    return instants.to_datetime(instants.now()).isoformat().replace("+00:00", "Z")


def _pretty(document: object) -> bytes:
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def _lines(documents: Iterator[object]) -> bytes:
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
    """Returns the manifest. `output` appears only when the bundle is whole and has been checked."""
    packages = "".join(
        f"{name}=={version}\n" for name, version in describe_runtime()["packages"].items()
    ).encode()
    shared = {"experiment_id": plan.experiment_id, "tracebench_commit": commit}
    hashes = {
        "plan_sha256": hash_of(document),
        "model_snapshot_sha256": hash_of({"files_sha256": plan.model.files_sha256}),
    }
    environment = {
        **shared,
        **hashes,
        **engine.describe(),
        "schema": "tracebench/gpu-environment/v1",
        "model_files_sha256": plan.model.files_sha256,
        "package_inventory_sha256": digest_of(packages),
    }
    environment["runtime_digest"] = hash_of(environment)
    work = output.with_name(f"{output.name}.partial")
    if not (start := work / "start.json").exists():
        durable.write(start, _pretty({"started_at": _now(), "runtime_digest": environment["runtime_digest"]}))
    if (started := json.loads(start.read_bytes()))["runtime_digest"] != environment["runtime_digest"]:
        raise BadInput(f"{work} was started with another plan or runtime: remove it, or name another output")

    schedules = list(plan.schedules())
    records: list[dict[str, Any]] = []
    capsules: dict[str, str | None] = {}
    advance(len(list(work.glob("schedule-*.json"))), len(schedules))
    for number, schedule in enumerate(schedules):
        if not (kept := work / f"schedule-{number:05d}.json").exists():
            if schedule.cell == "pinned_replay":
                runs, capsule = engine.replay(schedule, capsules[schedule.mode.name]), None
            else:
                runs, capsule = engine.generate(schedule, seal=schedule.id == PINNED_VARIANT)
            durable.write(kept, _pretty([runs, capsule]))
            advance(number + 1, len(schedules))
        runs, capsule = json.loads(kept.read_bytes())
        if (schedule.cell, schedule.id) == ("unpinned", PINNED_VARIANT):
            capsules[schedule.mode.name] = capsule
        in_records = {**shared, "runtime_digest": environment["runtime_digest"]}
        records += _records(plan, schedule, [BatchRun(*run) for run in runs], in_records)

    requests = (
        {
            "schema": "tracebench/gpu-request/v1",
            "request_id": each.request_id,
            "prompt": each.prompt,
            "input_sha256": each.input_sha256,
        }
        for each in plan.requests
    )
    files = {
        "environment.json": _pretty(environment),
        "executions.jsonl": _lines(iter(records)),
        "requests.jsonl": _lines(requests),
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
    files |= {"manifest.json": _pretty(manifest), "packages.txt": packages, "plan.json": _pretty(document)}
    files[CHECKSUMS] = "".join(
        f"{digest_of(data)}  {name}\n" for name, data in sorted(files.items())
    ).encode()
    for name, data in files.items():
        durable.write(work / "bundle" / name, data)
    read_bundle(work / "bundle")
    durable.move_into_place(work / "bundle", output)
    shutil.rmtree(work)
    return manifest
