"""Rate limits, gateways, signed URLs and ranged reads."""

import json
import os

import pytest

from tracebench.errors import Unreachable
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server.api import Server

RUN = RunPath("team", "lab", "one")
DATA = bytes(range(256)) * 8192


@pytest.fixture
def stored(wandb_server):
    return wandb_server.add_run("lab", "one", files={"data.bin": DATA})


def test_a_rate_limit_that_outlasts_the_timeout_is_waited_out(wandb_server, stored):
    os.environ["WANDB_HTTP_TIMEOUT"] = "2"
    wandb_server.throttle(1, seconds=4)
    api = Server(None)
    assert api.run(RUN) == api.run(RUN)
    assert 1 <= wandb_server.requests["throttled"] <= 3  # The SDK's two tries, and our question.


def test_many_requests_are_paced_so_that_none_is_refused(wandb_server, stored):
    wandb_server.throttle(30, seconds=2)
    api = Server(None)
    assert all(api.run(RUN) for _ in range(45))
    assert not wandb_server.requests["throttled"]


def test_a_rate_limit_that_ends_much_later_is_reported_at_once(wandb_server, stored):
    wandb_server.throttle(0, seconds=3600)
    with pytest.raises(Unreachable, match=r"resets in \d+ s"):
        Server(None).run(RUN)
    assert wandb_server.requests["throttled"] <= 3


def test_extra_headers_reach_storage_and_no_message(wandb_server, stored):
    wandb_server.required_headers = {"X-Gateway": "dummy-gateway-token"}
    os.environ["WANDB_X_EXTRA_HTTP_HEADERS"] = json.dumps(wandb_server.required_headers)
    files = (api := Server(None)).files(RUN)
    files.put("new.txt", b"new")
    assert files.read("new.txt", 10) == b"new"
    assert "token" not in str(api._conn.unreachable("refused dummy-gateway-token"))


def test_a_listed_url_is_used_until_it_expires(wandb_server, stored):
    files = Server(None).files(RUN)
    assert files.part("data.bin", 0, 2) == files.part("data.bin", 256, 2)
    assert wandb_server.requests["RunFiles"] == 1
    wandb_server.signature = "another"
    assert files.read("data.bin", len(DATA)) == DATA
    assert wandb_server.requests["RunFiles"] == 2


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_part_is_right_and_is_all_that_is_fetched_where_storage_allows(
    wandb_server, stored, honours_ranges
):
    wandb_server.honours_ranges = honours_ranges
    files, end = Server(None).files(RUN), len(DATA)
    for start, length in ((0, 3), (2**20 - 2, 5), (end - 2, 9), (end, 1), (5, 0)):
        assert files.part("data.bin", start, length) == DATA[start : start + length]
    assert (wandb_server.bytes_sent == 10) == honours_ranges
    with pytest.raises(FileNotFoundError):
        files.part("other.bin", 0, 1)
