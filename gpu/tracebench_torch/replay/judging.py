"""Compare a replayed batch with its recording, and give each decision a verdict."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tracebench.adapter import payloads
from tracebench.adapter.replay import Member, Result
from tracebench_torch import calls, torch_runtime
from tracebench_torch.calls import TEXT
from tracebench_torch.replay.one_pass import Noise, RowCheck, checks_choices, one_pass
from tracebench_torch.replay.tolerances import Tolerance, tolerance_for
from tracebench_torch.values import from_json

_SAME_RUNTIME = "the runtime is the recorded one, so only an equal answer will do"


@dataclass
class Rerun:
    """A rebuilt model, with the recorded batch and settings to run on it."""

    model: Any
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype | None
    runtime: dict[str, Any]
    call: dict[str, Any]
    batch: Sequence[Member]
    differences: tuple[str, ...]

    @property
    def tolerance(self) -> Tolerance:
        cudnn_layers = (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase)
        uses_cudnn = any(isinstance(each, cudnn_layers) for each in self.model.modules())
        return tolerance_for(self.runtime, torch_runtime.facts(self.model), uses_cudnn)

    def start(self) -> tuple[list[Any], dict[str, Any]]:
        """Restore the recorded RNG state, and return the call's arguments."""
        if "rng" in self.batch[0].detail:
            torch_runtime.set_rng_states(self.batch[0].detail["rng"], self.device)
        args, kwargs = calls.arguments(self.batch, self.device, self.dtype)
        return args, {**kwargs, **({"tokenizer": self.tokenizer} if self.call["tokenizer"] else {})}

    def settings(self) -> dict[str, Any]:
        """Return the generation settings as keyword arguments.

        In a `GenerationConfig`, a None that turned a default off would be read as unset.
        """
        transformers = sys.modules["transformers"]
        transformers.logging.set_verbosity_error()  # The original job already saw these warnings.
        self.model.generation_config = transformers.GenerationConfig()
        recorded = {name: from_json(value, self.device) for name, value in self.call["generation"].items()}
        return {
            name: value for name, value in recorded.items() if hasattr(self.model.generation_config, name)
        }

    def noise(self, rows: int) -> Noise | None:
        detail = self.batch[0].detail
        if not (recorded := detail.get("noise")) or recorded["device"] not in ("cpu", self.device.type):
            return None
        device = self.device if recorded["device"] == self.device.type else torch.device("cpu")
        if torch_runtime.noise_probe(device, rows, recorded["vocabulary"]) != recorded["probe"]:
            return None
        return Noise(device, torch_runtime.as_state(detail["rng"][device.type]))

    def check(self) -> tuple[list[RowCheck], bool]:
        """Run the one-pass check. Return each row's result, and whether token choices were checked too."""
        settings = self.settings()
        tokens = torch.tensor([row for member in self.batch for row in member.output["tokens"]])
        noise = self.noise(len(tokens)) if checks_choices(settings) else None
        checks = one_pass(self.model, self.start()[1], settings, tokens, noise)
        return checks, checks_choices(settings) and (noise is not None or not settings.get("do_sample"))

    def misdescribed(self) -> set[int]:
        """Find the decisions whose recorded text does not match their tokens.

        This matters because a dossier shows the text.
        """
        requests, _ = calls.requests_of(calls.inputs_of(self.batch), len(self.batch), self.tokenizer)

        def said(member: Member) -> Any:
            rows = member.output["tokens"] if self.call["method"] == "generate" else []
            return calls.generated_outputs(rows, 1, self.tokenizer)[0].get(TEXT) if rows else None

        return {
            at
            for at, each in enumerate(self.batch)
            if (each.request.get(TEXT), each.output.get(TEXT)) != (requests[at].get(TEXT), said(each))
        }


_OTHER_SCORES = Result("diverged", "its tokens are equal, but not the scores that its batch also returned")
_MISDESCRIBED = Result("diverged", "its recorded text is not that of its tokens")


