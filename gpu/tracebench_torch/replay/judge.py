"""Compare a replayed batch with its recording, and give each decision a verdict."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from tracebench.adapter import payloads, rng
from tracebench.adapter.replay import Reason, RecordedDecision, Result
from tracebench_torch import calls, torch_runtime
from tracebench_torch.calls import TEXT
from tracebench_torch.replay import controls
from tracebench_torch.replay.fit import Passes, fit_of_numbers, fit_of_tokens
from tracebench_torch.replay.one_pass import Noise, RowCheck, checks_choices, one_pass
from tracebench_torch.replay.tolerances import Fit, Tolerance, tolerance_for
from tracebench_torch.values import from_json

_SAME_RUNTIME = "the runtime is the recorded one, so only an equal answer will do"
_JITTERS = {"generate": 2, "forward": 4}
"""A `forward` may return a single number, so it takes more passes to see how far rounding moves it."""
_Read = TypeVar("_Read")


@dataclass
class Rerun:
    """A rebuilt model, with the recorded batch and settings to run on it."""

    model: Any
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype | None
    runtime: dict[str, Any]
    call: dict[str, Any]
    batch: Sequence[RecordedDecision]
    differences: tuple[str, ...]

    @cached_property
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

    def check(self, noise: Noise | None = None) -> list[list[RowCheck]]:
        """Run the one-pass check, and return the results of each decision's sequences."""
        settings = self.settings()
        tokens = torch.tensor([row for member in self.batch for row in member.output["tokens"]])
        checks = one_pass(self.model, self.start()[1], settings, tokens, noise)
        if not checks_choices(settings):
            checks = [
                each._replace(shortfalls=torch.zeros_like(each.shortfalls), ends_right=True)
                for each in checks
            ]
        each = len(checks) // len(self.batch)
        return [checks[at : at + each] for at in range(0, len(checks), each)]

    def outputs(self) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
        """Run a `forward`. Return each decision's output, and the outputs that belong to the whole batch."""
        args, kwargs = self.start()
        rows, shared = calls.split(calls.forward_tensors(self.model(*args, **kwargs)), len(self.batch))
        return [calls.condense(calls.with_label(row, self.model), self.call) for row in rows], shared

    def forward(self) -> list[dict[str, Any]]:
        """Return all the outputs that bear on each decision."""
        outputs, shared = self.outputs()
        return [{**each, **shared} for each in outputs]

    def controlled(
        self, replayed: Sequence[_Read], read: Callable[["Rerun"], Sequence[_Read]]
    ) -> list[Passes[_Read]]:
        """Read the batch again under each control, and return each decision's passes."""

        def again(batch: Sequence[RecordedDecision]) -> Sequence[_Read]:
            with rng.restored(batch[0].detail.get("other_rng", {})):
                return read(replace(self, batch=batch))

        jittered, special = [], getattr(self.tokenizer, "all_special_ids", ())
        for seed in range(_JITTERS[self.call["method"]]):
            with controls.jittered(self.model, self.tolerance.roundoff, seed):
                jittered.append(again(self.batch))
        decoys = [
            again([controls.decoy(each, share, special) for each in self.batch]) for share in controls.DECOYS
        ]
        return [
            Passes(own, [each[at] for each in jittered], [each[at] for each in decoys])
            for at, own in enumerate(replayed)
        ]

    def misdescribed(self) -> set[int]:
        """Find the decisions whose recorded text does not match their tokens.

        This matters because a dossier shows the text.
        """
        requests, _ = calls.requests_of(calls.inputs_of(self.batch), len(self.batch), self.tokenizer)

        def said(member: RecordedDecision) -> Any:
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
    checks, unchecked = _try_check(rerun) if any(firsts) or not same_numbers else ([], None)
    can_fit = checks and rerun.differences and batch[0].detail["log_probabilities"] is not None
    passes = rerun.controlled(checks, Rerun.check) if can_fit else []
    results = []
    for at, (member, output, first) in enumerate(zip(batch, outputs, firsts, strict=True)):
        result = Result("exact") if same_numbers else _OTHER_SCORES
        if first:
            result = _divergence(rerun, member, output, first, checks[at] if checks and not unchecked else [])
        if result.outcome == "diverged" and rerun.differences:
            result = _tolerate(rerun, member, result, passes[at] if passes else None, unchecked)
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


