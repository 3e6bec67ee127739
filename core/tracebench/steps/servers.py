"""Asks a llama.cpp server about itself. Only `fetch` and `root_of` also serve other model servers."""

import _thread
import http.client
import json
import os
import re
import stat
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from tracebench.store import versions
from tracebench.store.blobs import digest_of
from tracebench.store.dependencies import signature
from tracebench.text.safe_text import without_secrets

SERVER_FILE = "server.json"
ENDPOINT = re.compile(
    r"(?:/v1)?/(?P<name>(?:chat/)?completions?|embeddings?|infill|rerank|(?<=v1/)(?:responses|messages))$"
)
FAILURES = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError)
"""What a server that is down, or that answers something else, makes us raise."""
_WAIT_SECONDS = 2
_REST_SECONDS = 60
_REPLY_LIMIT = 64 << 20
_clock = time.monotonic


class ServedFile(NamedTuple):
    """A file that a server loaded, by the server's own path."""

    path: str
    stamp: str | None
    """The state of the file that has this path here, if there is one."""


class Server(NamedTuple):
    """A llama.cpp server as it was when it answered."""

    address: str
    facts: bytes = b""
    """What it said of itself, as `SERVER_FILE` holds it. Empty if it did not say."""
    files: tuple[ServedFile, ...] = ()
    """Its weights, and then its adapters."""
    is_stale: bool = False
    """Whether one of those files has changed here while the server ran."""
    has_restarted: bool = False
    """Whether another process has answered this job with a model of the same path."""

    def defaults(self) -> dict[str, Any]:
        return dict(json.loads(self.facts)["settings"]) if self.facts else {}


def root_of(url: str) -> str:
    """The URL under which a server has `/v1` and `/props`, given that of an endpoint or of `/v1`."""
    parts = urlsplit(url)
    path = ENDPOINT.sub("", parts.path.rstrip("/")).removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


def fetch(
    url: str, headers: Mapping[str, str], seconds: float, body: object = None
) -> tuple[http.client.HTTPResponse, bytes]:
    """One request, to this address alone: no redirect is followed, and no proxy is used."""
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with closing(kind(parts.netloc, timeout=seconds)) as connection:
        connection.request(
            "GET" if body is None else "POST",
            parts._replace(scheme="", netloc="").geturl(),
            None if body is None else json.dumps(body).encode(),
            {**headers, "Content-Type": "application/json"},
        )
        response = connection.getresponse()
        return response, response.read(_REPLY_LIMIT)


def is_llama(headers: Mapping[str, str]) -> bool:
    return any(name.lower() == "server" and "llama.cpp" in value for name, value in headers.items())


def _stamp(path: str) -> str | None:
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return signature(status)
    return None


_known: dict[str, tuple[object, Server]] = {}
"""For each URL of `/props`, its last reply with the adapters, and the server that gave them."""
_first_process: dict[tuple[str, str], str | None] = {}
_resting: dict[str, float] = {}
"""Servers that kept a job waiting, and when to ask them again."""


def describe(root: str, headers: Mapping[str, str], model: str | None) -> Server:
    """Raises one of `FAILURES`. `model` matters only to a server that routes between several."""
    query = "?" + urlencode({"model": model, "autoload": "false"}) if model else ""

    def get(path: str) -> Any:
        return json.loads(fetch(root + path + query, headers, _WAIT_SECONDS)[1])

    # No answer shows a restart, so this is asked every time. Its `media_marker` is drawn anew by each process.
    props = get("/props")
    before, server = _known.get(root + query, (None, None))
    # An adapter's scale can be changed while the server runs, but none can be added.
    adapters = get("/lora-adapters") if (props, []) != before else []
    if server and (props, adapters) == before:
        return server._replace(is_stale=any(_stamp(path) != stamp for path, stamp in server.files))
    listed = (each for each in get("/v1/models")["data"] if each["id"] == props["model_alias"])
    settings = props["default_generation_settings"]
    facts = {
        "schema": versions.newest(versions.SERVER),
        "address": urlsplit(root).netloc,
        "build": props["build_info"],
        "process": digest_of(marker.encode()) if (marker := props.get("media_marker")) else None,
        "model": os.path.basename(props["model_path"]),
        "shape": next((each.get("meta") for each in listed), None),
        "adapters": {os.path.basename(each["path"]): each["scale"] for each in adapters},
        "slots": props["total_slots"],
        "context": settings["n_ctx"],
        "settings": dict(settings["params"]),
        "chat_template": props.get("chat_template"),
    }
    paths = [props["model_path"], *(each["path"] for each in adapters)]
    server = Server(
        facts["address"],
        json.dumps(without_secrets(facts), indent=1).encode(),
        tuple(ServedFile(each, _stamp(each)) for each in paths),
        has_restarted=_first_process.setdefault((root, paths[0]), facts["process"]) != facts["process"],
    )
    _known[root + query] = (props, adapters), server
    return server


class Inquiry:
    """Has a server described in the background, while the job reads its answer."""

    def __init__(self, url: str, headers: Mapping[str, str], model: str | None, may_ask: bool) -> None:
        self._root, self._done = root_of(url), threading.Event()
        self._server, self._deadline = Server(urlsplit(self._root).netloc), _clock() + _WAIT_SECONDS
        if may_ask and _clock() >= _resting.get(self._root, 0):
            # A `threading.Thread` would belong to the decision, and its connection would be a gap there.
            _thread.start_new_thread(self._ask, (headers, model))
        else:
            self._done.set()

    def _ask(self, headers: Mapping[str, str], model: str | None) -> None:
        with suppress(Exception):
            self._server = describe(self._root, headers, model)
        self._done.set()

    def server(self) -> Server:
        if not self._done.wait(self._deadline - _clock()):
            _resting[self._root] = _clock() + _REST_SECONDS
        return self._server
