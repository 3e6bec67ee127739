"""A stateful stand-in for a W&B server, on loopback, for the real SDK to talk to."""

import base64
import gzip
import importlib
import json
import math
import re
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.wandb_state import State, md5_of, now

API_KEY = "0123456789" * 4

# Every other operation must have a reply model in the SDK's `_generated` packages, and satisfy it.
# These have none: wandb-core (Go) sends them, or the Python SDK or our client writes them by hand.
WITHOUT_MODEL = {
    *("Viewer", "ServerFeaturesQuery", "XXHashDigestsEnabled", "OrganizationCoreWeaveOrganizationID"),
    *("UpsertBucket", "RunResumeStatus", "RunStoppedStatus", "RunState", "ProjectAcceptsSummaryDelta"),
    *("Run", "Runs", "DeleteRun", "RunFiles", "CreateRunFiles", "MarkRunFilesUploaded", "deleteFiles"),
    *("RunHistoryKeys", "RunSampledHistory", "RunFullHistory", "RunParquetHistory"),
    *("HistoryPage", "SampledHistoryPage", "ClientIDMapping", "FetchArtifactDigestAlgorithm"),
    *("CreateArtifact", "CreateArtifactManifest", "UpdateArtifactManifest", "CreateArtifactFiles"),
    *("CommitArtifact", "UseArtifact", "ArtifactManifest", "ArtifactFileURLsByManifestEntries"),
    *("RewindRun", "RunLineage", "RunArtifactUsers"),
}


def _validate(operation, data):
    # wandb-core has an UpdateArtifact of its own. The one with a model calls its field "result".
    if operation in WITHOUT_MODEL or "updateArtifact" in data:
        return
    for package in ("wandb.sdk.artifacts._generated", "wandb.apis._generated"):
        if model := getattr(importlib.import_module(package), operation, None):
            model.model_validate_json(json.dumps(data))
            return
    raise LookupError(f"unknown operation {operation}")


