"""Records the requests and responses of a Starlette or FastAPI endpoint that is a decision."""

import pkgutil
from importlib import import_module
from tempfile import SpooledTemporaryFile
from typing import Any

from tracebench.adapter.models import payloads
from tracebench.adapter.steps import StepInstrumentor, StepRequest, set_codec, step_wrapper
from tracebench.text.safe_text import MASK
from tracebench_libraries.steps.web_requests import (
    WatchedReads,
    credentials_in,
    form_fields,
    is_credential,
    refilled,
    uploaded_file,
)

_IN_STATE = ("app", "state", "headers")
"""The attributes of a request that `describe` records. Each read of a header is a step too."""
_BODY_READERS = ("body", "json", "form", "stream")


def _masked_headers(headers: Any) -> list[list[str]]:
    return [[name, MASK if is_credential(name, text) else text] for name, text in headers.items()]


def _form(cls: Any, fields: dict[str, Any]) -> Any:
    lists = {name: value if type(value) is list else [value] for name, value in fields.items()}
    return cls([(name, value) for name, values in lists.items() for value in values])


def _upload(upload: Any) -> dict[str, Any]:
    about = {name: getattr(upload, name) for name in ("filename", "size", "headers")}
    return {**about, "file": uploaded_file(upload.file)}


def _restore_upload(cls: Any, data: dict[str, Any]) -> Any:
    return cls(refilled(SpooledTemporaryFile(), data.pop("file")), **data)


def _from_attributes(cls: Any, attributes: dict[str, Any]) -> Any:
    vars(instance := cls.__new__(cls)).update(attributes)
    return instance


def _response(response: Any) -> dict[str, Any]:
    if not hasattr(response, "body"):
        raise payloads.Unsupported("a streamed response is no answer: make the generator in it the decision")
    return {
        "status_code": response.status_code,
        "body": bytes(response.body).decode(errors="surrogateescape"),
    }


class StarletteValues(StepInstrumentor):
    """The values in a request. A decision may be given one, and its replay may never import an app."""

    versions = "starlette>=0.27,<2"

    def patch(self, library: Any) -> None:
        set_codec(library.URL, str, lambda cls, text: cls(text))
        set_codec(library.Headers, lambda each: dict(_masked_headers(each)), lambda cls, data: cls(data))
        set_codec(library.ImmutableMultiDict, lambda each: form_fields(each.multi_items()), _form)
        set_codec(library.UploadFile, _upload, _restore_upload)
        reads = WatchedReads("request.headers", library.Headers, lambda each: credentials_in(each.items()))
        reads.patch(self.patches)


class StarletteSteps(StepInstrumentor):
    """Of an app, only its `state` is recorded. Its routes and middleware are not part of a decision."""

    versions = StarletteValues.versions

    def patch(self, library: Any) -> None:
        self._app = library.Starlette
        self._request = import_module("starlette.requests").Request
        self._response = import_module("starlette.responses").Response
        self._tasks = import_module("starlette.background").BackgroundTasks
        set_codec(
            self._response, _response, lambda _, data: self._response(data["body"], data["status_code"])
        )
        body = step_wrapper("step", lambda *_: StepRequest("the request's body"), is_async=True)
        for name in ("body", "json"):
            self.patches.wrap(self._request, name, body)
        form = step_wrapper("step", lambda *_: StepRequest("request.form"), is_async=True)
        self.patches.wrap(self._request, "_get_form", form)
        self.patches.wrap(
            self._request, "stream", step_wrapper("step", lambda *_: StepRequest("request.stream"))
        )
        others = (*_IN_STATE, *_BODY_READERS)
        reads = WatchedReads(
            "request", self._request, lambda each: credentials_in(each.headers.items()), others
        )
        reads.patch(self.patches)
        logins = import_module("starlette.authentication")
        for cls in (logins.SimpleUser, logins.UnauthenticatedUser, logins.AuthCredentials):
            set_codec(cls, vars, _from_attributes)

    def describe(self, value: Any) -> dict[str, Any] | None:
        kind = type(value)
        if issubclass(kind, self._app):
            return {"state": value.state._state}
        if issubclass(kind, self._request):
            return {
                "app": value.scope.get("app"),
                "state": value.state._state,
                "line": [value.method, value.scope["path"], value.scope["query_string"].decode("latin-1")],
                "headers": _masked_headers(value.headers),
                "parameters": list(map(list, value.path_params.items())),
            }
        is_empty = issubclass(kind, self._tasks) or kind is self._response
        return {"class": f"{kind.__module__}:{kind.__name__}"} if is_empty else None

    def stand_in(self, description: dict[str, Any]) -> Any:
        if "class" in description:
            return pkgutil.resolve_name(description["class"])()
        if "line" not in description:
            (app := self._app()).state._state.update(description["state"])
            return app
        method, path, query = description["line"]
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "query_string": query.encode("latin-1"),
            "headers": [
                (name.encode("latin-1"), text.encode("latin-1")) for name, text in description["headers"]
            ],
            "path_params": dict(description["parameters"]),
        }
        return self._request({**scope, "app": description.get("app"), "state": description["state"]})
