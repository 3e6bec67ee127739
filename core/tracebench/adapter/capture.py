"""What an instrumentor, or a tracker's hooks, may use."""

from tracebench.audit.assessment import audit_run
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.write.artifacts import list_files
from tracebench.capsule.write.recorder import open_writer, record
from tracebench.capsule.write.writer import Capsule, RunWriter
from tracebench.capture.calls import CallWriter, Parts, held, is_inside_call, outermost_call
from tracebench.capture.interface import Capturing, Instrumentor, JobRun, ModelInstrumentor, TrackerHooks
from tracebench.capture.patching import Wrapper, wrap_again
from tracebench.capture.pins import Pin
from tracebench.capture.runs import WatchedRun
from tracebench.capture.session import current_session
from tracebench.config import load_settings
from tracebench.evidence.subjects import subject_name
from tracebench.parallel import wait_for_workers
from tracebench.store.ingest import Ingest
