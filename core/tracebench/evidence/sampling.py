"""Whether a request to a language model leaves its answer to chance, or to other requests."""

from collections.abc import Mapping
from typing import Any

UNSEEDED = "a request to its model samples, and has no seed: send `seed`, or a temperature of 0"
CACHED = (
    "llama.cpp may have used its prompt cache, which can change an answer: "
    "send `cache_prompt: false`, or start the server with --no-cache-prompt"
)
_DRAWN_ANEW = (-1, 2**32 - 1)
_DRAWING_ANYWAY = ("xtc_probability", "dynatemp_range", "mirostat")
"""llama.cpp's samplers that draw even where the temperature or `top_k` would leave one token."""


def is_unseeded(request: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    """`defaults` are the server's own settings, as far as they are known."""
    given = {**defaults, **{name: each for name, each in request.items() if each is not None}}
    is_greedy = given.get("temperature") == 0 or given.get("top_k") == 1
    if is_greedy and not any(map(given.get, _DRAWING_ANYWAY)):
        return False
    return type(given.get("seed")) is not int or given["seed"] in _DRAWN_ANEW
