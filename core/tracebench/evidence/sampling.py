"""Detect a request to a language model that samples without a seed."""

from collections.abc import Mapping
from typing import Any

UNSEEDED = "a request to the model samples without a seed: send `seed`, or a temperature of 0"
_RANDOM_SEEDS = (-1, 2**32 - 1)  # These seeds ask the server to pick one.
_ALWAYS_RANDOM = ("xtc_probability", "dynatemp_range", "mirostat")
"""Samplers of self-hosted servers that stay random even when the temperature or `top_k` is greedy."""


def is_unseeded(request: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    """`defaults` are the server's own settings, as far as they are known."""
    settings = {**defaults, **{name: each for name, each in request.items() if each is not None}}
    is_greedy = settings.get("temperature") == 0 or settings.get("top_k") == 1
    if is_greedy and not any(map(settings.get, _ALWAYS_RANDOM)):
        return False
    return type(settings.get("seed")) is not int or settings["seed"] in _RANDOM_SEEDS
