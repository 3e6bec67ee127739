"""Capture and replay of distilgpt2, with 64 new tokens."""

import torch

import tracebench
from benchmarks.harness import medians, row
from benchmarks.language_model import PROMPTS, TOKENIZER, encoded, load
from tracebench.capsule import keys
from tracebench.capsule.reading import read_shelf
from tracebench.capsule.replaying import Replay
from tracebench.capsule.targets import open_target
from tracebench.evidence.interface import Access
from tracebench.evidence.replayer import Options
from tracebench_torch import capture
from tracebench_torch._one_pass import Noise, one_pass

GREEDY = {"max_new_tokens": 64, "min_new_tokens": 64, "pad_token_id": TOKENIZER.pad_token_id}
SAMPLED = {**GREEDY, "do_sample": True, "temperature": 0.8, "top_k": 50}
model = load()


def measure(size, capture_target, check_target):
    inputs = encoded(PROMPTS[:size])

    def plain(settings=GREEDY):
        return type(model).generate(model, **inputs, **settings)

    with tracebench.record(raise_errors=True) as rec, capture(model, TOKENIZER):
        model.generate(**inputs, **GREEDY)
        ours, theirs = medians(lambda: model.generate(**inputs, **GREEDY), plain, repeats=9)
    row(f"`generate` while capturing, batch {size}", ours, "Plain `generate`", theirs, at_most=capture_target)

    contents = read_shelf(open_target(str(rec.capsule), Access()).shelf, keys.load_trust())
    with Replay(Options()) as session:

        def replay():
            [batch] = session.run(contents.segments[0], range(size))
            assert {each.result.outcome for each in batch} == {"exact"}

        replay()
        ours, theirs = medians(replay, plain)
    row(f"Exact replay after loading, batch {size}", ours, "Plain `generate`", theirs, at_most=1.05)

    for name, settings in (("greedy", GREEDY), ("sampled", SAMPLED)):
        noise = Noise(torch.device("cpu"), torch.get_rng_state())
        tokens = plain(settings)[:, -64:]

        def check(settings=settings, tokens=tokens, noise=noise):
            assert (
                max(each.shortfalls.max() for each in one_pass(model, inputs, settings, tokens, noise)) < 1e-3
            )

        ours, theirs = medians(check, lambda settings=settings: plain(settings), repeats=3)
        row(f"One-pass check, {name}, batch {size}", ours, "Generating again", theirs, faster=check_target)


measure(1, 1.06, 5)
measure(16, 1.03, 2)
