"""Confidence intervals."""

from math import sqrt
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson_pct(hits: int, trials: int) -> tuple[float, float]:
    """Wilson's 95 % interval for a rate, in percent, to three places."""
    centre, scale = hits + _Z**2 / 2, trials + _Z**2
    spread = _Z * sqrt(hits * (trials - hits) / trials + _Z**2 / 4)
    return round(max(0.0, 100 * (centre - spread) / scale), 3), round(
        min(100.0, 100 * (centre + spread) / scale), 3
    )
