"""Compare a replayed batch with its recording, and give each decision a verdict."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from tracebench.adapter.custom_calls import RecordedDecision, Result
from tracebench.adapter.models import Reason, payloads
from tracebench.environment import rng
from tracebench_torch import calls, torch_runtime
from tracebench_torch.calls import TEXT
from tracebench_torch.replay import controls
from tracebench_torch.replay.fit import Passes, fit_of_numbers, fit_of_tokens
from tracebench_torch.replay.one_pass import Noise, RowCheck, checks_choices, one_pass
from tracebench_torch.replay.tolerances import Fit, Tolerance, tolerance_for
from tracebench_torch.values import from_json

_SAME_RUNTIME = "the runtime is the recorded one, so the answer must be identical"
_JITTERS = {"generate": 2, "forward": 4}
"""A `forward` may return a single number, so it takes more passes to see how far rounding moves it."""
_Output = TypeVar("_Output")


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
        """Return the recorded sampling noise, or None if this device would draw different noise."""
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
                each._replace(shortfalls=torch.zeros_like(each.shortfalls), ends_correctly=True)
                for each in checks
            ]
        per_decision = len(checks) // len(self.batch)
        return [checks[at : at + per_decision] for at in range(0, len(checks), per_decision)]

    def outputs(self) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
        """Run a `forward`. Return each decision's output, and the outputs that belong to the whole batch."""
        args, kwargs = self.start()
        rows, shared = calls.split(calls.forward_tensors(self.model(*args, **kwargs)), len(self.batch))
        return [calls.condense(calls.with_label(row, self.model), self.call) for row in rows], shared

    def forward(self) -> list[dict[str, Any]]:
        """Return each decision's outputs, together with those of the whole batch."""
        outputs, shared = self.outputs()
        return [{**each, **shared} for each in outputs]

    def with_controls(
        self, replayed: Sequence[_Output], run_pass: Callable[["Rerun"], Sequence[_Output]]
    ) -> list[Passes[_Output]]:
        """Run the batch again with jitter and with decoys, and return each decision's passes."""

        def rerun_with(batch: Sequence[RecordedDecision]) -> Sequence[_Output]:
            with rng.restored(batch[0].detail.get("other_rng", {})):
                return run_pass(replace(self, batch=batch))

        jittered, special = [], getattr(self.tokenizer, "all_special_ids", ())
        for seed in range(_JITTERS[self.call["method"]]):
            with controls.jittered(self.model, self.tolerance.roundoff, seed):
                jittered.append(rerun_with(self.batch))
        decoys = [
            rerun_with([controls.decoy(each, share, special) for each in self.batch])
            for share in controls.DECOYS
        ]
        return [
            Passes(result, [each[at] for each in jittered], [each[at] for each in decoys])
            for at, result in enumerate(replayed)
        ]

    def text_mismatches(self) -> set[int]:
        """Find the decisions whose recorded text, which `show` prints, does not match their tokens."""
        requests, _ = calls.requests_of(calls.inputs_of(self.batch), len(self.batch), self.tokenizer)

        def decoded_text(member: RecordedDecision) -> Any:
            rows = member.output["tokens"] if self.call["method"] == "generate" else []
            return calls.generated_outputs(rows, 1, self.tokenizer)[0].get(TEXT) if rows else None

        return {
            at
            for at, each in enumerate(self.batch)
            if (each.request.get(TEXT), each.output.get(TEXT)) != (requests[at].get(TEXT), decoded_text(each))
        }


_OTHER_SCORES = Result("diverged", "its tokens are equal, but not the scores that its batch also returned")
_TEXT_MISMATCH = Result("diverged", "its recorded text does not match its tokens")


def judge_generation(rerun: Rerun) -> list[Result]:
    batch, settings, (_, inputs) = rerun.batch, rerun.settings(), rerun.start()
    generated = rerun.model.generate(**inputs, **settings)
    tokens = calls.new_tokens(generated, inputs, rerun.model).tolist()
    outputs = calls.generated_outputs(tokens, len(batch), rerun.tokenizer)
    wrong_text, pad = rerun.text_mismatches(), _pad_token(settings)
    first_differences = [
        _first_difference(member.output["tokens"], output["tokens"], pad)
        for member, output in zip(batch, outputs, strict=True)
    ]
    same_numbers = batch[0].detail.get("numbers") == calls.numbers_digest(generated)
    checks, unchecked = _try_check(rerun) if any(first_differences) or not same_numbers else ([], None)
    can_fit = checks and rerun.differences and batch[0].detail["log_probabilities"] is not None
    passes = rerun.with_controls(checks, Rerun.check) if can_fit else []
    results = []
    for at, (member, output, first) in enumerate(zip(batch, outputs, first_differences, strict=True)):
        result = Result("exact") if same_numbers else _OTHER_SCORES
        if first:
            result = _divergence(rerun, member, output, first, checks[at] if checks and not unchecked else [])
        if result.outcome == "diverged" and rerun.differences:
            result = _judge_across_runtimes(rerun, member, result, passes[at] if passes else None, unchecked)
        if at in wrong_text and result.outcome != "diverged":
            result = _TEXT_MISMATCH
        results.append(replace(result, output=output))
    return results


