"""For recording a library's models. Start with `ModelInstrumentor`, which is enough for a model that takes rows.

The functions answer questions about the running call (`is_inside_call`, `is_called_from`), mark a call that makes no
decisions (`outermost_call`), and help to store a model and notice its changes (`pickled`, `state_of`, `note_change`).
"""

from tracebench.capsule.format import payloads
from tracebench.capsule.format.verdicts import Reason
from tracebench.capture.changes import note_change, state_of
from tracebench.capture.interface import Instrumentor, ModelKind, PlainCall
from tracebench.capture.job import JobCapture
from tracebench.capture.model_instrumentor import ModelInstrumentor
from tracebench.capture.models import ModelCall
from tracebench.capture.pickles import cloudpickle, pickled, without_secret
from tracebench.replay.interface import NotReplayable
from tracebench.steps.context import is_called_from, is_inside_call, outermost_call
