"""Notes the user's code that a job finds by a name which its source does not spell out: in a pickle, or by an import.

The slice of start-up follows the names in the source, so it would leave this code out of the capsule.
"""

import dis
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from tracebench.process.session import SessionState
from tracebench.source.ownership import canonical_name, is_user_file, is_user_module, user_module_file
from tracebench.steps.blame import accessing_package, watching_tape
from tracebench.steps.callers import CALL_BOUNDARIES, Caller, walk_stack

_IMPORT_BY_NAME = "import it with importlib.import_module, and call one of its functions"
_IMPORT_STATEMENT = dis.opmap["IMPORT_NAME"]
_LOADERS = (
    "_load_unlocked",
    "_exec",
)  # importlib's functions that run a module for an import and for a reload.


class UnpickledNames(SessionState):
    """The module and name of each class or function that a pickle has asked for, and that may be the user's."""

    def __init__(self) -> None:
        self.keys: set[tuple[str, str]] = set()


def note_unpickled(module: str, name: str) -> None:
    if is_user_module(module):
        UnpickledNames.current().keys.add(key := (canonical_name(module), name.partition(".")[0]))
        if tape := watching_tape():
            tape.unpickled.add(key)


def import_by_name(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """Wraps `importlib.import_module`, which may give a module that was imported long before."""
    module = run(*args, **kwargs)
    if (tape := watching_tape()) and user_module_file(module) and accessing_package() is not None:
        tape.imported_by_name.add(canonical_name(module.__name__))
    return module


def note_loading(module: str, file: str) -> None:
    """Note a module whose code is about to run, unless an `import` statement, a pickle or another import asked for it."""
    if not ((tape := watching_tape()) and is_user_file(file)):
        return
    stack = takewhile(lambda each: each[0].f_globals.get("__name__") not in CALL_BOUNDARIES, walk_stack())
    frames = list(stack)
    imports = [
        at
        for at, (frame, kind) in enumerate(frames)
        if kind is Caller.IMPORT and frame.f_code.co_name in _LOADERS
    ]
    if not imports:
        callers = (kind for _, kind in frames if kind not in (Caller.IMPORT, Caller.PASS_THROUGH))
        if next(callers, None) is Caller.USER:
            tape.gap("a file of code that was run without being imported", _IMPORT_BY_NAME, blocks=False)
    elif len(imports) == 1 and not any(
        f"{each}.".startswith(f"{module}.") for each, _ in list(tape.unpickled)
    ):
        callers_above = (frame for frame, kind in frames[imports[0] :] if kind is not Caller.IMPORT)
        if (caller := next(callers_above, None)) and caller.f_code.co_code[
            caller.f_lasti
        ] != _IMPORT_STATEMENT:
            tape.imported_by_name.add(module)
