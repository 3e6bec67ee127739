"""All that an adapter may import from core; import-linter allows nothing else.

This module has what any adapter needs, and is quick to import. `evidence` is for reading a tracker's runs, `capture` for
watching a job, `replay` for running a model again, and `experiment` for the engine of `gpu-run`.
"""

from tracebench.capsule.format import payloads
from tracebench.environment import rng
from tracebench.environment.runtime import describe_runtime, processor
from tracebench.source.excerpt import NotStorable, SourceExcerpt
from tracebench.trackers.interface import AccessOptions, Tracker
from tracebench.trackers.runs import ActiveRun, BlobHolder, NoSuchDecision, TracedRequest, TrackedRun
from tracebench.trackers.scope import ListedRun, Scope, ScopeHandle
