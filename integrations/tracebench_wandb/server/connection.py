"""Send requests to one W&B server. An API key and extra headers go only to the host that they were set for."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

from tracebench.errors import BadInput, TraceBenchError, Unreachable, import_extra
from tracebench.process.library_versions import Unsupported, installed_version, require_versions
from tracebench.store import dependencies
from tracebench_wandb.server.failures import RequestFailure, network_failure, status_failure, with_retries
from tracebench_wandb.server.rate_limit import Pacer
from tracebench_wandb.supported import FOR_SERVERS

_FEATURES = "query ServerFeaturesQuery { serverInfo { features { name isEnabled } } }"
_SHORTEST_SECRET = 8


def sdk(module: str) -> Any:
    """Import a module that the `wandb` extra installs."""
    return import_extra(module, "wandb", "Reading from a W&B server")


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")


class Connection:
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
        try:
            require_versions(FOR_SERVERS)
        except Unsupported:
            raise Unreachable(
                f"reading from a W&B server needs {FOR_SERVERS}, and {installed_version('wandb')} is installed: "
                "run this in an environment that has it"
            ) from None
        wbauth = sdk("wandb.sdk.lib.wbauth")
        with self.as_unreachable():
            configured = os.environ.get("WANDB_BASE_URL") or self._sdk_setup().settings.base_url
        try:
            configured = wbauth.HostUrl(_without_credentials(configured)).url
            self.address = wbauth.HostUrl(_without_credentials(base_url)).url if base_url else configured
            self.timeout = max(1, int(os.environ.get("WANDB_HTTP_TIMEOUT") or 20))
        except ValueError:
            raise BadInput("the W&B server's address, or WANDB_HTTP_TIMEOUT, is not valid") from None
        self._pacer = Pacer(self._rate_limit_headers, self.timeout)
        self._is_configured_host = self.address == configured
        if not self._is_configured_host:
            with self.as_unreachable():
                key = wbauth.read_netrc_auth(host=self.address)
                self._auth = key and wbauth.AuthApiKey(host=self.address, api_key=key)
            if not self._auth:
                raise BadInput(
                    f"W&B is set up for {configured}, and its key is not sent to {self.address}: "
                    f"set WANDB_BASE_URL to that address, or run `wandb login --host {self.address}`"
                )

    def unreachable(self, cause: str) -> Unreachable:
        """Build the error for a failed request, with keys, headers and URL signatures removed from its text."""
        dependencies.saw_volatile()
        for value in self._extra_headers().values() if self._setup else ():
            cause = cause.replace(value, "[header]") if len(value) >= _SHORTEST_SECRET else cause
        if key := getattr(self._auth, "api_key", None) or os.environ.get("WANDB_API_KEY"):
            cause = cause.replace(key, "[key]")
        cause = re.sub(r"(https?://)(?:[^/\s]*@)?([^\s?]*)\S*", r"\1\2", cause)
        return Unreachable(f"could not use W&B at {self.address}: {cause[:300]}")

    @contextmanager
    def as_unreachable(self) -> Iterator[None]:
        """Turn an error of the SDK, or a reply of the wrong shape, into Unreachable."""
        try:
            yield
        except (TraceBenchError, FileNotFoundError):
            raise
        except (LookupError, TypeError, AttributeError):
            raise self.unreachable("the reply was empty or incomplete") from None
        except Exception as error:
            # The chain is dropped because it can hold a signed URL.
            raise self.unreachable(str(error) or type(error).__name__) from None

    def query(self, text: str, variables: Mapping[str, Any], omit: tuple[str, ...] = ()) -> Any:
        """Run a GraphQL operation. `omit` names scalar fields to leave out, because this server lacks them."""
        with self.as_unreachable():
            self._pacer.wait()
            return with_retries(lambda: self._send_query(text, variables, omit), self.timeout)

    def _send_query(self, text: str, variables: Mapping[str, Any], omit: tuple[str, ...]) -> Any:
        try:
            return self._transport().execute_graphql(text, variables, omit_fields=omit)
        except sdk("wandb.sdk.lib.service.service_connection").WandbApiFailedError as error:
            if error.response is None:  # The SDK's service process timed out, or is not running.
                raise network_failure(error) or RequestFailure(str(error)) from None
            if (status := error.response.http_status) >= 300 and status != 429:
                raise status_failure(status, {}) from None
            message = str(error)
        # The SDK's own FileNotFoundError must not be taken for a missing object.
        except OSError as error:
            raise RequestFailure(f"the SDK could not run: {error}") from None
        # The SDK gives no status or type for a failure that it retried, and never the rate limit's headers.
        # Sending the query once more without the SDK shows them.
        for field in omit:
            text = re.sub(rf"\b{field}\b( @include\(if: \w+\))?", "", text)
        with self._post_query(text, variables) as reply:
            if reply.status_code >= 300:
                raise status_failure(reply.status_code, reply.headers)
            with suppress(ValueError):
                if not (body := reply.json()).get("errors"):
                    return body["data"]
        raise RequestFailure(message)

    def _post_query(self, text: str, variables: Mapping[str, Any]) -> AbstractContextManager[Any]:
        body = json.dumps({"query": text, "variables": variables})
        return self.request("POST", "graphql", {"Content-Type": "application/json"}, body)

    def pages(
        self, text: str, variables: Mapping[str, Any], route: tuple[str, ...], omit: tuple[str, ...] = ()
    ) -> Iterator[Any]:
        """Yield the nodes of a paged list. Raise FileNotFoundError if its parent, such as the run, does not exist."""
        cursor = None
        with self.as_unreachable():
            while True:
                parent = descend(self.query(text, {**variables, "cursor": cursor}, omit), *route[:-1])
                if parent is None and cursor is None:
                    raise FileNotFoundError
                page = parent[route[-1]]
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

    def environment(self) -> dict[str, str]:
        """Build the environment for a child process: this server and key, and nothing about the user's run."""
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

    def _rate_limit_headers(self) -> Mapping[str, str] | None:
        """Send a small query without the SDK, which neither obeys nor passes on the RateLimit headers."""
        with suppress(RequestFailure), self._post_query(_FEATURES, {}) as reply:
            return reply.headers if reply.status_code in (200, 429) else None
        return None

    def _extra_headers(self) -> dict[str, str]:
        """Return the user's headers, such as a gateway's token. Only the configured host and its storage get them."""
        return dict((self._is_configured_host and self._sdk_setup().settings.x_extra_http_headers) or {})

    @contextmanager
    def request(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, data: Any = None
    ) -> Iterator[Any]:
        """Send an HTTP request without the SDK, and yield the streamed reply."""
        requests = sdk("requests")
        self._http = self._http or requests.Session()
        settings, url = self._sdk_setup().settings, urljoin(self.address + "/", url)
        headers = {**self._extra_headers(), **(headers or {})}
        target, auth = urlsplit(url), None
        proxies = {"http": settings.http_proxy, "https": settings.https_proxy}
        # A signed URL needs no other credential, and a bucket must never see the key.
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
                verify=not settings.insecure_disable_ssl,
                proxies={scheme: proxy for scheme, proxy in proxies.items() if proxy},
            ) as reply:
                yield reply
        except requests.RequestException as error:
            fallback = RequestFailure(f"a request failed ({type(error).__name__})")
            raise network_failure(error) or fallback from None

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
        if setup is not self._setup:  # wandb.teardown() ends the service process behind the old transport.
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
