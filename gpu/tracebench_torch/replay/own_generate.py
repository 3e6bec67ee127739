"""Replays a model that overrides `generate`, such as Whisper. The one-pass check cannot help, so it must be exact."""

import sys
from typing import Any

from tracebench.adapter.custom_calls import Result
from tracebench_torch import calls
from tracebench_torch.replay.judge import Rerun
from tracebench_torch.values import from_json

_NO_CHECK = "; this kind of call has no check across runtimes"


def judge_own_generate(rerun: Rerun) -> list[Result]:
    transformers, recorded = sys.modules["transformers"], rerun.call["own_generate"]
    transformers.logging.set_verbosity_error()  # The original job already saw these warnings.

    def config(settings: dict[str, Any]) -> Any:
        restored = transformers.GenerationConfig()
        vars(restored).update({name: from_json(value, rerun.device) for name, value in settings.items()})
        return restored

    for path, settings in recorded["modules"].items():
        rerun.model.get_submodule(path).generation_config = config(settings)
    args, kwargs = rerun.start()
    if recorded["given"] is not None:
        kwargs["generation_config"] = config(recorded["given"])
    generated = rerun.model.generate(*args, **kwargs)
    tokens = calls.new_tokens(generated, kwargs, rerun.model).tolist()
    outputs = calls.generated_outputs(tokens, len(rerun.batch), rerun.tokenizer)
    requests, _ = calls.requests_of(calls.inputs_of(rerun.batch), len(rerun.batch), rerun.tokenizer)
    same_numbers = rerun.batch[0].detail.get("numbers") == calls.numbers_digest(generated)
    results = []
    for member, request, output in zip(rerun.batch, requests, outputs, strict=True):
        unchecked, reason = _NO_CHECK if rerun.differences else "", None
        if member.output["tokens"] != output["tokens"]:
            reason = f"its tokens differ{unchecked}"
        elif member.output != output or member.request.get(calls.TEXT) != request.get(calls.TEXT):
            reason = "its recorded text does not match its tokens"
        elif not same_numbers:
            reason = f"its tokens are equal, but not the numbers that its batch also returned{unchecked}"
        results.append(Result("diverged" if reason else "exact", reason, output=output))
    return results
