"""A file that is read before autologging has loaded is treated as any other file that start-up reads."""

import pytest

pytestmark = pytest.mark.cold
JOB = """
import json, os, pathlib
def load(kind):
    return json.loads(pathlib.Path(os.sep.join([kind, "e" + "u"])).with_suffix(".json").read_text())
class Limits:
    def __init__(self):
        self.by_name = load("KIND")
LIMITS = Limits()

import tracebench
@tracebench.decision
def decide(amount):
    return LIMITS.by_name["reply"]
decide(5)
"""


def test_config_that_is_read_by_a_computed_path_is_kept(ran):
    ran(JOB.replace("KIND", "config"), files={"config/eu.json": '{"reply": "yes"}'}).assert_exact(1)


def test_data_that_is_read_by_a_computed_path_is_a_gap(ran):
    audit = ran(JOB.replace("KIND", "people"), files={"people/eu.json": '{"reply": "yes"}'}).audit()
    assert "eu.json" in str(audit["gaps"]) and audit["known"][0]["replayable"] == 0
