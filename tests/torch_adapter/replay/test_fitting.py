"""The statistic that judges a replay on another runtime, and its controls. Random cases are seeded."""

import math

import pytest
import torch
import transformers
from torch import tensor

from tracebench.replay.interface import RecordedDecision
from tracebench_torch.profiles import profile_of
from tracebench_torch.replay import controls
from tracebench_torch.replay.fit import Passes, fit_of_numbers, fit_of_tokens, misfit
from tracebench_torch.replay.one_pass import RowCheck, _Candidates, _sampled_shortfalls
from tracebench_torch.replay.tolerances import DIVERGES, FITS, TOLERANCES, Fit

BFLOAT16 = TOLERANCES["bfloat16"]


def rounding_errors(steps=None, count=100):
    """Yield gaps that rounding alone made, and their variances, of many shapes and sizes."""
    torch.manual_seed(0)
    for _ in range(count):
        length, width = steps or int(torch.randint(1, 200, ())), int(torch.randint(1, 9, ()))
        deviations = 10 ** (-6 * torch.rand(())) * (1 + torch.rand(length))
        yield torch.randn(length, width) * deviations[:, None], deviations.square()


def test_rounding_alone_fits():
    assert max(misfit(*each) for each in rounding_errors()) <= FITS


def test_a_lasting_shift_diverges_though_each_step_alone_would_fit():
    for gaps, variances in rounding_errors(steps=128):
        shifted = gaps[:, :1].sign() * 3.4 * variances.sqrt()[:, None]
        assert misfit(shifted[:1], variances[:1]) <= FITS and misfit(shifted, variances) > DIVERGES


def test_one_false_step_is_not_averaged_away_by_a_long_sequence():
    for gaps, variances in rounding_errors(steps=1000, count=20):
        gaps[torch.randint(1000, ())] = 25 * variances.max().sqrt()
        assert misfit(gaps, variances) > DIVERGES


def test_a_misfit_has_no_unit_and_grows_with_the_gaps():
    for gaps, variances in rounding_errors(count=20):
        found = misfit(gaps, variances)
        assert misfit(-64 * gaps, 64**2 * variances) == pytest.approx(found)
        assert misfit(2 * gaps, variances) == pytest.approx(2 * found)


@pytest.mark.parametrize(
    ("gap", "variance", "expected"),
    [(0.0, 0.0, 0), (1e-9, 0.0, math.inf), (math.nan, 1.0, math.inf), (1.0, math.nan, math.inf)],
)
def test_a_gap_that_cannot_be_weighed_never_fits(gap, variance, expected):
    assert misfit(tensor([[0.0], [gap]]), tensor([variance] * 2)) == expected


@pytest.mark.parametrize(
    ("fit", "outcome"),
    [
        (Fit(FITS, True, True), "within_tolerance"),
        (Fit(FITS + 0.01, True, True), "not_replayable"),
        (Fit(DIVERGES, True, True), "not_replayable"),
        (Fit(0, False, True), "not_replayable"),
        (Fit(0, True, False), "not_replayable"),
        (Fit(DIVERGES + 0.01, False, False), "diverged"),
    ],
)
def test_a_fit_passes_only_if_its_decoys_would_not(fit, outcome):
    assert fit.outcome == outcome and bool(fit.doubt) == (outcome == "not_replayable")


def row(noise=0.0, **changes):
    """Two steps. Noise moves the top logits and the means by that much."""
    moved = tensor([noise, -noise] * 4)
    check = RowCheck(torch.zeros(2), tensor([-1.0, -2.0]), moved.expand(2, 2, 8), moved.expand(2, 8), True)
    return check._replace(**changes)


OTHER_MEANS = row(0.5).profiles


def outcome_of(first, decoy=None, noise=0.02, fields=("log_probabilities", "profiles")):
    """Of two sequences, only the first may have a fault, or expose a decoy."""
    detail = {name: torch.stack([getattr(row(), name)] * 2) for name in fields}
    decoys = [
        [row(log_probabilities=tensor([-9.0, -9.0])), row()],
        [decoy or row(profiles=OTHER_MEANS), row()],
    ]
    jittered = first._replace(profiles=first.profiles + row(noise).profiles, top_logits=row(noise).top_logits)
    return fit_of_tokens(detail, Passes([first, row()], [[jittered, row(noise)]], decoys), BFLOAT16).outcome


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"shortfalls": tensor([0.0, 0.03]), "log_probabilities": tensor([-1.03, -2.0])}, "within_tolerance"),
        ({"profiles": row().profiles + 5}, "within_tolerance"),
        ({"shortfalls": tensor([0.0, 0.5])}, "diverged"),
        ({"log_probabilities": tensor([-1.0, -2.5])}, "diverged"),
        ({"log_probabilities": tensor([-1.0, math.nan])}, "diverged"),
        ({"profiles": OTHER_MEANS * tensor([[1], [0]])}, "diverged"),
        ({"profiles": OTHER_MEANS * tensor([[0], [1]])}, "diverged"),
        ({"ends_correctly": False}, "diverged"),
        ({"profiles": row().profiles - math.inf}, "not_replayable"),
    ],
)
def test_each_kind_of_evidence_counts(changes, outcome):
    assert outcome_of(row(**changes)) == outcome


