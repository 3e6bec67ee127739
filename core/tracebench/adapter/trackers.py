"""For reading a tracker's runs. Start with `Tracker`, which opens a `TrackedRun` or a `Scope` of many runs.

This module is quick to import.
"""

from tracebench.capture.startup import autolog_if_asked
from tracebench.evidence.record import RunIdentity
from tracebench.trackers.interface import AccessOptions, Tracker
from tracebench.trackers.runs import ActiveRun, BlobHolder, NoSuchDecision, TracedRequest, TrackedRun
from tracebench.trackers.scope import ListedRun, Scope, ScopeHandle
