"""The time zone, the locale and a chosen hash seed are recorded, and a replay restores them."""

import os
import time
from base64 import b64encode
from pathlib import Path

import pytest

from tracebench.environment import local_settings
from tracebench.environment.differences import locale_differences


@pytest.fixture
def zone_is_put_back():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
    time.tzset()


@pytest.mark.cold
def test_each_decision_replays_with_its_own_zone_locale_and_hash_seed(ran, monkeypatch):
    job = ran(
        """
        import datetime, locale, os, time, tracebench

        def move_to(zone):
            os.environ["TZ"] = zone
            time.tzset()

        @tracebench.decision
        def decide():
            return datetime.datetime.fromtimestamp(0).hour, locale.setlocale(locale.LC_TIME), hash("text") % 10**9

        os.environ["PYTHONHASHSEED"] = "1"  # It has no effect now.
        decide()
        move_to("AAA+3"), decide()
        locale.setlocale(locale.LC_TIME, "C.UTF-8"), decide()
        """,
        environment={"TZ": "Asia/Tokyo", "PYTHONHASHSEED": "81"},
    )
    assert [each[:2] for each in job.answers()] == [[9, "C"], [21, "C"], [21, "C.UTF-8"]]
    monkeypatch.setenv("TZ", "America/Lima")
    job.assert_exact(3)


def test_a_zone_that_this_machine_lacks_is_restored_from_its_recorded_rules(zone_is_put_back):
    rules = b64encode(Path("/usr/share/zoneinfo/Asia/Kolkata").read_bytes()).decode()
    recorded = local_settings.current_settings().model_copy(
        update={"time_zone": "Mars/Gale", "zone_rules": rules}
    )
    os.environ.update(recorded.start_variables())
    local_settings.restore_settings()
    assert time.localtime(0)[3:5] == (5, 30)


def test_a_zone_that_was_set_and_never_applied_is_not_recorded(zone_is_put_back):
    os.environ.pop("TZ", None)
    time.tzset()
    system = local_settings.current_settings()
    os.environ["TZ"] = "Pacific/Chatham"
    assert local_settings.current_settings() == system
    time.tzset()
    assert local_settings.current_settings().time_zone == "Pacific/Chatham"


def test_a_locale_that_is_not_installed_is_a_named_difference():
    local = local_settings.current_settings().model_dump() | {
        "locale": {"LC_TIME": "xx_XX", "LC_NUMERIC": "C"}
    }
    assert locale_differences({"local": local}) == ("locale xx_XX -> not installed",)
