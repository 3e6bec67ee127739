"""The portable gate's tolerances, and their error rates as `python -m benchmarks tolerances` measures them."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Tolerance(NamedTuple):
    dtype: str
    shortfall: float
    """In logits: how far a recorded token may be from being chosen."""
    drift: float
    """How far a token's log-probability may move."""
    number: float
    """Absolute and relative, for the numbers that a `forward` gave."""
    error_rates: str


TOLERANCES = {
    each.dtype: each
    for each in (  # From the finest to the coarsest.
        Tolerance("float32", 0.001, 0.001, 0.0001, ""),
        Tolerance("float16", 0.15, 0.15, 0.01, ""),
        Tolerance("bfloat16", 1.0, 1.0, 0.05, ""),
    )
}
_STANDS_FOR = {"tf32": "float16", "bf16": "bfloat16"}  # TF32 has float16's ten bits.


def tolerance_for(recorded: Mapping[str, Any], replayed_dtypes: list[str]) -> Tolerance:
    """That of the coarsest arithmetic on either side."""
    matmul = "cuda" if recorded["facts"]["device"].startswith("cuda") else "mkldnn"
    precision = _STANDS_FOR.get(recorded["switches"].get(f"{matmul}.matmul.fp32_precision"))
    used = {"float32", *recorded["facts"]["dtype"], *replayed_dtypes, recorded["autocast"], precision}
    return [each for name, each in TOLERANCES.items() if name in used][-1]
