"""Real servers on loopback, started once for each test process."""

import glob
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


def distinct_ports(count):
    with ExitStack() as probes:
        return [
            probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def free_port():
    return distinct_ports(1)[0]


def program(name, *patterns):
    found = next((path for pattern in patterns for path in glob.glob(pattern)), None) or shutil.which(name)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{name} is not installed; .ci/run installs it"
        )
    return Path(found)


@contextmanager
def serving(command, ready, **options):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        try:
            deadline = time.monotonic() + 180
            while not _answers(ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"{command[0]} did not start: {log.read().decode()[-3000:]}")
                time.sleep(0.2)
            yield
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(ready):
    try:
        return ready()
    except Exception:
        return False


def http_status(port, method, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    connection.request(method, path)
    return connection.getresponse().status


@pytest.fixture(scope="session")
def postgres():
    import psycopg

    initdb = program("initdb", "/usr/lib/postgresql/*/bin/initdb")
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        as_user = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "nobody")
            as_user["user"] = "nobody"
        Path(folder, "password").write_text("s3cret-word")
        setup = [initdb, "-D", "data", "-U", "ml", "-A", "password", "--pwfile=password", "-E", "UTF8", "-N"]
        subprocess.run(setup, check=True, capture_output=True, **as_user)
        uri = f"postgresql://ml:s3cret-word@127.0.0.1:{port}/postgres"
        command = [
            initdb.with_name("postgres"),
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
            "-F",
        ]
        with serving(command, lambda: psycopg.connect(uri).close() is None, **as_user):
            yield uri


@contextmanager
def serving_mlflow(folder, *flags, **variables):
    """`mlflow server` over the folder's mlflow.db, with its artifacts in files/."""
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "server", f"--port={port}", "--host=127.0.0.1", "--workers=1"]
    command += [
        f"--backend-store-uri=sqlite:///{folder}/mlflow.db",
        f"--artifacts-destination={folder}/files",
    ]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **variables}
    with serving(
        [*command, *flags], lambda: http_status(port, "GET", "/health") == 200, cwd=folder, env=environment
    ):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_database, folder / "mlflow.db")
    with serving_mlflow(folder) as uri:
        yield uri, folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    weed, folder = program("weed"), tmp_path_factory.mktemp("s3")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, distinct_ports(len(names)), strict=True))
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        weed,
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-s3.config=s3.json",
    ]
    command += [
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=50",
        "-s3.port.iceberg=0",
    ]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    def ready():
        from obstore.store import S3Store

        assert http_status(ports["filer.port"], "POST", "/buckets/evidence/") in (201, 409, 500)
        bucket = S3Store(
            "evidence",
            endpoint=endpoint,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        return bucket.put("probe", b"x" * 4096)

    with serving(command, ready, cwd=folder):
        yield endpoint


@pytest.fixture
def bucket(s3_server):
    os.environ["AWS_ENDPOINT_URL"] = s3_server
    return f"s3://evidence/{os.urandom(4).hex()}"


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.paths.append(self.path)
        fault = next((fault for part, fault in self.server.faults.items() if part in self.path), None)
        fault = fault() if callable(fault) else fault
        if fault == "hang":
            self.server.closing.wait(30)
            return
        status, reply = fault, b"<html>injected</html>"
        if fault is None:
            connection = http.client.HTTPConnection(self.server.target)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            status, reply = response.status, response.read()
            self.server.sent += len(reply)
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = forward

    def log_message(self, *arguments):
        pass


@pytest.fixture
def faulty_proxy(mlflow_server):
    """Forwards to the real server, but for paths that contain a key of `faults`."""
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), _Forward)
    proxy.target, proxy.faults = mlflow_server[0].removeprefix("http://"), {}
    proxy.paths, proxy.sent = [], 0
    proxy.closing = threading.Event()
    proxy.uri = f"http://127.0.0.1:{proxy.server_port}"
    threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
    yield proxy
    proxy.closing.set()
    proxy.shutdown()
    proxy.server_close()
