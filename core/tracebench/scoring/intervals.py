"""Confidence intervals."""

from math import sqrt
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson_pct(hits: int, trials: int) -> tuple[float, float]:
    """Return Wilson's 95 % interval for a rate, in percent, to three decimal places."""
    centre, scale = hits + _Z**2 / 2, trials + _Z**2
    spread = _Z * sqrt(hits * (trials - hits) / trials + _Z**2 / 4)
    low, high = 100 * (centre - spread) / scale, 100 * (centre + spread) / scale
    return round(max(0.0, low), 3), round(min(100.0, high), 3)