def test_the_last_bit_of_a_mean_is_rounding_however_steady_the_model():
    large = row().profiles + 100
    last_bit = large.where(OTHER_MEANS > 0, large.nextafter(tensor(0.0)))
    assert outcome_of(row(profiles=last_bit), noise=0.0) == "within_tolerance"


def test_without_profiles_a_decoy_must_show_in_the_log_probabilities():
    older = {"fields": ["log_probabilities"]}
    assert outcome_of(row(), **older) == "not_replayable"
    near = row(log_probabilities=tensor([-1.0, -2.2]))
    assert (outcome_of(row(), near), outcome_of(row(), near, **older)) == (
        "within_tolerance",
        "not_replayable",
    )
    assert outcome_of(row(), row(log_probabilities=tensor([-1.0, -2.5])), **older) == "within_tolerance"


def test_however_noisy_the_model_a_token_past_the_bound_never_passes():
    found = [
        outcome_of(row(shortfalls=tensor([0.0, each])), row(ends_correctly=False), 1.0)
        for each in (1.0, 1.01)
    ]
    assert found == ["within_tolerance", "not_replayable"]


@pytest.mark.parametrize(
    ("then", "now", "decoy", "outcome"),
    [
        ([1.0, 2.0], [1.0, 2.01], [1.0, 2.5], "within_tolerance"),
        ([-math.inf, 2.0], [-math.inf, 2.01], [-math.inf, 2.5], "within_tolerance"),
        ([1.0, 2.0], [1.0, 2.01], [1.0, 2.02], "not_replayable"),
        ([1.0, 2.0], [1.04, 2.04], [1.0, 2.5], "diverged"),
        ([1.0, 2.0], [1.0, math.nan], [1.0, 2.5], "diverged"),
        ([1.0, 2.0], [1.0, math.inf], [1.0, 2.5], "diverged"),
        ([1e-9], [0.0], [0.5], "within_tolerance"),
        ([1.0], [1.001], [1.0, 1.0], "within_tolerance"),
        ([1, 2], [1, 2], [1, 3], "not_replayable"),
    ],
)
def test_a_forward_passes_only_on_numbers_that_a_decoy_moves(then, now, decoy, outcome):
    then, now, decoy = ({"first": tensor(1.0), "logits": tensor([each])} for each in (then, now, decoy))
    assert fit_of_numbers(then, Passes(now, [now], [decoy]), BFLOAT16).outcome == outcome


def test_a_profile_is_the_means_by_range_and_by_remainder():
    ids = torch.arange(130.0)
    expected = [[7.5 + 16 * at for at in range(8)], [60.0 + at for at in range(8)]]
    assert profile_of(ids).tolist() == expected and profile_of(ids[:3]).tolist() == [[1.0], [1.0]]


def test_a_decoy_changes_one_word_and_no_padding_or_marker():
    request = {"attention_mask": tensor([[0, 1, 1, 1, 1, 1]]), "input_ids": tensor([[5, 9, 0, 7, 8, 9]])}
    found = [
        controls.decoy(RecordedDecision(request, None, None), share, [9]).request for share in controls.DECOYS
    ]
    assert [each["input_ids"].tolist() for each in found] == [[[5, 9, 1, 7, 8, 9]], [[5, 9, 0, 6, 8, 9]]]
    numbers = controls.decoy(RecordedDecision({"#0": torch.ones(1, 50)}, None, None), 0.1, []).request["#0"]
    assert 0.8 <= numbers.min() < numbers.max() <= 1


def test_jitter_stays_within_the_roundoff_and_leaves_nothing_behind():
    model, state = torch.nn.Identity(), torch.get_rng_state()
    given = torch.ones(3, 50_000)
    with controls.jittered(model, 0.01, seed=0):
        moved, ids, mask = model((given, tensor([7]), given * torch.finfo().min))
    assert 0.0099 < (moved - 1).abs().max() < 0.01001 and not moved[0].equal(moved[1])
    assert ids.tolist() == [7] and mask.isfinite().all()
    assert model(given) is given and state.equal(torch.get_rng_state())


def test_a_token_that_ties_at_the_top_k_cut_may_have_been_cut():
    """The third token wins the draw, but a hair's rounding would have kept it out of the top two."""
    candidates = _Candidates(
        tensor([[[3.0, 1.0, 1.0]]]), tensor([[[0, 1, 2]]]), tensor([[[3.0]]]), tensor([[[0]]])
    )
    noise = iter([tensor([[1.0, 1.0, 0.001]])])
    assert _sampled_shortfalls(candidates, [transformers.TopKLogitsWarper(2)], 1.0, noise, True).item() == 0
