"""What an engine of the batch experiment may use."""

from tracebench.bench.plan import Plan, Schedule
from tracebench.bench.running import BatchRun, require_planned_model
from tracebench.capsule.read.targets import open_target
from tracebench.replay.batches import Replay
from tracebench.replay.replaying import verified_contents