def judge_generation(rerun: Rerun) -> list[Result]:
    batch, settings, (_, inputs) = rerun.batch, rerun.settings(), rerun.start()
    given = rerun.model.generate(**inputs, **settings)
    outputs = calls.generated_outputs(
        calls.new_tokens(given, inputs, rerun.model).tolist(), len(batch), rerun.tokenizer
    )
    wrong_text, pad = rerun.misdescribed(), _pad(settings)
    firsts = [
        _first_difference(member.output["tokens"], output["tokens"], pad)
        for member, output in zip(batch, outputs, strict=True)
    ]
    same_numbers = batch[0].detail.get("numbers") == calls.numbers_digest(given)
    checks, covers_choices = _try_check(rerun) if any(firsts) or not same_numbers else ([], False)
    results = []
    for at, (member, output, first) in enumerate(zip(batch, outputs, firsts, strict=True)):
        own = checks[at * len(output["tokens"]) : (at + 1) * len(output["tokens"])]
        result = Result("exact")
        if first:
            result = _tolerate(
                rerun,
                member,
                _divergence(rerun, member, output, first, own if covers_choices else []),
                own,
                covers_choices,
            )
        elif not same_numbers:
            result = _tolerate(rerun, member, _OTHER_SCORES, own, covers_choices)
        results.append(
            replace(
                _MISDESCRIBED if at in wrong_text and result.outcome != "diverged" else result, output=output
            )
        )
    return results


def _pad(settings: dict[str, Any]) -> int | None:
    ends = settings.get("eos_token_id")
    pad: int | None = settings.get("pad_token_id")
    return pad if pad is not None else ends[0] if isinstance(ends, list) else ends


def _first_difference(
    recorded: list[list[int]], replayed: list[list[int]], pad: int | None
) -> tuple[int, int] | None:
    """Return the sequence and position of the first differing token, ignoring trailing padding."""
    for number, (then, now) in enumerate(zip(recorded, replayed, strict=True)):
        width = max(len(then), len(now))
        pairs = zip(*([*row, *[pad] * (width - len(row))] for row in (then, now)), strict=True)
        if (at := next((at for at, (left, right) in enumerate(pairs) if left != right), None)) is not None:
            return number, at
    return None


def _try_check(rerun: Rerun) -> tuple[list[RowCheck], bool]:
    """Run the one-pass check where it applies.

    In train mode it does not, since one pass would draw other dropout masks than the original steps did.
    """
    if rerun.model.training or "inputs_embeds" in rerun.batch[0].request:
        return [], False
    rows = [row for member in rerun.batch for row in member.output["tokens"]]
    vocabulary = rerun.model.config.get_text_config(decoder=True).vocab_size
    if (
        len(set(map(len, rows))) != 1
        or not rows[0]
        or not all(0 <= token < vocabulary for row in rows for token in row)
    ):
        return [], False
    return rerun.check()


def measure(member: Member, checks: Sequence[RowCheck], is_beam_search: bool) -> tuple[float, float]:
    """Return a decision's worst shortfall in logits, and the largest change in a log-probability."""
    shortfall = drift = 0.0
    for check, recorded in zip(checks, member.detail["log_probabilities"], strict=True):
        moved = (
            (check.log_probabilities - recorded[: len(check.log_probabilities)]).abs().nan_to_num(math.inf)
        )
        drift = max(drift, float(moved.max()))
        if not is_beam_search:
            shortfall = max(shortfall, float(check.shortfalls.max()) if check.ends_right else math.inf)
    return shortfall, drift


def _divergence(
    rerun: Rerun, member: Member, output: dict[str, Any], first: tuple[int, int], checks: Sequence[RowCheck]
) -> Result:
    number, position = first
    step = position - rerun.model.config.is_encoder_decoder  # Its output begins with a start token.
    shortfalls = checks[number].shortfalls.tolist() if checks else []
    margin = round(shortfalls[step], 6) if 0 <= step < len(shortfalls) and shortfalls[step] < 1e30 else None

    def token(rows: list[list[int]]) -> str:
        if not (found := rows[number][position : position + 1]):
            return "the end"
        return str(found[0]) + ("" if rerun.tokenizer is None else f" {rerun.tokenizer.decode(found)!r}")

    return Result(
        "diverged", _SAME_RUNTIME, position, margin, (token(member.output["tokens"]), token(output["tokens"]))
    )


