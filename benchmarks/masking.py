"""What a decision's argument costs to mask and encode, whatever it holds."""

import base64
import json
import random
from functools import partial

from benchmarks.harness import ROOT, SCALE, medians, row
from tracebench.capsule.format import objects

SIZE = 1_000_000 * SCALE
NOISE = random.Random(0).randbytes(SIZE)
PROSE = (ROOT / "LICENSE").read_text()
RECORDS = json.dumps([{"id": at, "sort_key": f"k{at}", "url": "https://shop/a?b=1"} for at in range(100)])
TEXTS = {
    "base64": [base64.b64encode(NOISE).decode(), base64.urlsafe_b64encode(NOISE).decode()],
    "hex": [NOISE.hex()],
    "JSON": [RECORDS, RECORDS + '{"password": "hunter2"}'],
    "one character": list("Aap1-:@=<\"'\\ "),
    "`://`, `@`, `password=` or `eyJ`": ["://", "://a:", "://a:1/", "a@", "password=", "-eyJ"],
    "nothing but secrets": ["password=hunter2 ", 'password="', '"api_key": "hunter2", '],
}


def masking(text):
    """The ending has signs of a secret, so that no quick search can rule the text out."""
    return partial(objects.encode, {"text": (text * (SIZE // len(text) + 1))[:SIZE] + " a key@"})


if __name__ == "__main__":
    for name, texts in TEXTS.items():
        prose, *taken = medians(*map(masking, [PROSE, *texts]))
        row(f"Masking {SCALE} MB of {name}", max(taken), "Masking prose", prose, at_most=2)
