"""The state in memory that `show` lists."""

from pathlib import Path

import tracebench

RULES = """
import tracebench

LAST_SEEN, BLOCKED, WINDOW = {}, set(), 300

@tracebench.decision(subject="who")
def decide(who, payee, now):
    is_rapid = now - LAST_SEEN.get(who, 0) < WINDOW or now - LAST_SEEN.get(payee, 0) < WINDOW or who in BLOCKED
    LAST_SEEN[who] = now
    BLOCKED.add(payee)
    return is_rapid
"""


def test_the_operator_sees_all_state_that_was_read_and_a_person_only_their_own(cli, checkout):
    rules = checkout(rules=RULES)
    with tracebench.record() as rec:
        rules.decide("ann", "cy", 5001), rules.decide("bob", "ann", 7002), rules.decide("bob", "dee", 9003)
    asked = "show", rec.capsule, "--subject", "bob"
    state = {
        each["name"]: (each["value"], each["absent"]) for each in cli.json(*asked)["decisions"][0]["state"]
    }
    assert (state['LAST_SEEN["ann"]'], state['LAST_SEEN["bob"]']) == ((5001, False), (None, True))
    assert state['BLOCKED["bob"]'] == (False, True)
    text = cli(*asked).out
    assert 'LAST_SEEN["ann"] = 5001' in text and "WINDOW = 300" in text
    cli(*asked, "--output", "bob.html")
    page = Path("bob.html").read_text()
    assert "remembered" in page and ">5001<" not in page and ">7002<" in page
