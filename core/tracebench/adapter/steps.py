"""What an instrumentor of steps may use."""

from tracebench.application.decisions import traced_decision
from tracebench.capsule.format.objects import set_codec
from tracebench.capsule.format.steps import Kind
from tracebench.source.loaded_files import user_modules
from tracebench.source.ownership import is_user_file
from tracebench.steps.callers import Caller, find_caller
from tracebench.steps.context import current_tape, open_position, position_inside_step, unrecorded
from tracebench.steps.draws import draw_wrapper
from tracebench.steps.files import ModelFolders, user_path
from tracebench.steps.functions import as_step
from tracebench.steps.interface import StepInstrumentor, library_tape, step_wrapper
from tracebench.steps.servers import ModelServer, ServerSnapshot
from tracebench.steps.streams import arelay, as_async, relay
from tracebench.steps.tape import OpenStep, ResultCodec, StepRequest, Tape, UnrecordedStep
