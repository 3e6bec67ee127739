"""Records each value that a decision's own code reads from Flask's `request`, `g`, `session` or `current_app` as a step."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import FunctionType, MethodDescriptorType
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
from tracebench.process import known_secrets
from tracebench.text.safe_text import MASK

_OPERATIONS = ("__getattr__", "__getitem__", "__contains__", "__bool__", "__setattr__", "__setitem__")
_FILTERED_BY_CODE = ("config", "headers", "environ", "cookies")
_LOGIN_HEADERS = ("cookie", "authorization", "proxy-authorization", "http_cookie", "http_authorization")
_NEVER_RECORDED = ("logger", "_get_current_object")


def _response(response: Any) -> dict[str, Any]:
    if response.is_streamed or response.direct_passthrough:
        raise payloads.Unsupported("a streamed response is no answer: make the generator in it the decision")
    parsed = response.get_json(silent=True)  # An app's settings decide how it is laid out.
    body = response.get_data().decode(errors="surrogateescape") if parsed is None else parsed
    return {"status_code": response.status_code, "body": body}


def _fields(form: Any) -> dict[str, Any]:
    return {name: values if len(values) > 1 else values[0] for name, values in form.lists() if values}


def _record_named_keys(tape: Tape, name: str, value: Any, _: object) -> tuple[Any, object]:
    """Headers, cookies and config hold credentials, so record only the keys that appear in the code."""
    kept = {
        key: each for key, each in value.items() if key in tape.code_words or key.lower() in tape.code_words
    }
    for key in [each for each in kept if name == "cookies" or each.lower() in _LOGIN_HEADERS]:
        known_secrets.remember(str(kept[key]).rpartition(" ")[2], is_transient=True)
        kept[key] = MASK
    return value, kept


def _step_request(tape: Tape, name: str, request: object = None) -> StepRequest:
    """A recorded read is optional, since a logging filter may have made it. An unrecorded read is a divergence."""
    return StepRequest(name, request, use="answered" if tape.is_replay else "optional")


def _report_gap(tape: Tape, user: str) -> None:
    tape.gap(f"Flask's app and request, as {user} uses them", blocks=False)


def _needs_app(user: str, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if tape := library_tape():
        _report_gap(tape, user)
    return run(*args, **kwargs)


class FlaskSteps(StepInstrumentor):
    """A replay has a bare app and request, which is enough for `jsonify` and `abort`."""

    versions = "flask>=2.3,<4"

    def patch(self, library: Any) -> None:
        self._structures = structures = import_module("werkzeug.datastructures")
        self._assigned: WeakKeyDictionary[Tape, set[tuple[int, str]]] = WeakKeyDictionary()
        """The attributes that each decision has set itself, such as a connection in `g`. Reading them is not a step."""
        self._proxies = {
            id(library.request): ("request", library.Request),
            id(library.g): ("g", library.Flask.app_ctx_globals_class),
            id(library.session): ("session", library.sessions.SecureCookieSession),
            id(library.current_app): ("current_app", library.Flask),
        }
        set_codec(structures.MultiDict, _fields, lambda _, data: structures.MultiDict(data))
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
                return self._use(tape, proxy, operation, args[0] if args else None, run)
            user = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if user not in ("flask", "werkzeug", "tracebench"):
                _report_gap(tape, user)
            return run()

        return operate

    def _use(self, tape: Tape, proxy: Any, operation: str, key: Any, run: Callable[[], Any]) -> Any:
        assigned = self._assigned.setdefault(tape, set())
        if operation.startswith("__set"):
            assigned.add((id(proxy), str(key)))
        if (id(proxy), str(key)) in assigned or str(key) in _NEVER_RECORDED:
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
        if key not in _FILTERED_BY_CODE:
            return tape.call("step", request, run)
        restore = self._structures.Headers if key == "headers" else dict
        return tape.call(
            "step",
            request,
            run,
            ResultCodec(partial(_record_named_keys, tape, key), lambda kept, _: restore(kept)),
        )
