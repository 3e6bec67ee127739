"""Tells whether anything was recorded while a block of the user's code ran."""

from contextvars import ContextVar

from tracebench.process.session import SessionState

_innermost: ContextVar["Block | None"] = ContextVar("tracebench_block", default=None)


class _Calls(SessionState):
    outside_blocks = 0
    """How many calls were seen outside any block. A thread that a block starts makes such calls."""


class Block:
    """A stretch of code that is expected to make a call which TraceBench sees."""

    def __init__(self) -> None:
        self.outer, self.has_call = _innermost.get(), False
        self._calls_before = _Calls.current().outside_blocks
        _innermost.set(self)

    def end(self) -> bool:
        """Return whether a call was seen in the block, or in a thread that it may have used."""
        _innermost.set(self.outer)
        if self.outer:  # An inner block has seen a call, or reports for itself that it has not.
            self.outer.has_call = True
        return self.has_call or _Calls.current().outside_blocks != self._calls_before


def note_call() -> None:
    """Note a call that is recorded, or that is accounted for in another way."""
    if block := _innermost.get():
        block.has_call = True
    else:
        _Calls.current().outside_blocks += 1
