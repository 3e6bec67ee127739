"""For a library whose calls need a stored format of their own, as torch's do. Most libraries need only `models`.

Subclass `WatchedCall` to record a call through a `CallWriter`, and `Replayer` to run it again.
"""

from tracebench.capsule.format.manifest import Part
from tracebench.capsule.write.losses import Loss
from tracebench.capsule.write.recorder import open_writer
from tracebench.capsule.write.writer import Capsule
from tracebench.capture.call_writer import CallWriter, Parts, files_part
from tracebench.capture.proof_hooks import prove_on_close
from tracebench.capture.subjects import given_subjects
from tracebench.capture.uncounted import tensor_rows, unwatched_library
from tracebench.capture.watched_call import WatchedCall
from tracebench.replay.interface import (
    ArtifactFolders,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    Result,
    read_json,
)
from tracebench.replay.predictions import PredictionReplayer