def _pad_token(settings: dict[str, Any]) -> int | None:
    pad: int | None = settings.get("pad_token_id")
    if pad is None:
        ends = settings.get("eos_token_id")
        pad = ends[0] if isinstance(ends, list) else ends
    return pad


def _first_difference(
    recorded: list[list[int]], replayed: list[list[int]], pad: int | None
) -> tuple[int, int] | None:
    """Return the sequence and position of the first differing token, ignoring trailing padding."""
    for number, (before, after) in enumerate(zip(recorded, replayed, strict=True)):
        width = max(len(before), len(after))
        pairs = zip(*([*row, *[pad] * (width - len(row))] for row in (before, after)), strict=True)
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
    is_rectangular = len(set(map(len, rows))) == 1 and rows[0]
    if not (is_rectangular and all(0 <= token < vocabulary for row in rows for token in row)):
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
    """Describe the first differing token, and by how many logits the recorded token lost."""
    number, position = first
    step = position - rerun.model.config.is_encoder_decoder  # A decoder's output has a start token.
    shortfalls = checks[number].shortfalls.tolist() if checks else []
    margin = round(shortfalls[step], 6) if 0 <= step < len(shortfalls) and shortfalls[step] < 1e30 else None

    def token(rows: list[list[int]]) -> str:
        if not (ids := rows[number][position : position + 1]):
            return "the end"
        return str(ids[0]) + ("" if rerun.tokenizer is None else f" {rerun.tokenizer.decode(ids)!r}")

    candidates = token(member.output["tokens"]), token(output["tokens"])
    return Result("diverged", _SAME_RUNTIME, position, margin, candidates)


def _judge_across_runtimes(
    rerun: Rerun,
    member: RecordedDecision,
    result: Result,
    passes: Passes[list[RowCheck]] | None,
    unchecked: str | None,
) -> Result:
    """Judge a divergence on another runtime, where it is within tolerance if rounding explains it."""
    if passes is None:
        return replace(
            result, reason="its answer differs, and this kind of call has no check across runtimes"
        )
    fit = fit_of_tokens(member.detail, passes, rerun.tolerance)
    result = _judge_by_fit(replace(result, reason="its answer differs"), fit, rerun.tolerance)
    if unchecked:
        note = f"{unchecked}. NOT checked: that these tokens are the ones that would be picked"
        return replace(result, notes=(*result.notes, note))
    return result


def _judge_by_fit(result: Result, fit: Fit, tolerance: Tolerance) -> Result:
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
    (outputs, shared), wrong_text, results = rerun.outputs(), rerun.text_mismatches(), []
    replayed = [{**each, **shared} for each in outputs]
    passes: list[Passes[dict[str, Any]]] = []
    for at, member in enumerate(rerun.batch):
        recorded = {**member.output, **rerun.batch[0].detail.get("outputs", {})}
        result, may_be_rounding = _compare(recorded, replayed[at])
        if may_be_rounding and rerun.differences:
            passes = passes or rerun.with_controls(replayed, Rerun.forward)
            result = _judge_by_fit(
                result, fit_of_numbers(recorded, passes[at], rerun.tolerance), rerun.tolerance
            )
        elif may_be_rounding:
            result = Result("diverged", f"{result.reason}; {_SAME_RUNTIME}")
        results.append(replace(_TEXT_MISMATCH if at in wrong_text else result, output=outputs[at]))
    return results


def _predicted_class(scores: torch.Tensor) -> torch.Tensor:
    """Return the predicted class: the argmax of several scores.

    A single score may be a logit or a probability, so it is compared with both 0 and 0.5.
    """
    if scores.ndim and scores.shape[-1] > 1:
        return scores.argmax(-1)
    return torch.stack([scores > 0, scores > 0.5])


def _compare(recorded: dict[str, Any], replayed: dict[str, Any]) -> tuple[Result, bool]:
    """Compare outputs exactly. Also return whether rounding on another runtime could explain a difference."""
    if payloads.encode(recorded) == payloads.encode(replayed):
        return Result("exact"), False
    pairs = [
        (value, replayed.get(name, torch.empty(0)))
        for name, value in recorded.items()
        if isinstance(value, torch.Tensor)
    ]
    if recorded.keys() != replayed.keys() or any(before.shape != after.shape for before, after in pairs):
        return Result("diverged", "its output has another shape"), False
    gap = max(
        float((before.double() - after.double()).abs().nan_to_num(math.inf).max())
        for before, after in pairs
        if before.numel()
    )
    reason = f"its numbers differ by up to {gap:.3g}" if gap else "its numbers differ"
    if recorded.get("label") != replayed.get("label"):
        labels = repr(recorded["label"]), repr(replayed["label"])
        return Result("diverged", f"its label differs, and {reason}", candidates=labels), False
    scores = [
        name for name in ("logits", "output") if name in recorded and recorded[name].is_floating_point()
    ]
    choices = [(_predicted_class(recorded[name]), _predicted_class(replayed[name])) for name in scores]
    if not all(before.is_floating_point() or torch.equal(before, after) for before, after in pairs + choices):
        return Result("diverged", f"its choice differs, and {reason}"), False
    if any(name.endswith(".digest") for name in recorded):
        note = "of outputs too large to keep, only the largest were compared"
        return Result("diverged", reason, notes=(note,)), True
    return Result("diverged", reason), True
