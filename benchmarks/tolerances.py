"""How often the one-pass check rejects honest rows, and accepts false ones, at each dtype's tolerance.

Rows are generated in the dtype, and checked in float32. Those generated in float32 are checked with another
attention kernel. Each case has 16 prompts, greedy and under two seeds, with 16 new tokens.
"""

import copy

import torch

from benchmarks.language_model import PROMPTS, TOKENIZER, encoded, load
from tracebench.replay.interface import Member
from tracebench_torch.replay.judging import measure
from tracebench_torch.replay.one_pass import Noise, one_pass
from tracebench_torch.replay.tolerances import TOLERANCES

COMMON = {"max_new_tokens": 16, "pad_token_id": TOKENIZER.pad_token_id}
MODES = [COMMON, {**COMMON, "do_sample": True, "temperature": 0.8, "top_k": 50}]


def noise(seed):
    return Noise(torch.device("cpu"), torch.Generator().manual_seed(seed).get_state())


def perturbed(model, share):
    other = copy.deepcopy(model)
    torch.manual_seed(0)
    for weight in other.parameters():
        weight.data += torch.randn_like(weight) * weight.data.std() * share
    return other


def generated(model, settings, seed):
    inputs = encoded(PROMPTS)
    torch.manual_seed(seed)
    result = model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
    logged = model.compute_transition_scores(result.sequences, result.logits, normalize_logits=True)
    return result.sequences[:, inputs["input_ids"].shape[1] :], logged


checker = load()
checker.set_attn_implementation("eager")
cases = {
    "Honest": (checker, PROMPTS, 0),
    "Another seed": (checker, PROMPTS, 1),
    "Another prompt": (checker, PROMPTS[1:] + PROMPTS[:1], 0),
    "First word changed": (checker, ["Some " + each.partition(" ")[2] for each in PROMPTS], 0),
    **{
        f"Weights with {share:.1%} noise": (perturbed(checker, share), PROMPTS, 0)
        for share in (0.05, 0.01, 0.001)
    },
}
table = {name: [] for name in cases}
for dtype, tolerance in TOLERANCES.items():
    recorder = load().to(getattr(torch, dtype))
    for name, weight in recorder.named_parameters():
        if dtype != "float32" and ".c_" in name and weight.ndim == 2:  # Many times faster on a CPU.
            weight.data = weight.data.T.contiguous().T
    measured = {name: [] for name in cases}
    for settings, seed in ((MODES[0], 0), (MODES[1], 10), (MODES[1], 20)):
        tokens, logged = generated(recorder, settings, seed)
        for name, (model, prompts, shift) in cases.items():
            if shift and not settings.get("do_sample"):
                continue
            checks = one_pass(model, encoded(prompts), settings, tokens, noise(seed + shift))
            members = (Member(None, None, {"log_probabilities": row[None]}) for row in logged)
            measured[name] += [
                measure(member, [check], False) for member, check in zip(members, checks, strict=True)
            ]
    for name, rows in measured.items():
        passed = sum(short <= tolerance.shortfall and drift <= tolerance.drift for short, drift in rows)
        worst = (
            f" (worst {max(r[0] for r in rows):.2g}, {max(r[1] for r in rows):.2g})"
            if name == "Honest"
            else ""
        )
        table[name].append(f"{passed} of {len(rows)}{worst}")

print(f"\n| Rows accepted | {' | '.join(TOLERANCES)} |\n|---|---|---|---|")
for name, cells in table.items():
    print(f"| {name} | {' | '.join(cells)} |")
