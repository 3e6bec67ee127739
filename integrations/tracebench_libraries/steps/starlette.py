"""Records the requests and responses of a Starlette or FastAPI endpoint that is a decision."""

import pkgutil
from importlib import import_module
from typing import Any

from tracebench.adapter.models import payloads
from tracebench.adapter.steps import StepInstrumentor, StepRequest, set_codec, step_wrapper
from tracebench.text.safe_text import is_secret

_PRIVATE_HEADERS = ("cookie", "authorization", "proxy-authorization")


def _response(response: Any) -> dict[str, Any]:
    if not hasattr(response, "body"):
        raise payloads.Unsupported("a streamed response is no answer: make the generator in it the decision")
    return {
        "status_code": response.status_code,
        "body": bytes(response.body).decode(errors="surrogateescape"),
    }


class StarletteSteps(StepInstrumentor):
    """Of an app, only its `state` is recorded. Its routes and middleware are not part of a decision."""

    versions = "starlette>=0.27,<2"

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

    def describe(self, value: Any) -> dict[str, Any] | None:
        kind = type(value)
        if issubclass(kind, self._app):
            return {"state": value.state._state}
        if issubclass(kind, self._request):
            headers = ((name, text) for name, text in value.headers.items() if name not in _PRIVATE_HEADERS)
            return {
                "app": value.scope.get("app"),
                "state": value.state._state,
                "line": [value.method, value.scope["path"], value.scope["query_string"].decode("latin-1")],
                "headers": [[name, text] for name, text in headers if not is_secret(name, text)],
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