def _try_check(rerun: Rerun) -> tuple[list[list[RowCheck]], str | None]:
    """Run the one-pass check where it applies. If it cannot check the choice of tokens, also return why.

    In train mode it does not apply, since one pass would draw other dropout masks than the original steps did.
    """
    if rerun.model.training or "inputs_embeds" in rerun.batch[0].request:
        return [], None
    rows = [row for member in rerun.batch for row in member.output["tokens"]]
    vocabulary = rerun.model.config.get_text_config(decoder=True).vocab_size
    if (
        len(set(map(len, rows))) != 1
        or not rows[0]
        or not all(0 <= token < vocabulary for row in rows for token in row)
    ):
        return [], None
    if not checks_choices(settings := rerun.settings()):
        why = "one pass cannot follow this way of decoding. Checked: each token's log-probability"
        return rerun.check(), why
    noise = rerun.noise(len(rows))
    if noise is None and settings.get("do_sample"):
        return rerun.check(), (
            "the sampling noise cannot be redrawn on this device. "
            "Checked: each token's log-probability, and that it could be sampled"
        )
    return rerun.check(noise), None


def _divergence(
    rerun: Rerun,
    member: RecordedDecision,
    output: dict[str, Any],
    first: tuple[int, int],
    checks: Sequence[RowCheck],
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
    rerun: Rerun,
    member: RecordedDecision,
    result: Result,
    passes: Passes[list[RowCheck]] | None,
    unchecked: str | None,
) -> Result:
    """On another runtime, a divergence that rounding explains is within tolerance."""
    if passes is None:
        return replace(
            result, reason="its answer differs, and this kind of call has no check across runtimes"
        )
    fit = fit_of_tokens(member.detail, passes, rerun.tolerance)
    result = _by_fit(replace(result, reason="its answer differs"), fit, rerun.tolerance)
    if unchecked:
        note = f"{unchecked}. NOT checked: that these tokens are the ones that would be picked"
        return replace(result, notes=(*result.notes, note))
    return result


def _by_fit(result: Result, fit: Fit, tolerance: Tolerance) -> Result:
    reason = f"{result.reason}, with a misfit of {fit.misfit:.2g}"
    notes = [
        f"a misfit is the distance between the recorded and the replayed numbers, where 1 is the most that "
        f"{tolerance.dtype} rounding explains for this model and request. A change to the request or the "
        "weights that moves them less is not seen; docs/tolerances.md has the measured error rates"
    ]
    if fit.doubt:
        reason = f"cannot tell a change from {tolerance.dtype} rounding: {fit.doubt} ({reason})"
        notes.append(
            "where the check cannot tell, nothing is proved or disproved: replay on the recorded runtime"
        )
    code = Reason.UNDETERMINED if fit.doubt else None
    return replace(result, outcome=fit.outcome, reason=reason, code=code, notes=(*notes, *result.notes))


def judge_forward(rerun: Rerun) -> list[Result]:
    (outputs, shared), wrong_text, results = rerun.outputs(), rerun.misdescribed(), []
    replayed = [{**each, **shared} for each in outputs]
    passes: list[Passes[dict[str, Any]]] = []
    for at, member in enumerate(rerun.batch):
        recorded = {**member.output, **rerun.batch[0].detail.get("outputs", {})}
        result, may_be_rounding = _compare(recorded, replayed[at])
        if may_be_rounding and rerun.differences:
            passes = passes or rerun.controlled(replayed, Rerun.forward)
            result = _by_fit(result, fit_of_numbers(recorded, passes[at], rerun.tolerance), rerun.tolerance)
        elif may_be_rounding:
            result = Result("diverged", f"{result.reason}; {_SAME_RUNTIME}")
        results.append(replace(_MISDESCRIBED if at in wrong_text else result, output=outputs[at]))
    return results


def _choice(scores: torch.Tensor) -> torch.Tensor:
    """Return the predicted class: the argmax of several scores.

    A single score may be a logit or a probability, so it is compared with both 0 and 0.5.
    """
    if scores.ndim and scores.shape[-1] > 1:
        return scores.argmax(-1)
    return torch.stack([scores > 0, scores > 0.5])


def _compare(recorded: dict[str, Any], replayed: dict[str, Any]) -> tuple[Result, bool]:
    """Return the result on the recorded runtime, and whether rounding on another might excuse it."""
    if payloads.encode(recorded) == payloads.encode(replayed):
        return Result("exact"), False
    pairs = [
        (value, replayed.get(name, torch.empty(0)))
        for name, value in recorded.items()
        if isinstance(value, torch.Tensor)
    ]
    if recorded.keys() != replayed.keys() or any(then.shape != now.shape for then, now in pairs):
        return Result("diverged", "its output has another shape"), False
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
        ), False
    scores = [
        name for name in ("logits", "output") if name in recorded and recorded[name].is_floating_point()
    ]
    choices = [(_choice(recorded[name]), _choice(replayed[name])) for name in scores]
    if not all(then.is_floating_point() or torch.equal(then, now) for then, now in pairs + choices):
        return Result("diverged", f"its choice differs, and {reason}"), False
    if any(name.endswith(".digest") for name in recorded):
        note = "of outputs too large to keep, only the largest were compared"
        return Result("diverged", reason, notes=(note,)), True
    return Result("diverged", reason), True
