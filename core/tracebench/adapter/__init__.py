"""All that an adapter may import from core; import-linter allows nothing else.

This module has what any adapter needs, and is quick to import. `evidence` is for reading a tracker's runs, `capture` for
watching a job, `replay` for running a model again, and `experiment` for the engine of `gpu-run`.
"""

from tracebench.capsule.format import payloads
from tracebench.capsule.format.manifest import ENVELOPE, LEDGER
from tracebench.capsule.read.location import CLAIM_LABEL
from tracebench.environment import rng
from tracebench.environment.runtime import describe_runtime, processor
from tracebench.trackers.interface import Access, Tracker
from tracebench.trackers.runs import ActiveRun, Holder, NoSuchDecision, TrackedRun
from tracebench.trackers.scope import Handle, Listed, Scope