def _tolerate(
    rerun: Rerun, member: Member, result: Result, checks: Sequence[RowCheck], covers_choices: bool
) -> Result:
    """On another runtime, a divergence that rounding explains is within tolerance."""
    if not rerun.differences:
        return result
    if not checks or member.detail["log_probabilities"] is None:
        return replace(
            result, reason="its answer differs, and this kind of call has no check across runtimes"
        )
    tolerance, settings = rerun.tolerance, rerun.settings()
    shortfall, drift = measure(member, checks, is_beam_search=not checks_choices(settings))
    notes = [
        f"one pass, at the {tolerance.dtype} tolerance: a token may fall {tolerance.shortfall:g} logits short, "
        f"and its log-probability may move {tolerance.drift:g}. {tolerance.error_rates}"
    ]
    if not covers_choices:
        why = (
            "the sampling noise cannot be redrawn on this device"
            if checks_choices(settings)
            else "one pass cannot follow this way of decoding"
        )
        allowed = ", and that it could be sampled" if checks_choices(settings) else ""
        notes.append(
            f"{why}. Checked: each token's log-probability{allowed}. "
            "NOT checked: that these tokens are the ones that would be picked"
        )
    is_within = shortfall <= tolerance.shortfall and drift <= tolerance.drift
    reason = f"its worst token falls {min(shortfall, 1e30):.3g} logits short, and a log-probability moved {drift:.3g}"
    return replace(
        result, outcome="within_tolerance" if is_within else "diverged", reason=reason, notes=tuple(notes)
    )


def judge_forward(rerun: Rerun) -> list[Result]:
    args, kwargs = rerun.start()
    rows, shared = calls.split(calls.forward_tensors(rerun.model(*args, **kwargs)), len(rerun.batch))
    wrong_text, results = rerun.misdescribed(), []
    for at, (member, row) in enumerate(zip(rerun.batch, rows, strict=True)):
        output = calls.condensed(calls.labelled(row, rerun.model), rerun.call)
        result = _compare(
            rerun, {**member.output, **rerun.batch[0].detail.get("outputs", {})}, {**output, **shared}
        )
        results.append(replace(_MISDESCRIBED if at in wrong_text else result, output=output))
    return results


def _choice(scores: torch.Tensor) -> torch.Tensor:
    """Return the predicted class: the argmax of several scores.

    A single score may be a logit or a probability, so it is compared with both 0 and 0.5.
    """
    if scores.ndim and scores.shape[-1] > 1:
        return scores.argmax(-1)
    return torch.stack([scores > 0, scores > 0.5])


def _compare(rerun: Rerun, recorded: dict[str, Any], replayed: dict[str, Any]) -> Result:
    if payloads.encode(recorded) == payloads.encode(replayed):
        return Result("exact")
    pairs = [
        (value, replayed.get(name, torch.empty(0)))
        for name, value in recorded.items()
        if isinstance(value, torch.Tensor)
    ]
    if recorded.keys() != replayed.keys() or any(then.shape != now.shape for then, now in pairs):
        return Result("diverged", "its output has another shape")
    gap = max(
        float((then.double() - now.double()).abs().nan_to_num(math.inf).max())
        for then, now in pairs
        if then.numel()
    )
    reason = f"its numbers differ by up to {gap:.3g}" if gap else "its numbers differ"
    if recorded.get("label") != replayed.get("label"):
        return Result(
            "diverged",
            f"its label differs, and {reason}",
            candidates=(repr(recorded["label"]), repr(replayed["label"])),
        )
    if not rerun.differences:
        return Result("diverged", f"{reason}; {_SAME_RUNTIME}")
    limit, scores = (
        rerun.tolerance.number,
        [name for name in ("logits", "output") if name in recorded],
    )
    is_within = all(
        torch.allclose(then.double(), now.double(), limit, limit)
        if then.is_floating_point()
        else torch.equal(then, now)
        for then, now in pairs
    ) and all(
        torch.equal(_choice(recorded[name]), _choice(replayed[name]))
        for name in scores
        if recorded[name].is_floating_point()
    )
    note = (
        f"numbers were compared within {limit:g}, absolute and relative, and the largest had to stay the "
        "largest; this tolerance has no measured error rates"
    )
    if any(name.endswith(".digest") for name in recorded):
        note += "; of outputs too large to keep, only the largest were compared"
    return Result("within_tolerance" if is_within else "diverged", reason, notes=(note,))
