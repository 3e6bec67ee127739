"""What an instrumentor, or a tracker's hooks, may use."""

from tracebench.audit.assessment import audit_run
from tracebench.audit.automatic_proof import prove_on_close
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.write.artifacts import list_files
from tracebench.capsule.write.recorder import open_writer, record
from tracebench.capsule.write.writer import Capsule, RunWriter
from tracebench.capture.blocks import given_subjects, subjects
from tracebench.capture.calls import (
    SHARED_GENERATOR,
    CallWriter,
    Parts,
    Request,
    held,
    is_called_from,
    is_inside_call,
    noting_overlap,
    outermost_call,
)
from tracebench.capture.changes import note_change, state_of
from tracebench.capture.interface import (
    Capturing,
    Instrumentor,
    JobRun,
    ModelInstrumentor,
    ModelKind,
    Restated,
    TrackerHooks,
)
from tracebench.capture.pickles import pickled
from tracebench.capture.pins import Pin
from tracebench.capture.runs import WatchedRun
from tracebench.capture.session import current_session
from tracebench.capture.traces import EndedTrace
from tracebench.settings.config import load_settings
from tracebench.source.model_code import ModelCode
from tracebench.source.ownership import is_user_object
from tracebench.steps.tape import is_in_decision
