"""Copies sealed segments from the local store to the tracker or a shared store: blobs first, the label last."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from tracebench.capsule.crypto.envelope import RunName, Signed
from tracebench.capsule.format.manifest import (
    ENVELOPE,
    LEDGER,
    PAYLOADS,
    Claim,
    Manifest,
    run_folder,
)
from tracebench.capsule.read.location import RunNote
from tracebench.errors import Damaged
from tracebench.store import blobs, locks, strict_json
from tracebench.store.folder import FolderObjects
from tracebench.store.locations import local_store, shared_store
from tracebench.store.objects import Objects
from tracebench.trackers.runs import CLAIM_LABEL, TrackedRun


def note_run(store: Objects, run: RunName, address: str) -> None:
    """Write the run's `run.json`, which says where its tracker is."""
    store.put(f"{run_folder(run)}/run.json", RunNote(run=run, address=address).canonical())


def run_lock(run: RunName, shared: bool = False) -> AbstractContextManager[None]:
    """Lock a run against this machine's other `seal` and `erase` commands. Jobs that attach to it share the lock."""
    return locks.folder_lock(local_store().path(run_folder(run)), shared)


def announce(run: TrackedRun, recording: str) -> None:
    """Label the run with a new recording, so that an audit shows a gap if the job is killed before sealing."""
    run.set_labels({CLAIM_LABEL + recording: Claim().canonical().decode()})


def _read_claim(run: TrackedRun, recording: str) -> Claim:
    with suppress(KeyError, Damaged):
        return strict_json.parse(Claim, run.labels()[CLAIM_LABEL + recording], "label")
    return Claim()


def pending_marker(run: RunName, recording: str) -> Path:
    """Return the file that marks an unfinished attach.

    The label cannot show this, since a tracker may still write a sync log or an artifact after it.
    """
    return local_store().path(f"{run_folder(run)}/attaching-{recording}")


def publish(
    run: TrackedRun, segments: list[Signed[Manifest]], store: str | None, repair: bool = False
) -> None:
    """Attach a recording, given all its segments from the first. With `repair`, check and replace existing copies."""
    run.require_writable()
    with run_lock(RunName.of(run.identity), shared=True):
        _publish(run, segments, store, repair)


def _publish(run: TrackedRun, segments: list[Signed[Manifest]], store: str | None, repair: bool) -> None:
    local, name, recording = local_store(), RunName.of(run.identity), segments[0].predicate.recording
    old_claim, records = _read_claim(run, recording), run.attachments()
    claim = Claim(segments=len(segments), head=segments[-1].digest)
    if store := old_claim.store or (None if old_claim.holder else store):
        shared = blob_store = shared_store(store, create=True)
        commit = None
        data, claim = shared.below(run_folder(name)), claim.model_copy(update={"store": shared.location})
        note_run(shared, name, run.identity.address)
    else:
        holder = (run.holder(old_claim.holder) if old_claim.holder else None) or run.current_holder()
        holder = run.current_holder() if holder.deleted else holder
        shared, blob_store, commit = None, holder.files, holder.commit
        data, claim = records, claim.model_copy(update={"holder": holder.id})
    is_same_place = (old_claim.store, old_claim.holder) == (claim.store, claim.holder)
    new = segments[old_claim.segments :] if is_same_place and not repair else segments
    source = local.below(run_folder(name))
    with locks.writing(shared) if shared else nullcontext():
        if not commit:
            for key in _missing_blobs(local, blob_store, _blobs_of(local, new), repair):
                blob_store.put_file(key, local.path(key))
        elif any(_missing_blobs(local, blob_store, digests := _blobs_of(local, segments), repair)):
            for digest in digests:
                blobs.check_blob(local, digest)
            files = {key: local.path(key) for key in map(blobs.blob_key, digests)}
            claim = claim.model_copy(update={"holder": commit(files)})
        for signed in new:
            _copy_segment(signed.predicate, source, data, (LEDGER, PAYLOADS, ENVELOPE))
            if shared:
                _copy_segment(signed.predicate, source, records, (ENVELOPE,))
    marker = pending_marker(name, recording)
    with suppress(OSError):  # A repair may come from a store that is read-only.
        marker.touch()
    run.set_labels({CLAIM_LABEL + recording: claim.canonical().decode()})
    if segments[-1].predicate.final:
        keys = [f"{each.predicate.folder()}/{file}" for each in segments for file in (ENVELOPE, LEDGER)]
        run.on_capsule_finished({key: source.path(key) for key in keys})
    with suppress(OSError):
        marker.unlink()


def _copy_segment(manifest: Manifest, source: FolderObjects, target: Objects, files: Iterable[str]) -> None:
    if target.location != source.location:
        for key in (f"{manifest.folder()}/{file}" for file in files):
            target.put_file(key, source.path(key))


def _blobs_of(local: FolderObjects, segments: list[Signed[Manifest]]) -> list[str]:
    trees = dict.fromkeys(tree for signed in segments for tree in signed.predicate.trees())
    return list(dict.fromkeys(digest for tree in trees for digest in blobs.blobs_of(local, tree)))


def _missing_blobs(local: FolderObjects, target: Objects, digests: list[str], repair: bool) -> Iterator[str]:
    for digest in digests:
        key = blobs.blob_key(digest)
        is_present = blobs.is_intact(target, digest) if repair else target.size(key) == local.size(key)
        if not is_present:
            blobs.check_blob(local, digest)  # Other runs share the blob, so never copy a damaged one.
            yield key
