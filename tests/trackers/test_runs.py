"""The parts of the tracker interface that must agree with a stored format."""

from tracebench.capsule.format.manifest import ENVELOPE, LEDGER, PAYLOADS, segment_folder
from tracebench.trackers.runs import TrackedRun
from tracebench.trackers.scope import ScopeHandle


def test_only_a_segments_manifest_and_ledger_are_permanent():
    manifest, ledger, payloads = (
        f"{segment_folder('0' * 16, 1)}/{name}" for name in (ENVELOPE, LEDGER, PAYLOADS)
    )
    keys = [manifest, ledger, payloads, f"elsewhere/{ENVELOPE}", "audit.json"]
    assert list(filter(TrackedRun.is_permanent, keys)) == [manifest, ledger]


def test_a_handle_prints_as_earlier_fleet_passes_hashed_it():
    assert repr(ScopeHandle("wandb", "team/lab")) == "Handle(tracker='wandb', locator='team/lab', uri=None)"
