"""The interface to model servers: a client for any OpenAI-compatible server, which one program's adapter extends."""

import http.client
import json
import os
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

from tracebench.process.plugins import plugins
from tracebench.store import versions
from tracebench.store.dependencies import signature
from tracebench.text.safe_text import without_secrets

SERVER_FILE = "server.json"
SERVER_ERRORS = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError)
"""The errors that come from a server that is down, or whose reply has an unexpected shape."""
_MAX_REPLY_BYTES = 64 << 20


class ServedFile(NamedTuple):
    """A file that a server loaded, under the path that the server reports."""

    path: str
    signature: str | None
    """The `stat` signature of the file at that path on this machine. None if there is no such file."""


class ServerSnapshot(NamedTuple):
    """A self-hosted model server at the time when it answered a request."""

    adapter: type["ModelServer"]
    address: str
    facts: bytes = b""
    """Its build and settings, as the contents of `SERVER_FILE`. Empty if it did not report them."""
    files: tuple[ServedFile, ...] = ()
    """Its weights file, and then its LoRA adapters."""
    is_stale: bool = False
    """Whether one of those files changed on this machine while the server ran."""
    has_restarted: bool = False
    """Whether an earlier server process answered this job with a model at the same path."""

    def default_settings(self) -> dict[str, Any]:
        return dict(json.loads(self.facts)["settings"]) if self.facts else {}

    def recheck_files(self) -> "ServerSnapshot":
        return self._replace(is_stale=any(_served_file(each.path) != each for each in self.files))


class ModelServer:
    """A client of one OpenAI-compatible server.

    To support a server program, subclass it, and list the subclass in the entry-point group `tracebench.servers`.
    """

    program: ClassVar[str] = ""
    """The program's name, as it appears in the `Server` header of its responses."""
    endpoints: ClassVar[Mapping[str, str | None]] = {
        **{name: f"/v1/{name}" for name in ("chat/completions", "completions", "embeddings")},
        **dict.fromkeys(("v1/responses", "v1/messages", "rerank")),
    }
    """How each endpoint's path ends, and the path to which a replay sends its calls. None if they are not resent."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.root, self.headers = self.root_of(url), headers
        self.address = urlsplit(self.root).netloc

    @classmethod
    def endpoint_of(cls, path: str) -> str | None:
        return next((name for name in cls.endpoints if path.endswith(f"/{name}")), None)

    @classmethod
    def root_of(cls, url: str) -> str:
        """Strip any login, endpoint and `/v1` from a URL."""
        parts = urlsplit(url)
        path = re.sub(rf"(/v1)?(/({'|'.join(cls.endpoints)}))?/*$", "", parts.path, count=1)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"

    @classmethod
    def recognises(cls, response_headers: Mapping[str, str]) -> bool:
        return any(
            name.lower() == "server" and cls.program in text for name, text in response_headers.items()
        )

    def fetch(self, path: str, seconds: float, body: object = None) -> tuple[http.client.HTTPResponse, bytes]:
        """GET a path, or POST a JSON body to it. No redirect is followed, and no proxy is used."""
        parts = urlsplit(self.root + path)
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with closing(connect(parts.netloc, timeout=seconds)) as connection:
            connection.request(
                "GET" if body is None else "POST",
                parts._replace(scheme="", netloc="").geturl(),
                None if body is None else json.dumps(body).encode(),
                {**self.headers, "Content-Type": "application/json"},
            )
            response = connection.getresponse()
            return response, response.read(_MAX_REPLY_BYTES)

    def snapshot(self, facts: Mapping[str, Any], paths: Sequence[str]) -> ServerSnapshot:
        """Build a snapshot from the fields of `SERVER_FILE` and the paths of the files that the server loaded."""
        document = {"schema": versions.newest(versions.SERVER), "address": self.address, **facts}
        data = json.dumps(without_secrets(document), indent=1).encode()
        return ServerSnapshot(type(self), self.address, data, tuple(map(_served_file, paths)))

    # A subclass overrides the rest.

    def describe(self, model: str | None) -> ServerSnapshot:
        """Ask the server for its build, settings and files. May raise one of `SERVER_ERRORS`."""
        return ServerSnapshot(type(self), self.address)

    @staticmethod
    def shards_of(path: str) -> list[str]:
        """Return the paths of all the files of the model that the server reports under `path`."""
        return [path]

    @staticmethod
    def weights_match(facts: Mapping[str, Any], shards: Sequence[Path]) -> bool:
        """Return whether local weight files have the size that the server reported. May raise ValueError."""
        return False

    @staticmethod
    def to_openai_event(event: Any) -> Any:
        """Convert a reply, or a stream's event, to OpenAI's shape. Add `cached_tokens` if it gives that count."""
        return event

    @staticmethod
    def cache_warning(request: Mapping[str, Any], cached_tokens: int | None) -> str | None:
        """Return a warning if the server's prompt cache may have changed the answer to a request."""
        return None

    def restore_prompt_cache(
        self, request: dict[str, Any], cached_tokens: int, post: Callable[[str, dict[str, Any]], Any]
    ) -> dict[str, Any] | None:
        """Fill the prompt cache as a recorded request found it, and return the request to send next."""
        return None


@cache
def server_adapters() -> tuple[type[ModelServer], ...]:
    """Return the installed adapters, and last the generic client."""
    return *(point.load() for point in plugins("servers").values()), ModelServer


def _served_file(path: str) -> ServedFile:
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return ServedFile(path, signature(status))
    return ServedFile(path, None)
