"""A request's body is compared in a replay, whatever its encoding, and is read only when the client reads it."""

import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tracebench.capsule.format import payloads
from tracebench.capsule.format.steps import Step, Trail
from tracebench.steps.context import TapePosition, at_position
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.replaying_tape import ReplayingTape
from tracebench.steps.tape import IncompleteRecord, UnrecordedStep
from tracebench_libraries.steps import uploads
from tracebench_libraries.steps.httpx import HttpxSteps


class Scanner(BaseHTTPRequestHandler):
    """Answers the same whatever it is sent, so only the request can differ. `/busy` refuses every other request."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        while self.headers.get("transfer-encoding") and (size := int(self.rfile.readline(), 16) + 2):
            body += self.rfile.read(size)[:-2]
            if size == 2:
                break
        self.server.bodies.append(body)
        self.server.is_busy = self.path == "/busy" and not self.server.is_busy
        self.send_response(503 if self.server.is_busy else 200)
        self.send_header("content-length", "0")
        self.end_headers()

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def scanner(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Scanner)
    server.bodies, server.is_busy, server.handle_error = [], False, lambda *_: None
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    for name in ("SCANNER", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
    yield server
    server.shutdown()
    server.server_close()


CLIENTS = """
    import asyncio, io, os, tempfile, aiohttp, boto3, httpx, requests, urllib3, tracebench

    URL, client, FOLDER = os.environ["SCANNER"], httpx.Client(), tempfile.gettempdir()
    s3 = boto3.client("s3", "eu-west-1", aws_access_key_id="dummy", aws_secret_access_key="dummy")

    @tracebench.step
    def heading():
        return b"scan of "

    def pieces(data):
        yield heading()
        yield data

    async def later(data):
        for each in pieces(data):
            await asyncio.sleep(0)
            yield each

    def file(data):
        return io.BufferedReader(io.BytesIO(data))

    def form(data):
        (fields := aiohttp.FormData({"who": "ann"})).add_field("scan", file(data), filename="id.txt")
        return fields

    async def with_aiohttp(data):
        async with aiohttp.ClientSession() as session, session.post(URL, data=data) as response:
            return response.status

    async def with_httpx(data):
        async with httpx.AsyncClient(verify=False) as other:
            return await other.post(URL, content=data)

    def from_disk(data):
        with tempfile.NamedTemporaryFile() as saved:
            saved.write(data), saved.flush()
            s3.upload_file(saved.name, "files", "scan")

    WAYS = {
        "httpx form": lambda data: client.post(URL, data={"who": "ann"}, files={"scan": ("id.txt", file(data))}),
        "httpx generator": lambda data: client.post(URL, content=pieces(data)),
        "httpx async": lambda data: asyncio.run(with_httpx(later(data))),
        "requests form": lambda data: requests.post(URL, files={"scan": file(data)}),
        "requests file": lambda data: requests.post(URL, data=file(data)),
        "requests generator": lambda data: requests.post(URL, data=pieces(data)),
        "requests buffer": lambda data: requests.post(URL, data=bytearray(data)),
        "urllib3 retried": lambda data: urllib3.request(
            "PUT", URL + "/busy", body=file(data), retries=urllib3.Retry(status_forcelist=[503])
        ),
        "aiohttp form": lambda data: asyncio.run(with_aiohttp(form(data))),
        "aiohttp fields": lambda data: asyncio.run(with_aiohttp({"scan": io.BytesIO(data)})),
        "aiohttp file": lambda data: asyncio.run(with_aiohttp(file(data))),
        "aiohttp async": lambda data: asyncio.run(with_aiohttp(later(data))),
        "boto3 file": lambda data: s3.put_object(Bucket="files", Key="scan", Body=file(data)),
        "boto3 transfer": lambda data: s3.upload_fileobj(file(data), "files", "scan"),
        "boto3 path": from_disk,
    }

    @tracebench.decision
    def scan(way, changes):
        WAYS[way](f"passport {id(way) if changes else 81}".encode())

    def broken(log):
        log.append("read")
        yield b"half"
        raise ValueError("no more")

    async def broken_later(log):
        for each in broken(log):
            yield each

    @tracebench.decision
    def failing():
        log = []
        for send in (
            lambda: client.post(URL, content=broken(log)),
            lambda: requests.post(URL, data=broken(log)),
            lambda: asyncio.run(with_aiohttp(broken_later(log))),
            lambda: client.post(URL.replace("http", "https"), content=broken(log)),
            lambda: asyncio.run(with_aiohttp(io.BytesIO())),
        ):
            try:
                log.append(send())
            except Exception as error:
                log.append(type(error).__name__)
        return log

    for way in WAYS:
        scan(way, False), scan(way, True)
    failing()
"""


def test_every_client_replays_the_same_body_and_diverges_on_another(ran, scanner):
    job = ran(CLIENTS)
    *scans, failing = job.shown()
    assert failing["output"]["value"] == [
        *("read", "ValueError", "read", "ValueError", "read", "ClientConnectionError"),
        *("ConnectError", 200),
    ]
    assert sum(b"passport 81" in body for body in scanner.bodies) == len(scans) // 2 + 1
    for each in scans[::2]:
        requests = str([step["request"] for step in each["steps"]])
        assert "passport 81" in requests or b"passport 81".hex() in requests, each["request"]
    sent, verdict = len(scanner.bodies), job.replayed()
    assert {each["decision"]: each["code"] for each in verdict["findings"]} == {
        each["id"]: "step_differs" for each in scans[1::2]
    }, verdict["findings"]
    assert verdict["counts"]["exact"] == len(scans) // 2 + 1 and len(scanner.bodies) == sent
    assert not job.audit()["gaps"]


@pytest.mark.parametrize("limit", [10, 10_000])
def test_neither_the_boundary_nor_the_chunks_count(monkeypatch, limit):
    monkeypatch.setattr(uploads, "STEP_LIMIT", limit)
    draw = random.Random(25)
    for _ in range(200):
        parts, boundary = (
            [draw.randbytes(draw.randint(4, 30)) for _ in range(3)],
            draw.randbytes(8).hex().encode(),
        )
        body, upload = boundary.join(parts), uploads.Upload(RecordingTape())
        upload.boundary, cuts = boundary, [0, *sorted(draw.choices(range(len(body)), k=6)), len(body)]
        chunks = [body[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        assert list(upload.copied(chunks)) == chunks
        same = b"boundary".join(parts)
        assert upload.fields() == (
            {"body": same} if limit > 10 else {"body_sha256": hashlib.sha256(same).hexdigest()}
        )


def test_a_released_step_that_has_no_body_is_not_compared():
    """Released versions stored a streamed request without its body."""
    output = payloads.encode({"status": 200, "headers": {}, "body": ""})
    tape = ReplayingTape(
        Trail([Step(1, "http", "POST /scan", payloads.encode({}), output)]), lambda *_: False
    )
    (steps := HttpxSteps("httpx")).patch(httpx)
    try:
        with (
            httpx.Client(verify=False) as client,
            at_position(TapePosition(tape)),
            pytest.raises(UnrecordedStep),
        ):
            client.post("http://127.0.0.1/scan", files={"scan": b"x"})
    finally:
        steps.patches.undo()
    assert isinstance(tape.failure, IncompleteRecord)
