"""A failure is classified by its HTTP status or exception type, whatever its text says."""

import socket
import threading

import pytest

from tests.support.wandb_server import WandbServer
from tracebench.errors import Unreachable
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server.api import Server
from tracebench_wandb.server.connection import Connection

RUN = RunPath("team", "lab", "one")
MISLEADING = "HTTP 401: connection refused, timed out at EOF"


@pytest.fixture
def server(wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    wandb_server.add_run("lab", "one")
    return wandb_server


@pytest.fixture
def sdk_without_status(server, monkeypatch):
    """Fail as the SDK does once its own retries are spent, but at once and with a text that misleads."""
    from wandb.apis.public.service_api import ServiceApi
    from wandb.proto.wandb_api_pb2 import ApiErrorResponse
    from wandb.sdk.lib.service.service_connection import WandbApiFailedError

    def fail(*_, **__):
        raise WandbApiFailedError(MISLEADING, ApiErrorResponse(message=MISLEADING))

    monkeypatch.setattr(ServiceApi, "execute_graphql", fail)


def test_a_refusal_that_reads_like_a_network_error_is_reported_as_it_is(server, monkeypatch):
    refusal = 200, {"data": None, "errors": [{"message": MISLEADING}]}
    monkeypatch.setattr(server, "_graphql", lambda *_: refusal)
    with pytest.raises(Unreachable, match=f"{MISLEADING}$"):
        Server(None).run(RUN)
    assert server.requests["Run"] == 2


def test_a_status_that_the_sdk_passes_on_costs_no_second_request(server):
    server.faults = {"Run": 403}
    with pytest.raises(Unreachable, match="access was denied"):
        Server(None).run(RUN)
    assert server.requests["Run"] == 1


@pytest.mark.parametrize(("fault", "cause"), [(503, "HTTP 503"), (429, "rate limit"), ("hang", "in time")])
def test_a_cause_that_the_sdk_drops_is_learnt_from_the_server(server, sdk_without_status, fault, cause):
    server.faults = {"Run": fault}
    with pytest.raises(Unreachable, match=cause):
        Server(None).run(RUN)


def test_a_query_succeeds_once_the_fault_has_passed(server, sdk_without_status):
    server.fail("Run", 500, times=2)
    assert Server(None).run(RUN).path == RUN


def test_the_repeated_query_omits_the_fields_that_the_server_lacks(server, sdk_without_status):
    query = "query ServerFeaturesQuery { serverInfo { features { name newer @include(if: true) newest } } }"
    assert "features" in Connection(None).query(query, {}, ("newer", "newest"))["serverInfo"]


def test_the_repeated_query_uses_the_sdks_proxy(server, sdk_without_status, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with WandbServer() as proxy:
        monkeypatch.setenv("WANDB_HTTP_PROXY", proxy.url)
        assert Server(None).run(RUN) is None
    assert (proxy.requests["Run"], server.requests["Run"]) == (1, 0)


def test_a_failed_name_lookup_is_named(server, sdk_without_status, monkeypatch):
    def fail(*_):
        raise socket.gaierror(socket.EAI_NONAME, MISLEADING)

    api = Server(None)
    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(Unreachable, match="could not be resolved"):
        api.run(RUN)


@pytest.mark.parametrize("sent", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort"])
def test_a_dropped_download_is_named(server, sent):
    def hang_up():
        with listener.accept()[0] as client:
            client.recv(1 << 16)
            client.sendall(sent)

    connection = Connection(None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=hang_up, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/timeout"
        with (
            pytest.raises(Unreachable, match="connection was dropped"),
            connection.as_unreachable(),
            connection.request("GET", url) as reply,
        ):
            list(reply.iter_content(64))
