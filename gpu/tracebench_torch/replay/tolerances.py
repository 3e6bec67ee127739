"""Tolerances for replay on another runtime. `python -m benchmarks tolerances` measures their error rates."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

FITS, DIVERGES = 1.0, 2.0
"""A misfit up to FITS passes, and a misfit over DIVERGES diverges. Between them the result is undetermined."""
FEW_NUMBERS = 3.0
"""The misfit that a decoy must exceed where no profiles were recorded, since a few numbers may fit by chance."""


def allowance(span: int, steps: int) -> float:
    """Return the largest average gap allowed over `span` steps, in standard deviations of rounding error.

    A short span varies more, and the worst of many spans is further from the mean.
    """
    return 1.25 + math.sqrt((6 + 2 * math.log(steps / span)) / span)


class Fit(NamedTuple):
    """How well a decision's recorded numbers fit those of its replay."""

    misfit: float
    """Their distance, as a multiple of what rounding allows."""
    rejects_decoys: bool
    """Whether the changed requests (decoys) failed to fit. If they fit too, a good fit proves nothing."""
    is_bounded: bool
    """Whether each single number is within its dtype's bound."""

    @property
    def doubt(self) -> str | None:
        """Why the check cannot tell a change from rounding, if it cannot."""
        if self.misfit > DIVERGES:
            return None
        if self.misfit > FITS:
            return "the difference is at the edge of what rounding explains"
        if not self.is_bounded:
            return "rounding moves this model's numbers too far"
        return None if self.rejects_decoys else "a slightly changed request would fit about as well"

    @property
    def outcome(self) -> Literal["within_tolerance", "not_replayable", "diverged"]:
        if self.doubt:
            return "not_replayable"
        return "within_tolerance" if self.misfit <= FITS else "diverged"


class Tolerance(NamedTuple):
    """One dtype's rounding error, and the largest differences that can pass as rounding."""

    dtype: str
    roundoff: float
    """The largest relative error of a module's output."""
    token: float
    """In logits: how far a token may be from being chosen, and how far its log-probability may move."""
    number: float
    """The absolute and relative bound for the outputs of a `forward`."""


TOLERANCES = {
    each.dtype: each
    for each in (  # From the finest to the coarsest.
        # Half precision sums in float32, and rounds once. In float32 the errors of a long sum add up.
        Tolerance("float32", 2**-17, 0.001, 0.0001),
        Tolerance("float16", 2**-11, 0.15, 0.01),
        Tolerance("bfloat16", 2**-8, 1.0, 0.05),
    )
}
_EQUIVALENT_DTYPE = {"tf32": "float16", "bf16": "bfloat16"}  # TF32 has float16's ten bits.


def tolerance_for(recorded: Mapping[str, Any], replayed: Mapping[str, Any], uses_cudnn: bool) -> Tolerance:
    """Return the tolerance of the coarsest arithmetic in the recording or the replay.

    `replayed` has the runtime facts of the replay.
    """
    used = {"float32", recorded["autocast"]}
    for facts in (recorded["facts"], replayed):
        on_gpu = ["cuda.matmul", "cudnn.conv", "cudnn.rnn"] if uses_cudnn else ["cuda.matmul"]
        for backend in on_gpu if facts["device"].startswith("cuda") else ["mkldnn.matmul", "mkldnn.conv"]:
            used.add(_EQUIVALENT_DTYPE.get(recorded["switches"].get(f"{backend}.fp32_precision")))
        used.update(facts["dtype"])
    return [each for name, each in TOLERANCES.items() if name in used][-1]
