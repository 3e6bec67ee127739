"""What an instrumentor of steps may use."""

from tracebench.application.decisions import traced_decision
from tracebench.capsule.format.objects import Codec, codecs
from tracebench.capsule.format.steps import Kind
from tracebench.environment.code import is_own_file
from tracebench.environment.sources import own_modules
from tracebench.steps.callers import Caller, caller
from tracebench.steps.draws import drawing
from tracebench.steps.files import jobs_path, model_folders
from tracebench.steps.functions import as_step
from tracebench.steps.interface import StepInstrumentor, library_tape, loaded, stepping
from tracebench.steps.replaying_tape import Unrecorded
from tracebench.steps.servers import ENDPOINT, Inquiry, is_llama
from tracebench.steps.tape import (
    Ask,
    Form,
    Open,
    Tape,
    apassed_on,
    as_async,
    current_tape,
    inside,
    open_place,
    passed_on,
    unrecorded,
)
