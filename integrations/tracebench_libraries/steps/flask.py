"""Records each value that a decision's own code reads from Flask's `request`, `g`, `session` or `current_app` as a step."""

import inspect
import io
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FrameType, FunctionType, MethodDescriptorType
from typing import Any
from weakref import WeakKeyDictionary

from tracebench.adapter.models import payloads
from tracebench.adapter.steps import (
    Caller,
    ResultCodec,
    StepInstrumentor,
    StepRequest,
    Tape,
    current_tape,
    find_caller,
    library_tape,
    set_codec,
)
from tracebench.text.safe_text import MASK
from tracebench_libraries.steps.web_requests import (
    WatchedReads,
    credentials_in,
    dict_codec,
    form_fields,
    record_whole,
    refilled,
    uploaded_file,
)

_OPERATIONS = (
    *("__getattr__", "__getitem__", "__contains__", "__bool__", "__len__", "__iter__"),
    *("__setattr__", "__setitem__"),
)


def _response(response: Any) -> dict[str, Any]:
    if response.is_streamed or response.direct_passthrough:
        raise payloads.Unsupported("a streamed response is no answer: make the generator in it the decision")
    parsed = response.get_json(silent=True)  # An app's settings decide how it is laid out.
    body = response.get_data().decode(errors="surrogateescape") if parsed is None else parsed
    return {"status_code": response.status_code, "body": body}


def _upload(upload: Any) -> dict[str, Any]:
    about = {"filename": upload.filename, "name": upload.name, "headers": list(upload.headers)}
    return {**about, "stream": uploaded_file(upload.stream)}


def _record_named_keys(tape: Tape, config: Any, _: object) -> tuple[Any, object]:
    """The config holds credentials, so record only the keys that appear in the code."""
    return config, {
        key: each for key, each in config.items() if key in tape.code_words or key.lower() in tape.code_words
    }


def _environ_with(headers: dict[str, str]) -> dict[str, str]:
    """Released records have the headers that the code named. Newer ones have none, but a step for each read."""
    environ = {name.upper().replace("-", "_"): value for name, value in headers.items()}
    return {name if name.startswith("CONTENT_") else f"HTTP_{name}": value for name, value in environ.items()}


def _step_request(tape: Tape, name: str, request: object = None) -> StepRequest:
    """A recorded read is optional, since a logging filter may have made it. An unrecorded read is a divergence."""
    return StepRequest(name, request, use="answered" if tape.is_replay else "optional")


def _report_gap(tape: Tape, user: str) -> None:
    tape.gap(f"Flask's app and request, as {user} uses them", blocks=False)


def _needs_app(user: str, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if tape := library_tape():
        _report_gap(tape, user)
    return run(*args, **kwargs)


class WerkzeugValues(StepInstrumentor):
    """The values in a request. A decision may be given one, and its replay may never import Flask."""

    versions = "werkzeug>=2.3,<4"

    def patch(self, library: Any) -> None:
        def restore_upload(cls: Any, data: dict[str, Any]) -> Any:
            stream, headers = refilled(io.BytesIO(), data["stream"]), library.Headers(data["headers"])
            return cls(stream, data["filename"], data["name"], headers=headers)

        set_codec(
            library.MultiDict,
            lambda form: form_fields(form.items(multi=True)),
            lambda _, data: library.MultiDict(data),
        )
        set_codec(library.FileStorage, _upload, restore_upload)
        set_codec(library.ImmutableList, list, lambda cls, items: cls(items))
        WatchedReads("request.headers", library.EnvironHeaders, credentials_in).patch(self.patches)


class FlaskSteps(StepInstrumentor):
    """A replay has a bare app and request, which is enough for `jsonify` and `abort`."""

    versions = "flask>=2.3,<4"

    def patch(self, library: Any) -> None:
        self._structures = import_module("werkzeug.datastructures")
        self._assigned: WeakKeyDictionary[Tape, set[tuple[int, str]]] = WeakKeyDictionary()
        """The attributes that each decision has set itself, such as a connection in `g`. Reading them is not a step."""
        self._proxies = {
            id(library.request): ("request", library.Request),
            id(library.g): ("g", library.Flask.app_ctx_globals_class),
            id(library.session): ("session", library.sessions.SecureCookieSession),
            id(library.current_app): ("current_app", library.Flask),
        }
        self._request = library.request
        # The request behind the proxy, which `_get_current_object` hands out.
        WatchedReads(
            "request", library.Request, lambda each: credentials_in(each.headers), ["headers"]
        ).patch(self.patches)
        set_codec(import_module("werkzeug.user_agent").UserAgent, str, lambda cls, text: cls(text))
        set_codec(
            library.Response,
            _response,
            lambda _, data: library.make_response(data["body"], data["status_code"]),
        )
        proxies = type(library.request)
        for name in _OPERATIONS:
            self.patches.replace(proxies, name, self._wrap_operation(name, vars(proxies)[name]))
        self.patches.wrap(library.templating, "_render", partial(_needs_app, "a template"))
        self.patches.wrap(library.Flask, "url_for", partial(_needs_app, "url_for"))
        if self.is_replay:
            (app := library.Flask(__name__)).secret_key = MASK
            app.test_request_context().push()

    def _wrap_operation(self, operation: str, lookup: Any) -> Callable[..., Any]:
        def operate(proxy: Any, *args: Any) -> Any:
            def run() -> Any:
                return lookup.__get__(proxy, type(proxy))(*args)

            if (
                (tape := current_tape()) is None
                or tape.is_start_up
                or (who := find_caller()) is Caller.IGNORED
            ):
                return run()
            if who is Caller.USER:
                return self._use(tape, proxy, operation, args[0] if args else None, run, sys._getframe(1))
            user = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if user not in ("flask", "werkzeug", "tracebench"):
                _report_gap(tape, user)
            return run()

        return operate

    def _use(
        self, tape: Tape, proxy: Any, operation: str, key: Any, run: Callable[[], Any], reader: FrameType
    ) -> Any:
        assigned = self._assigned.setdefault(tape, set())
        if operation.startswith("__set"):
            assigned.add((id(proxy), str(key)))
        if (id(proxy), str(key)) in assigned or key == "logger":
            return run()
        label, kind = self._proxies.get(id(proxy), ("context", object))
        if operation != "__getattr__":
            return tape.call(
                "step", partial(_step_request, tape, f"{label}.{operation.strip('_')}", key), run
            )
        request = partial(_step_request, tape, f"{label}.{key}")
        if isinstance(inspect.getattr_static(kind, key, None), FunctionType | MethodDescriptorType):
            return lambda *args, **options: tape.call(
                "step", partial(request, [*args, *filter(None, [options])]), lambda: run()(*args, **options)
            )
        if key == "config":
            return tape.call("step", request, run, ResultCodec(partial(_record_named_keys, tape)))
        if proxy is not self._request:
            return tape.call("step", request, run)
        return tape.call("step", request, run, self._request_codec(tape, key, reader))

    def _request_codec(self, tape: Tape, name: str, reader: FrameType) -> ResultCodec:
        structures = self._structures
        if name == "headers":
            return ResultCodec(
                lambda each, _: (each, {}), lambda kept, _: structures.EnvironHeaders(_environ_with(kept))
            )
        if name not in ("cookies", "environ"):
            return ResultCodec(record_whole)
        codec = dict_codec(tape, name, reader, lambda: credentials_in(self._request.headers))
        return (
            codec._replace(restore=lambda kept, _: structures.MultiDict(kept)) if name == "cookies" else codec
        )
