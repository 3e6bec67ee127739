"""How well a recording fits its replay, in units of what rounding does to that model on that request."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from tracebench_torch.replay.one_pass import RowCheck
from tracebench_torch.replay.tolerances import FEW_NUMBERS, FITS, Fit, Tolerance, allowance

_Read_co = TypeVar("_Read_co", covariant=True)
_SUM_ROUNDOFF = 2**-22
"""A mean is summed in float32. That error, unlike the logits' own, does not shrink as the vocabulary grows."""


class Passes(NamedTuple, Generic[_Read_co]):
    """What was read from the model for one decision: as it was asked, and under each control."""

    replayed: _Read_co
    jittered: Sequence[_Read_co]
    decoys: Sequence[_Read_co]


def misfit(gaps: torch.Tensor, variances: torch.Tensor) -> float:
    """Return the largest ratio of gaps to what rounding allows, over spans of 1, 2, 4 … and all steps.

    `gaps` has a row for each step, and `variances` has the variance that rounding gives that step's gaps.
    Long spans find a small shift that lasts, and short ones find a single false step.
    """
    squares, variances = gaps.double().square().mean(1), variances.double()
    worst = 0.0
    for power in range((len(squares) - 1).bit_length() + 1):
        span = min(2**power, len(squares))
        seen, expected = (each.unfold(0, span, 1).mean(1) for each in (squares, variances))
        # A short span's variance rests on few draws, so it counts as no less than the sequence's.
        ratios = (seen / expected.maximum(variances.mean())).where(seen != 0, 0)
        ratio = float(ratios.nan_to_num(math.inf, math.inf).max().sqrt())
        worst = max(worst, ratio / allowance(span, len(squares)))
    return worst


def _variances(replayed: torch.Tensor, jittered: Sequence[torch.Tensor]) -> torch.Tensor:
    return (torch.stack(list(jittered)).double() - replayed.double()).square().mean((0, -1))


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """Adding one number to every logit changes no probability, and rounding often does that."""
    return logits - logits.mean(-1, keepdim=True)


def fit_of_tokens(detail: Mapping[str, Any], passes: Passes[Sequence[RowCheck]], tolerance: Tolerance) -> Fit:
    """Fit all of a decision's sequences. The worst one counts, and any one may expose a decoy."""
    # Beam searches and older capsules have no profiles, and a model that rules tokens out has no means.
    has_profiles = "profiles" in detail and all(each.profiles.isfinite().all() for each in passes.replayed)

    def gaps(check: RowCheck, number: int) -> torch.Tensor:
        moved = check.log_probabilities - detail["log_probabilities"][number, : len(check.log_probabilities)]
        return torch.stack([moved.abs(), check.shortfalls if check.ends_right else moved + math.inf])

    def of_sequence(check: RowCheck, number: int) -> float:
        own, jittered = passes.replayed[number], [each[number] for each in passes.jittered]
        of_logit = _variances(_centred(own.leaders), [_centred(each.leaders) for each in jittered])
        drifts, shortfalls = gaps(check, number)[..., None]
        found = [misfit(drifts, of_logit), misfit(shortfalls, 2 * of_logit)]  # Two logits make a shortfall.
        if has_profiles:
            moved = _centred(check.profiles - detail["profiles"][number, : len(own.profiles)])
            of_means = _variances(_centred(own.profiles), [_centred(each.profiles) for each in jittered])
            least = (own.profiles.double() * _SUM_ROUNDOFF).square().mean(-1)
            found += map(misfit, moved.unbind(1), of_means.maximum(least).unbind(1))
        return max(found)

    def of_pass(checks: Sequence[RowCheck]) -> float:
        return max(of_sequence(check, number) for number, check in enumerate(checks))

    is_bounded = all(
        (gaps(check, number) <= tolerance.token).all() for number, check in enumerate(passes.replayed)
    )
    margin = FITS if has_profiles else FEW_NUMBERS
    return Fit(of_pass(passes.replayed), min(map(of_pass, passes.decoys)) > margin, is_bounded)


def fit_of_numbers(
    recorded: Mapping[str, Any], passes: Passes[Mapping[str, Any]], tolerance: Tolerance
) -> Fit:
    """Fit the floating-point outputs of a `forward`. A tensor's last dimension counts as one step."""

    def steps(values: torch.Tensor) -> torch.Tensor:
        return values.reshape(-1, values.shape[-1] if values.ndim else 1).double()

    def has(name: str, outputs: Mapping[str, Any]) -> bool:
        """A control may change an output's shape, as when a detector finds one more box."""
        return name in outputs and outputs[name].shape == recorded[name].shape

    def of_output(name: str, outputs: Mapping[str, Any]) -> float:
        if not has(name, outputs):
            return math.inf
        is_finite = steps(passes.replayed[name]).isfinite()
        alike = [each for each in (passes.replayed, *passes.jittered) if has(name, each)]
        own, *jittered = (steps(each[name]).where(is_finite, 0) for each in alike)
        # The jittered passes may all round to the same numbers, but the output was rounded too, maybe to zero.
        least = (own.abs().clamp(min=tolerance.roundoff) * tolerance.roundoff).square().mean(1) / 3
        then, now = steps(recorded[name]), steps(outputs[name])
        return misfit((now - then).where(now != then, 0), _variances(own, jittered or [own]).maximum(least))

    def of_pass(outputs: Mapping[str, Any]) -> float:
        return max((of_output(name, outputs) for name in names), default=0.0)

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
    return Fit(of_pass(passes.replayed), min(map(of_pass, passes.decoys)) > FEW_NUMBERS, is_bounded)
