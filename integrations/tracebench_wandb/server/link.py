"""Requests to one W&B server: whose key goes with them, how long they are retried, how they fail."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import urljoin, urlsplit

from tracebench.adapter import BadInput, TraceBenchError, Unreachable, import_extra

T = TypeVar("T")

_FEATURES = "query ServerFeaturesQuery { serverInfo { features { name isEnabled } } }"
_CAUSES = {
    401: "the API key was refused (401); set WANDB_API_KEY or run `wandb login`",
    403: "access was denied (403)",
    404: "the address was not found (404)",
    429: "the rate limit was reached (429)",
}


def sdk(module: str) -> Any:
    return import_extra(module, "wandb", "Reading from a W&B server")


class _Failure(Exception):
    """A failed request, with how long it is worth retrying."""

    def __init__(self, cause: str, patience: float = 0) -> None:
        super().__init__(cause)
        self.patience = patience  # The most seconds for which trying again is worthwhile.


def _status_failure(status: int) -> _Failure:
    is_passing = status in (408, 429) or status >= 500
    return _Failure(_CAUSES.get(status, f"it answered HTTP {status}"), float("inf") if is_passing else 0)


def _network_failure(text: str) -> _Failure | None:
    if re.search("connection refused|actively refused", text, re.IGNORECASE):
        return _Failure("the connection was refused", 1)
    if re.search("no such host|NameResolutionError", text):
        return _Failure("its name could not be resolved", 1)
    if re.search("timeout|timed out|deadline exceeded|respond in time", text, re.IGNORECASE):
        return _Failure("it did not answer in time")
    if re.search("EOF|connection (reset|aborted|broken)", text, re.IGNORECASE):
        return _Failure("the connection was dropped", 5)
    return None


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")


class Link:
    """An authenticated connection to one W&B server, with retries.

    GraphQL goes through the SDK's own transport, so its proxies and identity tokens apply.
    The SDK's Run and paginator objects are not used. They take an empty reply for the end of a list,
    keep every page in memory, and make a folder for each run.
    """

    def __init__(self, base_url: str | None) -> None:
        self._auth: Any = None
        self._service: Any = None
        self._setup: Any = None
        self._http: Any = None
        self._features: set[str] | None = None
        self.address = "the W&B server"
        wbauth = sdk("wandb.sdk.lib.wbauth")
        with self.translated():
            configured = os.environ.get("WANDB_BASE_URL") or self._sdk_setup().settings.base_url
        try:
            configured = wbauth.HostUrl(_without_credentials(configured)).url
            self.address = wbauth.HostUrl(_without_credentials(base_url)).url if base_url else configured
            self.timeout = max(1, int(os.environ.get("WANDB_HTTP_TIMEOUT") or 20))
        except ValueError:
            raise BadInput("the W&B server's address, or WANDB_HTTP_TIMEOUT, is not valid") from None
        self._is_configured_host = self.address == configured
        if not self._is_configured_host:
            with self.translated():
                key = wbauth.read_netrc_auth(host=self.address)
                self._auth = key and wbauth.AuthApiKey(host=self.address, api_key=key)
            if not self._auth:
                raise BadInput(
                    f"W&B is set up for {configured}, and its key is not sent to {self.address}: "
                    f"set WANDB_BASE_URL to that address, or run `wandb login --host {self.address}`"
                )

    def unreachable(self, cause: str) -> Unreachable:
        if key := getattr(self._auth, "api_key", None) or os.environ.get("WANDB_API_KEY"):
            cause = cause.replace(key, "[key]")
        cause = re.sub(r"(https?://)(?:[^/\s]*@)?([^\s?]*)\S*", r"\1\2", cause)
        return Unreachable(f"could not use W&B at {self.address}: {cause[:300]}")

    @contextmanager
    def translated(self) -> Iterator[None]:
        """Turn an error of the SDK, or a reply of the wrong shape, into Unreachable."""
        try:
            yield
        except (TraceBenchError, FileNotFoundError):
            raise
        except (LookupError, TypeError, AttributeError):
            raise self.unreachable("its reply was empty or incomplete") from None
        except Exception as error:
            # The chain is dropped because it can hold a signed URL.
            raise self.unreachable(str(error) or type(error).__name__) from None

    def query(self, text: str, variables: Mapping[str, Any], omit: tuple[str, ...] = ()) -> Any:
        def send() -> Any:
            try:
                return self._transport().execute_graphql(text, variables, omit_fields=omit)
            except sdk("wandb.sdk.lib.service.service_connection").WandbApiFailedError as error:
                # After the SDK's own retries, the status is only in the text.
                named = re.search(r"\bHTTP (\d{3})\b", str(error))
                status = int(named[1]) if named else getattr(error.response, "http_status", 0)
                if status >= 300:
                    raise _status_failure(status) from None
                raise _network_failure(str(error)) or _Failure(str(error)) from None
            # The SDK's own FileNotFoundError must not be taken for a missing object.
            except OSError as error:
                raise _Failure(f"the SDK could not run: {error}") from None

        return self._retried(send)

    def pages(
        self, text: str, variables: Mapping[str, Any], route: tuple[str, ...], omit: tuple[str, ...] = ()
    ) -> Iterator[Any]:
        """Yield the nodes of a paged list. Raise FileNotFoundError if its owner is not there."""
        cursor = None
        with self.translated():
            while True:
                owner = descend(self.query(text, {**variables, "cursor": cursor}, omit), *route[:-1])
                if owner is None and cursor is None:
                    raise FileNotFoundError
                page = owner[route[-1]]
                for edge in page["edges"]:
                    yield edge["node"]
                if page["pageInfo"]["hasNextPage"] is False:
                    return
                if page["pageInfo"]["endCursor"] in (None, cursor):
                    raise self.unreachable("a list broke off before its end")
                cursor = page["pageInfo"]["endCursor"]

    def has_feature(self, name: str) -> bool:
        # The SDK's own check says "no" when it could not ask.
        if self._features is None:
            features = self.query(_FEATURES, {})["serverInfo"]["features"]
            self._features = {each["name"] for each in features if each and each["isEnabled"]}
        return name in self._features

    def download(self, url: str, place: str, size: int | None = None) -> BinaryIO:
        """Return the bytes in a file that has no name, so that no copy outlives the stream."""

        def receive(stream: BinaryIO) -> None:
            stream.seek(0)
            stream.truncate()
            with self._request("GET", url) as reply:
                if reply.status_code == 404:
                    raise FileNotFoundError(place)
                if reply.status_code != 200:
                    raise _status_failure(reply.status_code)
                for chunk in reply.iter_content(1 << 20):
                    stream.write(chunk)
            if size and not stream.tell():
                raise _Failure(f"it sent nothing for {place}")
            stream.seek(0)

        try:
            stream = cast(BinaryIO, tempfile.TemporaryFile())  # noqa: SIM115
        except OSError as error:
            raise self.unreachable(f"there is nowhere to put a download: {error}") from None
        try:
            self._retried(lambda: receive(stream))
        except BaseException:
            stream.close()
            raise
        return stream

    def upload(self, url: str, headers: Mapping[str, str], source: Path) -> None:
        def send() -> None:
            # Given an empty stream, requests would send chunks, which object stores refuse.
            with (
                source.open("rb") as stream,
                self._request("PUT", url, headers, stream if source.stat().st_size else b"") as reply,
            ):
                if reply.status_code >= 300:
                    raise _status_failure(reply.status_code)

        self._retried(send)

    def environment(self) -> dict[str, str]:
        """The environment for a child process: this server and key, and nothing about the user's run."""
        kept = ["ERROR_REPORTING", "INSECURE_DISABLE_SSL", "CREDENTIALS_FILE", "HTTP_PROXY", "HTTPS_PROXY"]
        if self._is_configured_host:
            kept += ["X_EXTRA_HTTP_HEADERS", "_EXTRA_HTTP_HEADERS"]
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("WANDB_", "SM_")) or name.removeprefix("WANDB_") in kept
        }
        auth = self._credentials()
        if hasattr(auth, "api_key"):
            environment["WANDB_API_KEY"] = auth.api_key
        else:
            environment["WANDB_IDENTITY_TOKEN_FILE"] = str(Path(auth.path).absolute())
        return environment | {"WANDB_BASE_URL": self.address}

    def _retried(self, attempt: Callable[[], T]) -> T:
        started, pause = time.monotonic(), 0.1
        with self.translated():
            while True:
                try:
                    return attempt()
                except _Failure as failure:
                    if time.monotonic() - started + pause > min(failure.patience, self.timeout):
                        raise
                time.sleep(pause)
                pause = min(pause * 2, 4)

    @contextmanager
    def _request(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, data: Any = None
    ) -> Iterator[Any]:
        requests = sdk("requests")
        self._http = self._http or requests.Session()
        url, headers, auth = urljoin(self.address + "/", url), dict(headers or {}), None
        target = urlsplit(url)
        # A signed URL carries its own authority, and a bucket must never see the key.
        if target[:2] == urlsplit(self.address)[:2] and not target.query:
            if token := self._transport().access_token():
                headers["Authorization"] = f"Bearer {token}"
            else:
                auth = ("api", self._credentials().api_key)
        try:
            with self._http.request(
                method,
                url,
                headers=headers,
                data=data,
                auth=auth or (lambda request: request),  # Or requests would add one from netrc.
                stream=True,
                timeout=self.timeout,
                verify=not self._sdk_setup().settings.insecure_disable_ssl,
            ) as reply:
                yield reply
        except requests.RequestException as error:
            fallback = _Failure(f"a transfer failed ({type(error).__name__})")
            raise _network_failure(str(error).replace(target.query, "")) or fallback from None

    def _sdk_setup(self) -> Any:
        return sdk("wandb.sdk.wandb_setup").singleton()

    def _credentials(self) -> Any:
        if self._auth is None:
            auth = sdk("wandb.sdk.lib.wbauth").authenticate_session(
                host=self.address, source="TraceBench", prompt=False, update_session=False
            )
            # With no key for this host, the SDK offers the one that it last used for any.
            if auth is None or not auth.host.is_same_url(self.address):
                raise self.unreachable("there is no API key; set WANDB_API_KEY or run `wandb login`")
            self._auth = auth
        return self._auth

    def _transport(self) -> Any:
        setup = self._sdk_setup()
        if setup is not self._setup:  # wandb.teardown() ends the process behind the old one.
            settings = setup.settings.clone()
            sdk("wandb.sdk.lib.wbauth").set_auth_settings(settings, self._credentials())
            settings.mode = "online"
            if not self._is_configured_host:
                settings.x_extra_http_headers = None
            # The SDK's own retries outlast the timeout and lose the status. Zero would mean its default.
            settings.x_graphql_retry_max = 1
            settings.x_graphql_timeout_seconds = self.timeout
            wait = max(self.timeout, 4)  # That one retry comes after two seconds, whatever is set.
            self._service = sdk("wandb.apis.public.service_api").ServiceApi(settings, wait)
            self._setup = setup
        return self._service


def descend(reply: Any, *route: str) -> Any:
    """Follow a path of keys in a reply. A null field means absence, and a missing field raises."""
    for name in route:
        reply = reply[name]
        if reply is None:
            break
    return reply
