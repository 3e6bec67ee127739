"""A real `mlflow server` with basic authentication and workspaces, and ordinary users."""

import os
import shutil
from contextlib import contextmanager

import pytest
import requests

import tracebench
from tests.support.cli import shares
from tests.support.lab import Lab, classifier
from tests.support.recordings import files_holding, home, recorded
from tests.support.servers import serving_mlflow
from tracebench.capsule.crypto import keys
from tracebench.process.session import SESSION

pytestmark = pytest.mark.slow

PASSWORD = "a dummy password"
SETTINGS = """[mlflow]
default_permission = READ
grant_default_workspace_access = true
database_uri = sqlite:///users.db
admin_username = admin
auth_cache_ttl_seconds = 600
"""


@contextmanager
def as_user(name):
    """Each user has a machine of their own, and all share a signing key."""
    chosen = {
        "MLFLOW_TRACKING_USERNAME": name,
        "MLFLOW_TRACKING_PASSWORD": PASSWORD,
        "TRACEBENCH_HOME": os.path.abspath(f"home-{name}"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in chosen.items():
            patch.setenv(variable, value)
        yield


def grant(uri, user, permission, kind, name):
    from mlflow.server.auth.client import AuthServiceClient

    with as_user("admin"):
        client, workspace = AuthServiceClient(uri), os.environ.get("MLFLOW_WORKSPACE", "default")
        role = client.create_role(workspace, Lab.name("role"))
        client.add_role_permission(role.id, kind, name, permission)
        client.assign_role(user, role.id)


@pytest.fixture(scope="module")
def guarded_server(tmp_path_factory, empty_database):
    import mlflow
    from mlflow.server.auth.client import AuthServiceClient

    folder = tmp_path_factory.mktemp("guarded")
    shutil.copy(empty_database, folder / "mlflow.db")
    (folder / "auth.ini").write_text(SETTINGS)
    with serving_mlflow(
        folder,
        "--app-name=basic-auth",
        "--enable-workspaces",
        MLFLOW_AUTH_CONFIG_PATH=str(folder / "auth.ini"),
        MLFLOW_AUTH_ADMIN_PASSWORD=PASSWORD,
        MLFLOW_FLASK_SERVER_SECRET_KEY="dummy",
    ) as uri:
        with as_user("admin"):
            for user in ("ann", "bob"):
                AuthServiceClient(uri).create_user(user, PASSWORD)
            mlflow.MlflowClient(uri).create_workspace("risk")
        for workspace in ("risk", "default"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("MLFLOW_WORKSPACE", workspace)
                for user in ("ann", "bob"):
                    grant(uri, user, "USE", "workspace", "*")
        yield uri, folder


@pytest.fixture
def anns(guarded_server, cli, request):
    """An experiment that Ann owns. She is logged in, and others have her signing key."""
    if workspace := getattr(request, "param", None):
        os.environ["MLFLOW_WORKSPACE"] = workspace
    with as_user("ann"):
        lab = Lab("server", *guarded_server)
        keys.signing_key()
        shutil.copytree(home(), "home-bob")
        yield lab
    lab.mlflow.set_tracking_uri(None)


def test_two_users_seal_in_their_own_experiments_and_verify_each_others(anns, cli):
    with anns.run() as hers:
        recorded()
    with as_user("bob"):
        with Lab("server", anns.uri, anns.files).run() as his:
            recorded()
        assert shares(cli.audit(hers, "--strict")) == [100] * 3
    assert cli.json("verify", his)["decisions"] == 3
    assert anns.client.search_runs([anns.experiment])[0].info.run_id == hers
    assert len(cli.json("audit", anns.experiment)["runs"]) == 1


def test_a_reader_is_told_which_permission_is_lacking_and_an_editor_can_do_it_all(anns, cli):
    with anns.run() as run:
        recorded()
        anns.trace("not recorded")
    with as_user("bob"):
        cli("seal", run).refused(3, f"EDIT permission on experiment {anns.experiment}")
        cli("audit-run", run, "--attach").refused(3, "EDIT permission")
        assert not files_holding(home(), b"not recorded")
        assert "EDIT permission" in str(cli.json("erase", run, "--subject", "person-1", code=3)["problems"])

        grant(anns.uri, "bob", "EDIT", "experiment", anns.experiment)
        assert cli.json("seal", run)["decisions"] == 1
        assert cli.audit(run, "--attach")["decisions"] == 4
        cli("erase", run, "--subject", "person-1")
    assert not files_holding(anns.folder_of(run), b"question-1")
    assert cli.json("verify", run)["erased"] == 1


def test_a_wrong_password_is_named(anns, cli):
    os.environ["MLFLOW_TRACKING_PASSWORD"] = "not the dummy password"
    cli("audit-run", "0" * 32).refused(3, "refused the login")


@pytest.mark.parametrize("anns", ["risk"], indirect=True)
def test_blobs_are_closed_to_a_user_who_may_not_read_the_run(anns, cli):
    with anns.run() as run:
        recorded(weights=b"Ann's own weights")
    [blob] = files_holding(anns.files, b"Ann's own weights")
    url = f"{anns.uri}/api/2.0/mlflow-artifacts/artifacts/{blob.relative_to(anns.files / 'files')}"

    def fetched_by_bob():
        return requests.get(url, auth=("bob", PASSWORD), headers={"X-MLFLOW-WORKSPACE": "risk"}, timeout=30)

    with as_user("bob"):
        cli("verify", run).refused(3, "may not read")
        assert fetched_by_bob().status_code == 403
        grant(anns.uri, "bob", "READ", "experiment", anns.experiment)
        assert cli.json("verify", run)["decisions"] == 3
        assert fetched_by_bob().content == b"Ann's own weights"


@pytest.mark.parametrize("anns", ["risk"], indirect=True)
def test_an_autologged_run_is_replayed_by_an_editor_and_erased_from_outside_its_workspace(anns, cli):
    model = classifier()
    tracebench.autolog()
    with anns.run() as run, tracebench.subjects("carol"):
        model.predict([[0.5]])
    SESSION.stop()
    grant(anns.uri, "bob", "EDIT", "experiment", anns.experiment)
    with as_user("bob"):
        assert cli("replay", run, "--attach", "--trust-code").code == 0

    del os.environ["MLFLOW_WORKSPACE"]
    anns.mlflow.set_tracking_uri(None)
    report = cli.audit(f"{anns.uri}/#/experiments/{anns.experiment}/runs/{run}?workspace=risk")
    assert (shares(report), report["replay"]["verdict"]) == ([100] * 3, "exact")
    assert len(cli.json("erase", "--subject", "carol")["runs"]) == 1
    with as_user("ann"):
        shutil.rmtree(home() / "store")
        assert cli.json("verify", run, "--tracking-uri", f"{anns.uri}?workspace=risk")["erased"] == 1


@pytest.mark.parametrize("anns", ["risk"], indirect=True)
def test_traces_with_no_run_are_sealed_by_an_editor_and_not_by_a_reader(anns, cli):
    trace = anns.trace("asked of Ann")
    anns.mlflow.flush_trace_async_logging()
    grant(anns.uri, "bob", "READ", "experiment", anns.experiment)
    with as_user("bob"):
        assert cli.audit(trace)["decisions"] == 1
        cli("seal", trace).refused(3, f"EDIT permission on experiment {anns.experiment}")
    assert cli.json("audit", anns.experiment, "--seal", "--attach")["sealed_decisions"] == 1
    with as_user("bob"):
        assert cli.json("verify", trace)["decisions"] == 1


@pytest.mark.parametrize("lab", ["server"], indirect=True)
def test_blobs_in_a_holder_experiment_of_their_own_still_open(lab, cli, monkeypatch):
    """Where the first release put them."""
    shared = lab.client.create_experiment(lab.name("tracebench-store"), "mlflow-artifacts:/tracebench-store")
    with monkeypatch.context() as patch, lab.run() as run:
        patch.setattr(
            "tracebench_mlflow.backends.client.ClientBackend.holder_run",
            lambda backend, held: backend.create_run(shared, "tracebench-store", {}, held.started),
        )
        recorded(weights=b"released weights")
    assert files_holding(lab.files / "files/tracebench-store", b"released weights")
    assert shares(cli.audit(run, "--strict")) == [100] * 3
