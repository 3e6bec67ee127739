"""Summarises one generation step's logits as a few means (its profile).

Rounding barely moves these means, but a different prompt does.
"""

import math

import torch

_GROUPS = 8


def profile_of(logits: torch.Tensor) -> torch.Tensor:
    """Replace the last dimension with 2 × 8 means: over equal ranges of token ids, and by id modulo 8.

    Ranges average out the rounding of the logits themselves. The other means cancel a shift that similar
    tokens share, which rounding inside a deep model causes. Ids past the last multiple of 64 are ignored.
    """
    groups = min(_GROUPS, math.isqrt(logits.shape[-1]))
    kept = logits.shape[-1] // groups**2 * groups**2
    grid = torch.unflatten(logits[..., :kept], -1, (groups, -1, groups)).mean(-2, dtype=torch.float32)
    return torch.stack([grid.mean(-1), grid.mean(-2)], -2)
