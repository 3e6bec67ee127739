"""Applications that are run as their owners run them: as a script, from a checkout that is then deleted."""

import gzip
import json
import os
import shutil
import subprocess
import textwrap
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import warm
from tests.support.recordings import files_holding, home


class Ran:
    """A job that has ended. `main` is its script, and each other keyword a module. `files` are written beside them."""

    def __init__(self, cli, main, files=(), environment=(), **modules):
        self.cli, checkout = cli, Path.cwd().parent / "checkout"
        texts = {f"{name}.py": source for name, source in {"main": main, **modules}.items()}
        for name, text in {**texts, **dict(files)}.items():
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (checkout / name).write_text(textwrap.dedent(text))
        variables = {
            "TRACEBENCH_AUTOLOG": "1",
            "TRACEBENCH_RAISE_ERRORS": "1",
            "WORLD": os.getcwd(),
            **dict(environment),
        }
        done = subprocess.run(
            [*warm.python(*texts.values(), *dict(files).values()), "main.py"],
            cwd=checkout,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        self.out, self.log = done.stdout, done.stderr
        shutil.rmtree(checkout)
        self.run = (
            Path("run").read_text() if Path("run").exists() else next(home().glob("store/runs/*"), None)
        )

    def shown(self, *flags):
        return self.cli.json("show", self.run, "--limit", "1000", *flags)["decisions"]

    def answers(self):
        return [each["output"]["value"] for each in self.shown()]

    def kinds(self):
        return [[step["kind"] for step in each["steps"]] for each in self.shown()]

    def audit(self):
        return self.cli.audit(self.run)

    def replayed(self, *flags):
        result = self.cli("replay", self.run, "--trust-code", "--format", "json", *flags)
        assert result.out, result
        return json.loads(result.out)

    def assert_exact(self, decisions):
        verdict = self.replayed()
        assert verdict["counts"] == {"exact": decisions}, json.dumps(
            [verdict["findings"], self.log], indent=1
        )
        assert self.audit()["decisions"] == decisions
        return verdict

    def holds(self, text):
        return files_holding(home(), text.encode())


@pytest.fixture
def ran(cli):
    return lambda *args, **options: Ran(cli, *args, **options)


def _openai(asked, text):
    if not asked.get("stream"):
        message = {"role": "assistant", "content": text}
        return [
            json.dumps(
                {"id": "1", "model": "gpt-4o-2024-08-06", "choices": [{"index": 0, "message": message}]}
            )
        ]
    chunks = (
        {"model": "gpt-4o-2024-08-06", "choices": [{"index": 0, "delta": {"content": each}}]}
        for each in text.split()
    )
    return [*(f"data: {json.dumps(each)}\n\n" for each in chunks), "data: [DONE]\n\n"]


def _anthropic(asked, text):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-5-20250929",
        "usage": usage,
    }
    if not asked.get("stream"):
        return [json.dumps({**message, "content": [{"type": "text", "text": text}]})]
    events = [
        {"type": "message_start", "message": {**message, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": each}}
            for each in text.split()
        ),
        {"type": "message_stop"},
    ]
    return [f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events]


class _Provider(BaseHTTPRequestHandler):
    """No two of its answers are the same, so a replay that asked again would diverge."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append(self.path)
        number, status, headers = len(self.server.requests), 200, {"content-type": "application/json"}
        path, _, query = self.path.partition("?")
        if path.startswith("/v1/") and body:
            asked = json.loads(body)
            parts = (_anthropic if path.endswith("messages") else _openai)(asked, f"answer number {number}")
            headers["content-type"] = "text/event-stream" if asked.get("stream") else "application/json"
            if "busy" in str(asked) and self.headers["x-stainless-retry-count"] == "0":
                status, parts, headers["retry-after-ms"] = 429, ["{}"], "1"
        else:
            echo = {"number": number, "sent": self.headers.get("authorization", "").removeprefix("Bearer ")}
            parts, headers["x-score"], status = (
                [json.dumps(echo)],
                str(number),
                404 if path == "/absent" else 200,
            )
        time.sleep(float(query) if path == "/slow" else 0)
        data = [gzip.compress(parts[0].encode())] if path == "/zipped" else [each.encode() for each in parts]
        self.send_response(status)
        for header in {
            **headers,
            "transfer-encoding": "chunked",
            "set-cookie": "session=cookie-value-81",
        }.items():
            self.send_header(*header)
        if path == "/zipped":
            self.send_header("content-encoding", "gzip")
        self.end_headers()
        for at, part in enumerate(data):
            if at == 1 and b"wait for me" in body:
                self.server.requests.append("read" if self.server.first_was_read.wait(20) else "buffered")
            self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
        if path == "/read":
            self.server.first_was_read.set()
        self.close_connection = path == "/broken"
        self.wfile.write(b"" if path == "/broken" else b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def provider(monkeypatch):
    """A server that speaks as OpenAI and Anthropic do, and a few other paths. `PROVIDER` is its address."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Provider)
    server.requests, server.first_was_read, server.handle_error = [], threading.Event(), lambda *_: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "PROVIDER": address,
        "OPENAI_BASE_URL": f"{address}/v1",
        "ANTHROPIC_BASE_URL": address,
    }.items():
        monkeypatch.setenv(name, value)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "dummy-key-of-the-provider")
    yield server
    server.shutdown()
    server.server_close()
