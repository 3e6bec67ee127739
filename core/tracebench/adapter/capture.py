"""For watching a job: the base classes of instrumentors and of a tracker's hooks, and the helpers that they call."""

from tracebench.audit.assessment import audit_run
from tracebench.audit.automatic_proof import prove_on_close
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.write.artifacts import list_files
from tracebench.capsule.write.recorder import open_writer, record
from tracebench.capsule.write.writer import Capsule, RunWriter
from tracebench.capture.call_writer import CallWriter, Parts, files_part
from tracebench.capture.changes import note_change, state_of
from tracebench.capture.interface import Instrumentor, ModelKind, PlainCall, TrackerHooks
from tracebench.capture.job import JobCapture
from tracebench.capture.model_instrumentor import ModelInstrumentor
from tracebench.capture.models import ModelCall
from tracebench.capture.pickles import pickled
from tracebench.capture.pins import Pin
from tracebench.capture.subjects import given_subjects, subjects
from tracebench.capture.traces import EndedTrace
from tracebench.capture.watched_call import WatchedCall
from tracebench.capture.watched_run import WatchedRun
from tracebench.settings.config import load_settings
from tracebench.source.model_code import ModelCode
from tracebench.source.ownership import is_user_object
from tracebench.steps.context import is_called_from, is_inside_call, open_position, outermost_call
