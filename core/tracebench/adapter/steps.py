"""For turning a library's calls into steps. Start with `StepInstrumentor` and `step_wrapper`.

For more control, get the `Tape` from `library_tape()`, and use its `call`, as docs/extending.md shows.
"""

from tracebench.capsule.format.objects import keeps_class, set_codec
from tracebench.capsule.format.payloads import Unsupported
from tracebench.capsule.format.steps import STEP_LIMIT, Kind
from tracebench.steps.callers import Caller, SourceLine, direct_caller, find_caller
from tracebench.steps.context import (
    at_position,
    current_tape,
    open_position,
    position_inside_step,
    unrecorded,
)
from tracebench.steps.draws import draw_wrapper
from tracebench.steps.files import user_path
from tracebench.steps.functions import as_step
from tracebench.steps.interface import StepInstrumentor, library_tape, step_wrapper
from tracebench.steps.servers import ModelServer, ServerSnapshot
from tracebench.steps.streams import as_async, relay
from tracebench.steps.tape import OpenStep, ResultCodec, StepRequest, Tape, UnrecordedStep
