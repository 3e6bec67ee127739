"""Tolerances for replay on another runtime. `python -m benchmarks tolerances` measures their error rates."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Tolerance(NamedTuple):
    """The differences that rounding in one dtype may cause."""

    dtype: str
    shortfall: float
    """In logits: how far a recorded token may be from being chosen."""
    drift: float
    """How far a token's log-probability may move."""
    number: float
    """The absolute and relative tolerance for the outputs of a `forward`."""
    error_rates: str


def _measured(rejected: int, other_seed: int, other_prompt: int, other_word: int, near_weights: int) -> str:
    return (
        f"Measured on distilgpt2 on a CPU, it rejected {rejected} of 48 honest rows, and accepted {other_seed} of 32 "
        f"with another seed, {other_prompt} of 48 with another prompt, {other_word} of 48 with one word of the prompt "
        f"changed, and {near_weights} of 48 with 1% noise on the weights"
    )


TOLERANCES = {
    each.dtype: each
    for each in (  # From the finest to the coarsest.
        Tolerance("float32", 0.001, 0.001, 0.0001, _measured(0, 0, 0, 0, 0)),
        Tolerance("float16", 0.15, 0.15, 0.01, _measured(0, 0, 0, 0, 0)),
        Tolerance("bfloat16", 1.0, 1.0, 0.05, _measured(0, 0, 0, 39, 46)),
    )
}
_STANDS_FOR = {"tf32": "float16", "bf16": "bfloat16"}  # TF32 has float16's ten bits.


def tolerance_for(recorded: Mapping[str, Any], replayed: Mapping[str, Any], uses_cudnn: bool) -> Tolerance:
    """Return the tolerance of the coarsest arithmetic in the recording or the replay.

    `replayed` has the runtime facts of the replay.
    """
    used = {"float32", recorded["autocast"]}
    for facts in (recorded["facts"], replayed):
        on_gpu = ["cuda.matmul", "cudnn.conv", "cudnn.rnn"] if uses_cudnn else ["cuda.matmul"]
        for backend in on_gpu if facts["device"].startswith("cuda") else ["mkldnn.matmul", "mkldnn.conv"]:
            used.add(_STANDS_FOR.get(recorded["switches"].get(f"{backend}.fp32_precision")))
        used.update(facts["dtype"])
    return [each for name, each in TOLERANCES.items() if name in used][-1]
