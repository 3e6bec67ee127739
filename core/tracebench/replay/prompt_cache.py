"""Puts llama.cpp's prompt cache back as a recorded call found it.

The part of a prompt that was cached is computed apart from the rest. That changes the rounding, and so the tokens.
"""

from collections.abc import Callable
from typing import Any

from tracebench.replay.model_calls import ModelCall

_SLOT = {"id_slot": 0}


def restored(call: ModelCall, post: Callable[[str, dict[str, Any]], Any]) -> dict[str, Any]:
    """Fill one slot's cache, and return the call's request for that slot. Raises one of `servers.FAILURES`."""
    request, cached = call.request, call.answer.cached or 0
    model = {"model": request["model"]} if "model" in request else {}
    tokens = post("/apply-template", request)["prompt"] if "messages" in request else request["prompt"]
    if isinstance(tokens, str):
        tokens = post("/tokenize", {**model, "content": tokens, "add_special": True})["tokens"]
    # A prompt that is as long, and that shares only what was cached.
    prompt = tokens[:cached] + [int(not tokens[cached])] * (len(tokens) - cached)
    post("/completion", {**model, **_SLOT, "prompt": prompt, "n_predict": 1, "cache_prompt": False})
    return {**request, **_SLOT}
