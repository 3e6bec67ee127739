import gc
import os
from contextlib import nullcontext

for _name in [name for name in os.environ if name.startswith(("MLFLOW_", "TRACEBENCH_", "AWS_", "WANDB_"))]:
    del os.environ[_name]
os.environ.update(
    TRACEBENCH_PROVE="0",  # tests/audit/test_automatic_proof.py tests the default.
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
    MLFLOW_HTTP_REQUEST_MAX_RETRIES="1",
    MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR="0",
    MLFLOW_HTTP_REQUEST_BACKOFF_JITTER="0",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    OMP_WAIT_POLICY="PASSIVE",  # Tests run side by side, so a thread that spins takes another's core.
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
)

gc.set_threshold(100_000)  # Full collections are slow once torch and MLflow are imported.

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.support import warm  # noqa: E402
from tests.support.cli import Cli  # noqa: E402
from tracebench.process.session import SESSION  # noqa: E402

pytest_plugins = [
    "tests.support.servers",
    "tests.support.lab",
    "tests.support.llama",
    "tests.support.jobs",
    "tests.support.applications",
    "tests.support.wandb_server",
    "tests.support.sites",
    "tests.support.authority",
]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, home and environment."""
    before = dict(os.environ)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    os.environ["TRACEBENCH_HOME"] = str(tmp_path / "home")
    yield
    SESSION.stop()
    monkeypatch.undo()  # Any later, and it would put back a variable that this test had set.
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def warm_processes(isolated, request, monkeypatch):
    """Clean rooms start warm, like the tests' own subprocesses. In a test that is marked `cold`, none does."""
    monkeypatch.setattr("tracebench.replay.batches.Room", warm.room)
    with warm.cold() if request.node.get_closest_marker("cold") else nullcontext():
        yield


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


def pytest_collection_finish():
    gc.freeze()  # The imported libraries stay, so no collection needs to walk them.


_SERVERS = {"postgres", "mlflow_server", "s3_server", "wandb", "wandb_server", "ran", "llama"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that starts a server is slow without being marked. `make quick` leaves the slow ones out."""
    for item in items:
        chosen = [
            each
            for each in getattr(getattr(item, "callspec", None), "params", {}).values()
            if isinstance(each, str)
        ]
        if _SERVERS.intersection(item.fixturenames) or {"postgres", "server", "bucket", "s3"}.intersection(
            chosen
        ):
            item.add_marker(pytest.mark.slow)
        if "wandb_server" in item.fixturenames or "wandb-server" in chosen:
            item.add_marker(pytest.mark.wandb_server)
