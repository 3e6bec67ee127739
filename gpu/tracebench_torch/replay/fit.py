"""Measures the distance between recorded and replayed numbers, relative to the model's rounding error."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from tracebench_torch.replay.one_pass import RowCheck
from tracebench_torch.replay.tolerances import FEW_NUMBERS, FITS, Fit, Tolerance, allowance

_Output_co = TypeVar("_Output_co", covariant=True)
_SUM_ROUNDOFF = 2**-22
"""A mean is summed in float32. That error, unlike the logits' own, does not shrink as the vocabulary grows."""


class Passes(NamedTuple, Generic[_Output_co]):
    """One decision's results from the plain replay, the jittered passes and the decoy passes (see `controls`)."""

    replayed: _Output_co
    jittered: Sequence[_Output_co]
    decoys: Sequence[_Output_co]


def misfit(gaps: torch.Tensor, variances: torch.Tensor) -> float:
    """Return the largest ratio of gaps to what rounding allows, over spans of 1, 2, 4 … and all steps.

    `gaps` has a row for each step, and `variances` has the variance that rounding gives that step's gaps.
    Long spans find a small shift that lasts, and short ones find a single false step.
    """
    squares, variances = gaps.double().square().mean(1), variances.double()
    worst = 0.0
    for power in range((len(squares) - 1).bit_length() + 1):
        span = min(2**power, len(squares))
        observed, expected = (each.unfold(0, span, 1).mean(1) for each in (squares, variances))
        # A short span's variance rests on few draws, so the whole sequence's variance is its lower bound.
        ratios = (observed / expected.maximum(variances.mean())).where(observed != 0, 0)
        ratio = float(ratios.nan_to_num(math.inf, math.inf).max().sqrt())
        worst = max(worst, ratio / allowance(span, len(squares)))
    return worst


def _variances(replayed: torch.Tensor, jittered: Sequence[torch.Tensor]) -> torch.Tensor:
    return (torch.stack(list(jittered)).double() - replayed.double()).square().mean((0, -1))


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """Subtract the mean. Rounding often shifts all logits equally, which changes no probability."""
    return logits - logits.mean(-1, keepdim=True)


def fit_of_tokens(detail: Mapping[str, Any], passes: Passes[Sequence[RowCheck]], tolerance: Tolerance) -> Fit:
    """Measure the fit of a decision's generated sequences. The worst sequence counts, for decoys too."""
    # Beam searches and older capsules have no profiles, and a model that emits -inf logits has no finite means.
    has_profiles = "profiles" in detail and all(each.profiles.isfinite().all() for each in passes.replayed)

    def gaps(check: RowCheck, number: int) -> torch.Tensor:
        shift = check.log_probabilities - detail["log_probabilities"][number, : len(check.log_probabilities)]
        return torch.stack([shift.abs(), check.shortfalls if check.ends_correctly else shift + math.inf])

    def sequence_misfit(check: RowCheck, number: int) -> float:
        plain, jittered = passes.replayed[number], [each[number] for each in passes.jittered]
        logit_var = _variances(_centred(plain.top_logits), [_centred(each.top_logits) for each in jittered])
        drifts, shortfalls = gaps(check, number)[..., None]
        # A shortfall is the difference of two logits, so it has twice the variance.
        misfits = [misfit(drifts, logit_var), misfit(shortfalls, 2 * logit_var)]
        if has_profiles:
            shift = _centred(check.profiles - detail["profiles"][number, : len(plain.profiles)])
            mean_var = _variances(_centred(plain.profiles), [_centred(each.profiles) for each in jittered])
            floor = (plain.profiles.double() * _SUM_ROUNDOFF).square().mean(-1)
            misfits += map(misfit, shift.unbind(1), mean_var.maximum(floor).unbind(1))
        return max(misfits)

    def pass_misfit(checks: Sequence[RowCheck]) -> float:
        return max(sequence_misfit(check, number) for number, check in enumerate(checks))

    is_bounded = all(
        (gaps(check, number) <= tolerance.token).all() for number, check in enumerate(passes.replayed)
    )
    margin = FITS if has_profiles else FEW_NUMBERS
    return Fit(pass_misfit(passes.replayed), min(map(pass_misfit, passes.decoys)) > margin, is_bounded)


def fit_of_numbers(
    recorded: Mapping[str, Any], passes: Passes[Mapping[str, Any]], tolerance: Tolerance
) -> Fit:
    """Measure the fit of a `forward`'s floating-point outputs. Each vector along the last axis is one step."""

    def steps(values: torch.Tensor) -> torch.Tensor:
        return values.reshape(-1, values.shape[-1] if values.ndim else 1).double()

    def has_same_shape(name: str, outputs: Mapping[str, Any]) -> bool:
        """Check that an output kept its shape. A control may change it, as when a detector finds one more box."""
        return name in outputs and outputs[name].shape == recorded[name].shape

    def output_misfit(name: str, outputs: Mapping[str, Any]) -> float:
        if not has_same_shape(name, outputs):
            return math.inf
        is_finite = steps(passes.replayed[name]).isfinite()
        comparable = [each for each in (passes.replayed, *passes.jittered) if has_same_shape(name, each)]
        plain, *jittered = (steps(each[name]).where(is_finite, 0) for each in comparable)
        # The jittered passes may all round to the same numbers, but the output was rounded too, maybe to zero.
        floor = (plain.abs().clamp(min=tolerance.roundoff) * tolerance.roundoff).square().mean(1) / 3
        before, after = steps(recorded[name]), steps(outputs[name])
        variances = _variances(plain, jittered or [plain]).maximum(floor)
        return misfit((after - before).where(after != before, 0), variances)

    def pass_misfit(outputs: Mapping[str, Any]) -> float:
        return max((output_misfit(name, outputs) for name in names), default=0.0)

    names = [
        name
        for name, value in recorded.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()
    ]
    limit = tolerance.number
    is_bounded = all(
        torch.allclose(recorded[name].double(), passes.replayed[name].double(), limit, limit)
        for name in names
    )
    return Fit(pass_misfit(passes.replayed), min(map(pass_misfit, passes.decoys)) > FEW_NUMBERS, is_bounded)
