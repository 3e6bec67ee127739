"""How the check across runtimes judges honest rows and changed ones.

Each batch is captured in one dtype, and judged in another, with another attention kernel. A changed case judges
the same recording against another prompt, seed or weights. The thresholds were chosen with `--tuning`, which
uses other prompts and seeds.
"""

import argparse
import copy
from collections import Counter, defaultdict

import torch
import transformers

from benchmarks.language_model import PLAN, PROMPTS
from tracebench.capsule.crypto import keys
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.targets import open_target
from tracebench.replay.interface import RecordedDecision
from tracebench.trackers.interface import AccessOptions
from tracebench_torch import calls, capture, torch_runtime
from tracebench_torch.replay.fit import fit_of_numbers, fit_of_tokens
from tracebench_torch.replay.judge import Rerun

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVISIONS = {
    PLAN["model"]["repository"]: PLAN["model"]["revision"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    CLASSIFIER: "714eb0fa89d2f80546fda750413ed43d93601a13",
}
RUNTIMES = [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "float32"), ("float32", "float32")]
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 50}
ENDINGS = (" a real pleasure.", " nothing but trouble.")
TUNING_PROMPTS = [
    "The insurer refused to pay for",
    "Before the meeting began, the manager asked",
    "A careful driver will always",
    "My neighbour planted three apple trees and",
    "Thank you for your order, which",
    "If the payment fails again,",
    "The film was far too long but",
    "On Monday the central bank",
    "Please send the signed form to",
    "Nobody in the village knew why the old mill",
    "His doctor told him",
    "During the second half of the match,",
    "This restaurant serves",
    "We regret that your request",
    "Most students who fail the exam",
    "She looked at the map and saw",
]


def load(name, dtype, kernel):
    auto = transformers.AutoModelForSequenceClassification
    auto = auto if name == CLASSIFIER else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(name, revision=REVISIONS[name], dtype=dtype, attn_implementation=kernel)
    for part, weight in model.named_parameters():
        if dtype != "float32" and ".c_" in part and weight.ndim == 2:  # Many times faster on a CPU.
            weight.data = weight.data.T.contiguous().T
    return model


def perturbed(model, share):
    other = copy.deepcopy(model)
    torch.manual_seed(0)
    for weight in other.parameters():
        weight += torch.randn_like(weight) * weight.std() * share
    return other


def recorded(model, tokenizer, prompts, settings, seed):
    """Capture one batch, and return what a replay would be given."""
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    torch.manual_seed(seed)
    with capture(model, tokenizer) as watching:
        model.generate(**inputs, **settings) if settings else model(**inputs)
    [segment] = read_contents(
        open_target(str(watching.capsule), AccessOptions()).location, keys.load_trust()
    ).segments
    call = calls.generate_call((), settings, model) if settings else calls.Call("forward")
    return call.description(), [RecordedDecision(*each.values(), each.detail()) for each in scan(segment)]


def with_first_word_changed(batch, tokenizer, prompts):
    changed = ["Some " + each.partition(" ")[2] for each in prompts]
    width = batch[0].request["input_ids"].shape[1]
    inputs = tokenizer(changed, return_tensors="pt", padding="max_length", max_length=width)
    rows, _ = calls.requests_of(inputs, len(batch), tokenizer)
    return [member._replace(request=row) for member, row in zip(batch, rows, strict=True)]


def with_another_seed(batch):
    state = torch.Generator().manual_seed(99).get_state().numpy().tobytes()
    return [batch[0]._replace(detail={**batch[0].detail, "rng": {"cpu": state}}), *batch[1:]]


def passes_of(rerun):
    if rerun.call["method"] == "generate":
        return rerun.with_controls(rerun.check(rerun.noise(len(rerun.batch))), Rerun.check)
    return rerun.with_controls(rerun.forward(), Rerun.forward)


def cases(name, runtime, asked):
    """Yield each case's name, and a rerun of it."""
    recorder, checker = load(name, runtime[0], "sdpa"), load(name, runtime[1], "eager")
    noisy = {f"{share:.1%} noise on the weights": perturbed(checker, share) for share in asked.noise}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=REVISIONS[name])
    prompts, seed = (TUNING_PROMPTS, 1) if asked.tuning else (PROMPTS, 10)
    if name == CLASSIFIER:
        batches = [([each + ending for each in prompts], {}, 0) for ending in ("", *ENDINGS)]
    else:
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token
        greedy = {"max_new_tokens": asked.tokens, "pad_token_id": tokenizer.pad_token_id}
        batches = [(prompts, greedy, 0), *((prompts, greedy | SAMPLED, each * seed) for each in (1, 2))]
    for texts, settings, seed in batches:
        call, batch = recorded(recorder, tokenizer, texts, settings, seed)
        found = {
            "Honest": (checker, batch),
            "First word changed": (checker, with_first_word_changed(batch, tokenizer, texts)),
            **({"Another seed": (checker, with_another_seed(batch))} if settings.get("do_sample") else {}),
            **{case: (model, batch) for case, model in noisy.items()},
        }
        for case, (model, members) in found.items():
            runtime_then = torch_runtime.describe(recorder)
            yield case, Rerun(model, tokenizer, torch.device("cpu"), None, runtime_then, call, members, ())


def fits(case, member, passes, tolerance):
    """Yield each line of the table that a row counts in, and its fit."""
    if "logits" in member.output:
        yield case, fit_of_numbers(member.output, passes, tolerance)
        return
    yield case, fit_of_tokens(member.detail, passes, tolerance)
    if case in ("Honest", "First word changed"):
        older = {"log_probabilities": member.detail["log_probabilities"]}
        yield f"{case}, no profiles", fit_of_tokens(older, passes, tolerance)


def show(name, table):
    print(f"\n| {name}: accepted / cannot tell / diverged | {' | '.join(map(' → '.join, RUNTIMES))} |")
    print("|---" * (1 + len(RUNTIMES)) + "|")
    for case, columns in table.items():
        counts = (Counter(fit.outcome for fit in columns[each]) for each in RUNTIMES)
        cells = ("{within_tolerance} / {not_replayable} / {diverged}".format_map(each) for each in counts)
        print(f"| {case} | {' | '.join(cells)} |")
    worst = (f"{max(fit.misfit for fit in table['Honest'][each]):.2f}" for each in RUNTIMES)
    print(f"| Largest honest misfit | {' | '.join(worst)} |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.tolerances", description=__doc__)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--noise", type=float, nargs="*", default=[0.01, 0.001])
    parser.add_argument("--models", nargs="+", choices=REVISIONS, default=REVISIONS)
    asked = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in asked.models:
        table = defaultdict(lambda: defaultdict(list))
        for runtime in RUNTIMES:
            for case, rerun in cases(name, runtime, asked):
                for member, passes in zip(rerun.batch, passes_of(rerun), strict=True):
                    for line, fit in fits(case, member, passes, rerun.tolerance):
                        table[line][runtime].append(fit)
        show(name, table)


if __name__ == "__main__":
    main()
