"""Capture and replay of distilgpt2."""

import torch

import tracebench
from benchmarks.harness import SCALE, medians, row
from benchmarks.language_model import PROMPTS, TOKENIZER, encoded, load
from tracebench.capsule.crypto import keys
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.targets import open_target
from tracebench.replay.batches import Replay
from tracebench.replay.interface import ReplayOptions
from tracebench.trackers.interface import AccessOptions
from tracebench_torch import capture
from tracebench_torch.replay.one_pass import Noise, one_pass

TOKENS, REPEATS = 64 * SCALE, 5 if SCALE == 1 else 1
GREEDY = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": TOKENIZER.pad_token_id}
SAMPLED = {**GREEDY, "do_sample": True, "temperature": 0.8, "top_k": 50}
model = load()


def measure(size, capture_target, check_target):
    inputs, case, made = encoded(PROMPTS[:size]), f"batch {size}, {TOKENS} tokens", {}

    def plain(settings=GREEDY):
        noise = Noise(torch.device("cpu"), torch.get_rng_state())
        made[settings is GREEDY] = type(model).generate(model, **inputs, **settings)[:, -TOKENS:], noise

    def check(settings=GREEDY):
        checks = one_pass(model, inputs, settings, *made[settings is GREEDY])
        assert max(each.shortfalls.max() for each in checks) < 1e-3

    def replay(first=size):
        [batch] = session.run(contents.segments[0], range(first, first + size))
        assert {each.result.outcome for each in batch} == {"exact"}

    with tracebench.record(raise_errors=True) as rec, capture(model, TOKENIZER):
        model.generate(
            **inputs, max_new_tokens=2, pad_token_id=TOKENIZER.pad_token_id
        )  # It stores the weights.
        plain()  # A process's first long call grows the heap at every step, whichever side makes it.
        ours, theirs = medians(lambda: model.generate(**inputs, **GREEDY), plain, repeats=2 * REPEATS - 1)
    row(f"`generate` while capturing, {case}", ours, "Plain `generate`", theirs, at_most=capture_target)

    contents = read_contents(open_target(str(rec.capsule), AccessOptions()).location, keys.load_trust())
    with Replay(ReplayOptions()) as session:
        replay(0)
        ours, checking, *again = medians(replay, check, *[plain] * (REPEATS > 1), repeats=REPEATS)
    theirs = again[0] if again else theirs
    row(f"Exact replay after loading, {case}", ours, "Plain `generate`", theirs, at_most=1.05)
    row(f"One-pass check, greedy, {case}", checking, "Generating again", theirs, faster=check_target)
    theirs, ours = medians(lambda: plain(SAMPLED), lambda: check(SAMPLED), repeats=min(REPEATS, 3))
    row(f"One-pass check, sampled, {case}", ours, "Generating again", theirs, faster=check_target)


measure(1, 1.06, 5)
measure(16, 1.03, 2)
