"""What a replayer may use."""

from tracebench.capsule.format.verdicts import Reason
from tracebench.replay.interface import (
    ArtifactFolders,
    NotReplayable,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    Result,
    read_json,
)
from tracebench.replay.predictions import PredictionReplayer