class WandbServer(State):
    """`faults` maps an operation's name, or a part of a URL, to a status, "empty" or "hang".

    `requests` counts by operation; the rest are "file_stream", "upload" and "download".
    `after` maps an operation to a function to call once it is done, to stage a race.
    `required_headers` must be on every request, as a gateway in front of the server and its bucket would ask.
    """

    def __init__(self):
        super().__init__()
        self.faults = {}
        self.after = {}
        self.requests = Counter()
        self.problems = []
        self.keys = set()  # Every API key that was presented.
        self.required_headers = {}
        self.honours_ranges = self.sends_etags = True
        self.bytes_sent = 0  # By storage.
        self._limit = None
        self._faults_left = {}
        self._lock = threading.RLock()
        self._closing = threading.Event()

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()

    def fail(self, what, fault, times):
        """Fail only the next few matching requests."""
        self.faults[what], self._faults_left[what] = fault, times

    def throttle(self, requests, seconds):
        """Allow this many GraphQL requests in each window. The rest get 429, and count as "throttled"."""
        self._limit, self._window_end, self._left = (requests, seconds), 0, 0

    def _spend(self):
        """Return whether the request is allowed, and the RateLimit headers."""
        requests, seconds = self._limit
        if (moment := time.monotonic()) >= self._window_end:
            self._window_end, self._left = moment + seconds, requests
        self._left -= 1
        values = {
            "Limit": requests,
            "Remaining": max(0, self._left),
            "Reset": math.ceil(self._window_end - moment),
        }
        return self._left >= 0, {f"RateLimit-{name}": value for name, value in values.items()}

    def respond(self, method, target, headers, body):
        """Return the status, the body and the headers."""
        url, more = urlsplit(target), {}
        is_storage = url.path.startswith("/storage/")
        if any(headers.get(name) != value for name, value in self.required_headers.items()):
            return 403, b"", more
        if is_storage and url.query != f"signature={self.signature}":
            return 403, b"", more
        if self._limit and url.path == "/graphql":
            with self._lock:
                is_allowed, more = self._spend()
                if not is_allowed:
                    self.requests["throttled"] += 1
                    return 429, b'{"error": "rate limit exceeded"}', more
        status, reply = self.answer(method, target, body)
        if is_storage and (method, status) == ("GET", 200):
            more = {"ETag": f'"{md5_of(reply)}"'} if self.sends_etags else {}
            if self.honours_ranges and (
                asked := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", ""))
            ):
                start, size = int(asked[1]), len(reply)
                status, reply = 206 if start < size else 416, reply[start : int(asked[2]) + 1]
                more["Content-Range"] = f"bytes {start}-{start + len(reply) - 1}/{size}"
            self.bytes_sent += len(reply)
        return status, reply, more

    def answer(self, method, target, body):
        path = unquote(urlsplit(target).path)
        request = None
        if path == "/graphql":
            from tests.support.wandb_schema import operation_of

            request = json.loads(body)
            operation = operation_of(request["query"]).name.value
        elif path.endswith("/file_stream"):
            operation = "file_stream"
        else:
            operation = "upload" if method == "PUT" else "download"
        with self._lock:
            self.requests[operation] += 1
            fault = self._take_fault(operation, path)
        if fault == "hang":
            self._closing.wait(120)
            return 503, b""
        if fault == "empty":
            return 200, b'{"data": {}}' if request else b""
        if fault:
            return fault, json.dumps({"errors": [{"message": "a staged fault"}]}).encode()
        with self._lock:
            if request:
                status, data = self._graphql(operation, request)
                reply = status, json.dumps(data).encode()
            elif operation == "file_stream":
                reply = self._file_stream(*path.split("/")[3:5], json.loads(body))
            elif path.startswith("/storage/"):
                reply = self._storage(method, path.removeprefix("/storage/"), body)
            elif path.startswith("/artifacts"):
                reply = 404, b""  # The SDK's second try at an entry that storage did not have.
            else:
                raise LookupError(f"unknown request {method} {path}")
            if operation in self.after:
                self.after[operation]()
            return reply

    def _take_fault(self, operation, path):
        for what, fault in list(self.faults.items()):
            if what == operation or what in path:
                if what in self._faults_left:
                    self._faults_left[what] -= 1
                    if not self._faults_left[what]:
                        del self.faults[what], self._faults_left[what]
                return fault
        return None

    def _graphql(self, operation, request):
        from tests.support.wandb_schema import Conflict, Refused, execute

        try:
            data = execute(self, request["query"], request.get("variables") or {})
        except Refused as error:
            return 409 if isinstance(error, Conflict) else 200, {
                "data": None,
                "errors": [{"message": str(error)}],
            }
        _validate(operation, data)
        return 200, {"data": data}

    def _file_stream(self, project, id, update):
        run = self.runs.get((project, id))
        if run is None:
            return 404, b"{}"
        files, run.heartbeat = update.get("files") or {}, now()
        if chunk := files.get("wandb-history.jsonl"):
            rows = [json.loads(line) for line in chunk["content"]]
            run.history[chunk["offset"] : chunk["offset"] + len(rows)] = rows
        if chunk := files.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        # Any stream wakes a run, and the exit code of the last one decides its state.
        ended = "failed" if update.get("exitcode") else "finished"
        run.state = ended if update.get("complete") else "running"
        return 200, b'{"exitcode": null, "limits": {}}'

    def _storage(self, method, key, body):
        kind, owner, name = key.split("/", 2)
        if kind == "manifest":
            artifact = self.artifact_by_id(owner)
            if method == "PUT":
                artifact.manifest = body
                return 200, b""
            return (404, b"") if artifact.state == "DELETED" else (200, artifact.manifest)
        if kind == "run":
            id, name = name.split("/", 1)
            holder = self.runs.get((owner, id))
        else:
            holder = self.artifact_by_id(owner)
        if holder and method == "PUT":
            holder.files[name] = body
            return 200, b""
        return (200, holder.files[name]) if holder and name in holder.files else (404, b"")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _body(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _serve(self):
        server, body = self.server.stand_in, self._body()
        scheme, _, credentials = self.headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            server.keys.add(base64.b64decode(credentials).decode().partition(":")[2])
        try:
            status, reply, headers = server.respond(self.command, self.path, self.headers, body)
        except Exception:
            server.problems.append(f"{self.path} {body[:300]!r}\n{traceback.format_exc(-3)}")
            status, reply, headers = 400, b'{"errors": [{"message": "the stand-in cannot answer this"}]}', {}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = _serve

    def log_message(self, *_):
        pass


@pytest.fixture
def wandb_server(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    wandb.teardown()
    with WandbServer() as server:
        settings = {"BASE_URL": server.url, "API_KEY": API_KEY, "SILENT": "true", "CONSOLE": "off"}
        settings |= {
            f"{kind}_DIR": str(tmp_path / f"wandb-{kind.lower()}") for kind in ("DATA", "CACHE", "CONFIG")
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.delenv("WANDB_MODE", raising=False)
        yield server
        server.faults.clear()
        wandb.teardown()
    assert not server.problems, "\n".join(server.problems)
