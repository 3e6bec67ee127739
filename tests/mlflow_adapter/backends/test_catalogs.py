"""Unity Catalog through MLflow's real clients. The service is a stand-in that gives fixed replies."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.lab import PINNED, classifier
from tracebench_mlflow.backends.connect import registry_of

NAME = "main.risk.credit"


class _Replies(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        path = urlsplit(self.path).path
        reply = next((each for end, each in self.server.replies.items() if path.endswith(end)), None)
        reply = reply or {"error_code": self.server.absent}
        self.send_response({None: 200, "PERMISSION_DENIED": 403}.get(reply.get("error_code"), 404))
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def catalog():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Replies) as server:
        server.uri, server.absent = f"http://127.0.0.1:{server.server_port}", "RESOURCE_DOES_NOT_EXIST"
        os.environ.update(DATABRICKS_HOST=server.uri, DATABRICKS_TOKEN="dummy", MLFLOW_ENABLE_DB_SDK="false")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def found(cli, lab, registry, uri):
    component = uri.partition("s:/")[0]
    run = lab.run_with({f"{component}_uri": uri})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_REGISTRY_URI", registry)
        report = cli.audit(run)["components"][component]
    return report["state"], report["source"]


@pytest.mark.parametrize("uri", ["databricks", "databricks://team", "databricks://scope:key", "http://host"])
def test_the_default_registry_is_the_one_that_mlflow_chooses(uri):
    from mlflow.tracking._model_registry.utils import _get_default_registry_uri_for_tracking_uri

    assert registry_of(uri) == _get_default_registry_uri_for_tracking_uri(uri)


def test_an_open_source_catalogs_own_copy_of_a_model_is_audited(lab, cli, catalog):
    lab.mlflow.sklearn.save_model(classifier(), "copy", pip_requirements=PINNED)
    schema = {"catalog_name": "main", "schema_name": "risk", "created_at": 1}
    version = {
        **schema,
        "model_name": "credit",
        "version": 1,
        "status": "READY",
        "source": "runs:/gone/model",
    }
    catalog.absent, catalog.replies = (
        "NOT_FOUND",
        {
            f"/{NAME}": {**schema, "name": "credit"},
            f"/{NAME}/versions": {"model_versions": [version]},
            f"/{NAME}/versions/1": {**version, "storage_location": Path("copy").resolve().as_uri()},
        },
    )
    for uri, state, phrase in (
        (f"models:/{NAME}/1", "stored", NAME),
        (f"models:/{NAME}/2", "lost", "deleted"),
        ("models:/main.risk.other/1", "lost", "deleted"),
        (f"models:/{NAME}/Production", "missing", "Unity Catalog has none"),
        ("models:/credit/1", "unknown", "CATALOG.SCHEMA.NAME"),
    ):
        got = found(cli, lab, f"uc:{catalog.uri}", uri)
        assert got[0] == state and phrase in got[1], uri


def test_a_databricks_version_whose_files_are_closed_to_the_user_is_unknown(lab, cli, catalog):
    catalog.replies = {
        "registered-models/get": {
            "registered_model": {"name": NAME, "aliases": [{"alias": "champion", "version": "1"}]}
        },
        "model-versions/search": {"model_versions": [{"name": NAME, "version": "1", "status": "READY"}]},
        "generate-temporary-credentials": {"error_code": "PERMISSION_DENIED"},
    }
    state, source = found(cli, lab, "databricks-uc", f"models:/{NAME}@Champion")
    assert state == "unknown" and "may not read" in source


def test_a_databricks_prompt_is_found_apart_from_the_models(lab, cli, catalog):
    version = {"name": NAME, "version": "1", "template": '"Say {{it}}"', "aliases": [{"alias": "live"}]}
    catalog.replies = {
        f"prompts/{NAME}": {"name": NAME},
        "versions/search": {"prompt_versions": [version]},
        "versions/1": version,
    }
    assert found(cli, lab, "databricks-uc", f"prompts:/{NAME}/1")[0] == "stored"
    assert found(cli, lab, "databricks-uc", f"prompts:/{NAME}@live")[0] == "reference"


def test_a_catalog_is_not_a_tracking_uri(cli):
    cli("audit", "all", "--tracking-uri", "databricks-uc").refused(2, "MLFLOW_REGISTRY_URI")
