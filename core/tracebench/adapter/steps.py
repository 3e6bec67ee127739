"""What an instrumentor of steps may use."""

from tracebench.application.decisions import traced_decision
from tracebench.capsule.format.objects import set_codec
from tracebench.capsule.format.steps import Kind
from tracebench.source.loaded_files import user_modules
from tracebench.source.ownership import is_user_file
from tracebench.steps.callers import Caller, caller
from tracebench.steps.draws import draw_wrapper
from tracebench.steps.files import model_folders, user_path
from tracebench.steps.functions import as_step
from tracebench.steps.interface import StepInstrumentor, library_tape, loaded, step_wrapper
from tracebench.steps.replaying_tape import UnrecordedStep
from tracebench.steps.servers import ModelServer, ServerSnapshot
from tracebench.steps.tape import (
    OpenStep,
    ResultCodec,
    StepRequest,
    Tape,
    arelay,
    as_async,
    current_tape,
    open_position,
    position_inside_step,
    relay,
    unrecorded,
)
