import os

import pytest

from tests.support.cli import in_new_process, states
from tests.support.servers import free_port

pytestmark = pytest.mark.slow

on_server = pytest.mark.parametrize("lab", ["server"], indirect=True)


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
def test_a_closed_port_is_not_retried_and_shows_no_password(scheme):
    defaults = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_HTTP")}
    uri = f"{scheme}://ml:hunter2@127.0.0.1:{free_port()}/db"
    result = in_new_process("audit-run", "abcd", "--tracking-uri", uri, env=defaults)
    result.refused(3, "refused")
    assert "hunter2" not in result.err


@pytest.mark.parametrize(
    "scheme", ["http://", "postgresql://", "postgres://", "postgresql:/", "", "postgresql://me@"]
)
@pytest.mark.parametrize("password", ["hun ter2", "hun@ter2", "hun/ter2", "hun%40ter2", "1/hunter2"])
def test_no_piece_of_an_odd_password_is_printed(cli, scheme, password):
    result = cli("audit-run", "abcd", "--tracking-uri", f"{scheme}ml:{password}@127.0.0.1:{free_port()}/db")
    assert result.code in (2, 3)
    assert "hun" not in result.err and "ter2" not in result.err


def test_a_wrong_password_or_database_is_named(cli, postgres):
    cli("audit-run", "abcd", "--tracking-uri", postgres.replace("s3cret", "wrong")).refused(
        3, "authentication"
    )
    result = cli("audit-run", "abcd", "--tracking-uri", postgres + "_typo")
    result.refused(2, "does not exist")
    assert "s3cret" not in result.err


def test_a_silent_server_is_given_up_on(cli, faulty_proxy):
    faulty_proxy.faults["/"] = "hang"
    cli("audit-run", "abcd", "--tracking-uri", faulty_proxy.uri).refused(3, "timed out")


def test_another_kind_of_server_is_bad_input(cli, faulty_proxy):
    faulty_proxy.faults["/"] = 404
    cli("audit-run", "abcd", "--tracking-uri", faulty_proxy.uri).refused(2, "not as an MLflow server")


@on_server
@pytest.mark.parametrize("status", [403, 429, 500])
def test_a_refusal_is_unknown_never_missing(lab, cli, faulty_proxy, status):
    with lab.run() as run:
        lab.log_model()
        lab.trace()
    uri = faulty_proxy.uri.replace("://", "://ml:hunter2@")
    faulty_proxy.faults.update({"mlflow-artifacts": status, "/traces": status})
    audit = cli.audit(run, "--tracking-uri", uri)
    assert {states(audit)[part] for part in ("model", "prompt", "request_input")} == {"unknown"}
    assert "hunter2" not in str(audit)

    faulty_proxy.faults["runs/get"] = status
    result = cli("audit-run", run, "--tracking-uri", uri)
    result.refused(3)
    assert "hunter2" not in result.err


@on_server
def test_a_url_from_the_ui_names_its_own_server(lab, cli):
    run = lab.run_with()
    lab.mlflow.set_tracking_uri(None)
    assert cli.audit(f"{lab.uri}/#/experiments/{lab.experiment}/runs/{run}")["run"]["id"] == run
