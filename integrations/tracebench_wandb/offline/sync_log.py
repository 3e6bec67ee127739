"""Write a second log beside an offline run's own, which makes `wandb sync` upload what was attached afterwards.

Records after a log's exit are ignored, and the user's log is never rewritten. The second log resumes the run. It
repeats the summary and the exit code, since a sync would otherwise replace them.
"""

import hashlib
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracebench.adapter.trackers import TrackedRun
from tracebench.store import durable, instants
from tracebench_wandb.evidence.artifacts import manifest_digest
from tracebench_wandb.evidence.source import CAPSULE_TYPE, NAMESPACE
from tracebench_wandb.offline.chunks import framed
from tracebench_wandb.offline.files import attachments_in
from tracebench_wandb.offline.log import NO_TTL, MergedLog, key_path, protocol, read_records
from tracebench_wandb.run import CAPSULE_NOTE, KEY_PREFIX, LABELS_FOLDER, capsule_artifact_name

_RESUME = b"\xc0\x01\x01"
"""`resume = true` on the wire. SDK 0.28 lacks the field, and keeps it for a newer one that syncs."""


Summary = dict[tuple[str, ...], str | None]
"""JSON values by key path, in the order to apply them. None removes a key."""


def sync_log_of(log: MergedLog, folder: Path) -> Path:
    return folder / f"{NAMESPACE}-{log.id}.wandb"


def synced_marker(file: Path) -> Path:
    return file.with_suffix(".wandb.synced")


def summary_of(log: MergedLog) -> Summary:
    """Return the run's summary. Old SDKs do not log one, so it is then derived from the history."""
    summary: Summary = {}
    for file in log.files():
        follows_history = True
        for record, _ in read_records(file, []):
            updates = record.summary.update
            follows_history &= not any(getattr(item, "latest_from_history", False) for item in updates)
            changes = [(item, item.value_json) for item in updates]
            changes += [(item, None) for item in record.summary.remove]
            changes += [(item, item.value_json) for item in (record.history.item if follows_history else ())]
            for item, value in changes:
                summary.pop(key_path(item), None)
                summary[key_path(item)] = value
    return summary


def write_sync_log(log: MergedLog, folder: Path, summary: Summary, changes: Mapping[str, Any]) -> None:
    """Write the log that uploads a folder's attachments. `changes` is TraceBench's part of the run's `summary`."""
    new_record = protocol().Record
    keys = [key for key, _ in attachments_in(folder).walk() if not key.startswith(f"{LABELS_FOLDER}/")]
    records = [_resume_record(log)]
    values = {path: value for path, value in summary.items() if not path[0].startswith(KEY_PREFIX)}
    stale = [path[:1] for path in summary if path[0].startswith(KEY_PREFIX) and path[0] not in changes]
    values |= dict.fromkeys(stale) | {(key,): json.dumps(value) for key, value in changes.items()}
    for path, value in values.items():
        item = {"nested_key": path, "value_json": value}
        records.append(new_record(summary={"remove" if value is None else "update": [item]}))
    records.append(new_record(files={"files": [{"path": f"{NAMESPACE}/{key}"} for key in keys]}))
    if permanent := sorted(filter(TrackedRun.is_permanent, keys)):
        records.append(_capsule_artifact(log, {key: attachments_in(folder).path(key) for key in permanent}))
    if log.end is not None:  # Without an exit record a sync marks the run as crashed, as its own log would.
        records.append(new_record(exit=log.end))
    for number, record in enumerate(records, 1):
        record.num, record._info.stream_id = number, log.id
    file = sync_log_of(log, folder)
    synced_marker(file).unlink(missing_ok=True)
    durable.write(file, framed(record.SerializeToString() for record in records))


def _resume_record(log: MergedLog) -> Any:
    record = protocol().Record(run={"run_id": log.id})
    record.run.MergeFromString(_RESUME)
    # The sync of an SDK without this field does not resume, and would send an empty config.
    if not hasattr(record.run, "resume"):
        for name, value in log.metadata.config.items():
            record.run.config.update.add(key=name, value_json=json.dumps(value))
    for name in ("entity", "project") if log.start else ():
        setattr(record.run, name, getattr(log.start, name))
    # Logs of one run are synced in order of their start.
    last_start = log.start.start_time.ToMicroseconds() if log.start else 0
    record.run.start_time.FromMicroseconds(max(instants.now(), last_start + 1))
    return record


def _capsule_artifact(log: MergedLog, files: Mapping[str, Path]) -> Any:
    """Build the record that logs the capsule's artifact.

    Its paths are absolute, so a sync on another machine drops it. The files still arrive as run files.
    """
    entries = []
    for key, path in files.items():
        with path.open("rb") as stream:
            entry = {"path": key, "digest": manifest_digest(stream), "size": path.stat().st_size}
        entries.append(entry | {"local_path": str(path), "skip_cache": True})
    lines = (f"{each['path']}:{each['digest']}\n" for each in entries)
    listing = "wandb-artifact-manifest-v1\n" + "".join(lines)
    return protocol().Record(
        artifact={
            "run_id": log.id,
            "entity": log.start.entity if log.start else "",
            "project": log.start.project if log.start else "",
            "type": CAPSULE_TYPE,
            "name": capsule_artifact_name(log.id),
            "description": CAPSULE_NOTE,
            "digest": hashlib.md5(listing.encode(), usedforsecurity=False).hexdigest(),
            "aliases": ["latest"],
            "finalize": True,
            "ttl_duration_seconds": NO_TTL,
            "client_id": secrets.token_hex(64),
            "sequence_client_id": secrets.token_hex(64),
            "manifest": {
                "version": 1,
                "storage_policy": "wandb-storage-policy-v1",
                "storage_policy_config": [{"key": "storageLayout", "value_json": '"V2"'}],
                "contents": entries,
            },
        }
    )
