"""Reads the batch experiment's output folder (its bundle), and verifies it against its checksums and its plan."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tracebench.bench.plan import Cell, ExtensibleModel, Plan, hash_of, plan_hashes
from tracebench.errors import BadInput, Damaged
from tracebench.store import strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import is_safe_key

CHECKSUMS = "checksums.sha256"
_REQUIRED = ("plan.json", "manifest.json", "environment.json", "requests.jsonl", "executions.jsonl")
_FILE_LIMIT = 1 << 30
Key = tuple[str, str, str, int, str]


class Execution(ExtensibleModel):
    """One line of `executions.jsonl`: the result of one request under one schedule."""

    format: Literal["tracebench/gpu-execution/v1"] = Field("tracebench/gpu-execution/v1", alias="schema")
    experiment_id: str
    mode: str
    cell: Cell
    schedule_id: str
    repetition: int
    request_id: str
    batch_members: list[str]
    batch_position: int
    batch_fingerprint: str
    global_seed: int
    input_sha256: str
    runtime_digest: str
    tracebench_commit: str
    status: Literal["completed", "failed"]
    output_token_ids: list[int] | None
    output_sha256: str | None

    @property
    def key(self) -> Key:
        return self.mode, self.cell, self.schedule_id, self.repetition, self.request_id

    @property
    def tokens(self) -> list[int] | None:
        return self.output_token_ids if self.status == "completed" else None


@dataclass(frozen=True)
class Bundle:
    """An experiment's evidence, after it has been read and checked."""

    plan: Plan
    manifest: dict[str, Any]
    environment: dict[str, Any]
    executions: dict[Key, Execution]


def _require_equal(place: object, name: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise Damaged(f"{place}: {name} is {actual}, not {expected}")


def _read_verified_files(folder: Path) -> dict[str, bytes]:
    if not (folder / CHECKSUMS).is_file():
        raise BadInput(f"{folder} is not an evidence bundle: it has no {CHECKSUMS}")
    objects, files = FolderObjects(folder), {}
    listing = objects.read(CHECKSUMS, _FILE_LIMIT).decode(errors="replace")
    for number, line in enumerate(listing.splitlines(), 1):
        match = re.fullmatch(r"([0-9a-f]{64}) [ *](.+)", line)
        if not match or not is_safe_key(name := match[2]) or name in files:
            raise Damaged(f"{folder / CHECKSUMS}: line {number} is malformed")
        if objects.size(name) is None:
            raise Damaged(f"{folder / name}: it is gone")
        files[name] = objects.read(name, _FILE_LIMIT)
        _require_equal(folder / name, "its SHA-256", digest_of(files[name]), match[1])
    if unlisted := [name for name in _REQUIRED if name not in files]:
        raise Damaged(f"{folder / CHECKSUMS}: it does not cover {unlisted[0]}")
    return files


def _parse_object(data: bytes, place: object, schema: str) -> dict[str, Any]:
    document = strict_json.loads(data, str(place))
    actual = document.get("schema") if isinstance(document, dict) else None
    _require_equal(place, "its schema", actual, schema)
    return dict(document)


def _numbered_lines(data: bytes, file: Path) -> Iterator[tuple[bytes, str]]:
    return ((line, f"{file}, line {number}") for number, line in enumerate(data.splitlines(), 1))


def read_bundle(folder: Path) -> Bundle:
    files = _read_verified_files(folder)

    def parse(name: str, schema: str) -> dict[str, Any]:
        return _parse_object(files[name], folder / name, schema)

    document = parse("plan.json", "tracebench/gpu-plan/v1")
    plan = strict_json.validate(Plan, document, str(folder / "plan.json"))
    manifest = parse("manifest.json", "tracebench/gpu-evidence-manifest/v1")
    environment = parse("environment.json", "tracebench/gpu-environment/v1")
    requests = [
        _parse_object(line, place, "tracebench/gpu-request/v1")
        for line, place in _numbered_lines(files["requests.jsonl"], folder / "requests.jsonl")
    ]
    planned = [(each.request_id, each.prompt, each.input_sha256) for each in plan.requests]
    recorded = [(each.get("request_id"), each.get("prompt"), each.get("input_sha256")) for each in requests]
    if recorded != planned:
        raise Damaged(f"{folder / 'requests.jsonl'}: these are not the plan's requests")
    runtime = hash_of({name: value for name, value in environment.items() if name != "runtime_digest"})
    shared = {"experiment_id": plan.experiment_id, "tracebench_commit": manifest.get("tracebench_commit")}
    executions = _read_executions(
        files["executions.jsonl"], folder / "executions.jsonl", plan, {**shared, "runtime_digest": runtime}
    )
    shared |= plan_hashes(plan, document)
    completed = sum(each.status == "completed" for each in executions.values())
    in_manifest = {
        **{f"{name.split('.')[0]}_sha256": digest_of(files[name]) for name in _REQUIRED[2:]},
        "execution_records": len(executions),
        "completed_records": completed,
        "failed_records": len(executions) - completed,
    }
    in_environment = {"runtime_digest": runtime, "model_files_sha256": plan.model.files_sha256}
    if "packages.txt" in files:
        in_environment["package_inventory_sha256"] = digest_of(files["packages.txt"])
    for name, expected in {**shared, **in_manifest}.items():
        _require_equal(folder / "manifest.json", name, manifest.get(name), expected)
    for name, expected in {**shared, **in_environment}.items():
        _require_equal(folder / "environment.json", name, environment.get(name), expected)
    return Bundle(plan, manifest, environment, executions)


def _read_executions(data: bytes, file: Path, plan: Plan, shared: dict[str, Any]) -> dict[Key, Execution]:
    inputs = {each.request_id: each.input_sha256 for each in plan.requests}
    planned = {
        (*schedule.key, request): {
            **shared,
            "batch_members": members,
            "batch_position": position,
            "batch_fingerprint": plan.batch_fingerprint(schedule, members),
            "global_seed": plan.schedule.global_seed,
            "input_sha256": inputs[request],
        }
        for schedule in plan.schedules()
        for members in schedule.batches
        for position, request in enumerate(members)
    }
    executions = {}
    for line, place in _numbered_lines(data, file):
        execution = strict_json.parse(Execution, line, place)
        if execution.key in executions or execution.key not in planned:
            problem = "repeated" if execution.key in executions else "not in the plan"
            raise Damaged(f"{place}: this record is {problem}")
        for name, expected in planned[execution.key].items():
            _require_equal(place, name, getattr(execution, name), expected)
        if execution.status == "completed":
            digest = hash_of({"output_token_ids": execution.tokens or []})
            _require_equal(place, "output_sha256", execution.output_sha256, digest)
        executions[execution.key] = execution
    if absent := [key for key in planned if key not in executions]:
        first = " ".join(map(str, absent[0]))
        raise Damaged(f"{file}: {len(absent)} planned records are missing, the first being {first}")
    return executions
