"""How gaps are stored: a run keeps a bounded number of sets of them, and a released capsule's gaps still count."""

import json
import os

import tracebench
from tests.support.cli import ROOT, shares
from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.write.recorder import open_writer
from tracebench.evidence.record import Component, State

EVERY_COMBINATION = "import os, tracebench\n@tracebench.decision\ndef decide(bits):\n" + "".join(
    f"    bits >> {bit} & 1 and os.getpid()\n" for bit in range(7)
)


def test_gaps_that_combine_in_many_ways_take_few_contexts_and_all_count(cli, checkout):
    rules = checkout(rules=EVERY_COMBINATION)
    with tracebench.record() as recorder:
        for bits in range(1, 128):
            rules.decide(bits)
    shown = cli.json("show", recorder.capsule, "--limit", "200")["decisions"]
    assert len({json.dumps(each["gaps"]) for each in shown}) == 65 and all(each["gaps"] for each in shown)
    assert set(shares(cli.audit(recorder.capsule))) == {0}


def test_a_gap_that_was_stored_as_a_part_of_the_config_still_shows_and_counts(cli):
    released = Part(state=State.MISSING, source="not captured: a connection from redis")
    with tracebench.record() as recorder:
        open_writer().change(Component.CONFIG, lambda _: released)
        recorder.decision(1, 2)
    audit = cli.audit(recorder.capsule)
    assert [(gap["what"], gap["decisions"]) for gap in audit["gaps"]] == [("a connection from redis", 1)]
    assert set(shares(audit)) == {0} and b"gaps" not in Context().canonical()


def test_the_draft_sample_opens_with_its_gap(cli):
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(ROOT / "tests/draft/gaps-key.pem")
    [decision] = cli.json("show", ROOT / "tests/draft/gaps-v3.tar")["decisions"]
    assert [(gap["what"], gap["line"]) for gap in decision["gaps"]] == [("the result of os.getpid", 7)]
