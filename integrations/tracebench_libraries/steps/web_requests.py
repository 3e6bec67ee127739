"""Records what a decision reads from a web framework's request as steps. Starlette and Flask share it.

No list says which attributes are kept: every read is a step, and one whose value cannot be stored is a gap. So is the read
of a login or a cookie, since a replay gets only a mask in its place.
"""

import dis
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType
from typing import Any

from tracebench.adapter.models import payloads
from tracebench.adapter.steps import (
    STEP_LIMIT,
    OpenStep,
    ResultCodec,
    StepRequest,
    Tape,
    current_tape,
    direct_caller,
    keeps_class,
    library_tape,
)
from tracebench.process import known_secrets
from tracebench.process.patches import Patches
from tracebench.text.safe_text import MASK, is_secret

SCOPES = ("scope", "environ")
_LOGIN_HEADERS = ("cookie", "authorization", "proxy-authorization")
_OPERATORS = ("__getitem__", "__contains__", "__iter__", "__len__")
_GO_BETWEENS = (__name__, "collections.abc", "wrapt.wrappers")
_CALLS, _DEFAULTS = ("PRECALL", "CALL"), ("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "BUILD_MAP", "BUILD_LIST")
_ONLY_NAMES = object()
_READ_IN_A_STEP = (
    "read it in a @tracebench.step that returns only what the decision needs, such as the user's id"
)

Pairs = Iterable[tuple[str, Any]]


def is_credential(header: str, value: str) -> bool:
    return header.lower() in _LOGIN_HEADERS or is_secret(header, value)


def credentials_in(headers: Pairs) -> set[str]:
    return {value for name, value in headers if value and is_credential(name, value)}


def form_fields(pairs: Pairs) -> dict[str, Any]:
    """Return a form's values by name. A name that is repeated has a list."""
    fields: dict[str, list[Any]] = {}
    for name, value in pairs:
        fields.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in fields.items()}


def uploaded_file(file: Any) -> dict[str, Any]:
    """Copy a file that the framework has received, and leave it at its position."""
    position = file.tell()
    file.seek(0)
    content = file.read(STEP_LIMIT + 1)
    file.seek(position)
    if len(content) > STEP_LIMIT:
        raise payloads.Unsupported(f"an uploaded file is over the limit of {STEP_LIMIT:,} bytes")
    return {"content": content, "position": position}


def refilled(file: Any, copy: Mapping[str, Any]) -> Any:
    """Undo `uploaded_file`, into an empty file."""
    file.write(copy["content"])
    file.seek(copy["position"])
    return file


def record_whole(value: Any, _: OpenStep) -> tuple[Any, object]:
    """A framework's own kind of list or dict would come back as a plain one, without its methods."""
    if not keeps_class(value):
        raise payloads.Unsupported(f"a {type(value).__name__} cannot be stored")
    return value, value


def _without(tape: Tape, credentials: Collection[str], value: Any) -> Any:
    """Mask these credentials in a header's value, or in a list of headers."""
    if type(value) in (list, tuple):
        return type(value)(_without(tape, credentials, each) for each in value)
    text = value.decode("latin-1") if type(value) is bytes else value
    if type(text) is not str or text not in credentials:
        return value
    known_secrets.remember(text.rpartition(" ")[2], is_transient=True)
    tape.gap("the value of a login, a key or a cookie in the request", _READ_IN_A_STEP, blocks=False)
    return MASK if text is value else MASK.encode()


@lru_cache(1024)
def _key_read(code: CodeType, offset: int) -> object:
    """Return the one key that the code takes from a dict it has just loaded, as in `request.scope["client"]`, or None.

    The job must get the real dict, whose reads cannot be watched, so we look at what the code does next.
    """
    following = [(each.opname, each.argval) for each in dis.get_instructions(code) if each.offset > offset]
    match following[:4]:
        case [("CONTAINS_OP", _), *_]:
            return _ONLY_NAMES
        case [("LOAD_CONST", str(key)), ("BINARY_SUBSCR" | "STORE_SUBSCR", _), *_]:
            return key
        case [("LOAD_METHOD" | "LOAD_ATTR", "get"), ("LOAD_CONST", str(key)), (third, _), (fourth, _)]:
            return key if third in _CALLS or (third in _DEFAULTS and fourth in _CALLS) else None
    return None


def dict_codec(tape: Tape, name: str, reader: FrameType, credentials: Callable[[], set[str]]) -> ResultCodec:
    """For the request's `cookies`, `scope`, `environ` or `session`: record the key that the `reader` takes from it."""

    def record(mapping: Any, _: OpenStep) -> tuple[Any, object]:
        if (key := _key_read(reader.f_code, reader.f_lasti)) is _ONLY_NAMES:
            return mapping, dict.fromkeys(mapping)
        if key is None and name in SCOPES:
            tape.gap(f"the whole of the request's {name}", _READ_IN_A_STEP, blocks=False)
            return mapping, {}
        kept = {each: mapping[each] for each in mapping if key in (None, each)}
        hidden = set(kept.values()) if name == "cookies" else credentials()
        return mapping, {each: _without(tape, hidden, value) for each, value in kept.items()}

    return ResultCodec(record)


class WatchedReads:
    """Makes a step of each attribute, method and operator that a decision uses on the objects of one class.

    The steps are optional, so that a released record, which lacks them, is answered by the replay's stand-in.
    """

    def __init__(
        self, label: str, cls: type, credentials: Callable[[Any], set[str]], others: Collection[str] = ()
    ) -> None:
        """`credentials` lists an object's secret values. `others` are the attributes that are recorded in another way."""
        self._label, self._cls, self._credentials, self._others = label, cls, credentials, others
        self._own_modules = (cls.__module__, "tracebench", "flask.", "werkzeug.")
        self._get: Any = cls.__getattribute__

    def patch(self, patches: Patches) -> None:
        for name in dir(self._cls):
            method = inspect.getattr_static(self._cls, name)
            if type(method) is FunctionType and (self._is_watched(name) or name in _OPERATORS):
                patches.wrap(self._cls, name, partial(self._call, name, inspect.iscoroutinefunction(method)))

        def read(instance: Any, name: str) -> Any:
            is_step = self._is_watched(name) and current_tape() is not None
            return self._read(instance, name) if is_step else self._get(instance, name)

        patches.replace(self._cls, "__getattribute__", read)

    def _is_watched(self, name: str) -> bool:
        return not name.startswith("_") and name not in self._others

    def _reader(self, instance: Any) -> tuple[Tape, FrameType] | None:
        """Return the tape and the frame that reads, unless that is the class's own code or ours, or there is no decision."""
        if hasattr(type(instance), "__setitem__") and not hasattr(self._cls, "__setitem__"):
            return None  # A subclass that can be changed holds the headers of a response.
        if (tape := library_tape()) is None or tape.is_start_up:
            return None
        frame = direct_caller(_GO_BETWEENS)[0]
        module = str(frame.f_globals.get("__name__"))
        return None if module.startswith(self._own_modules) else (tape, frame)

    def _read(self, instance: Any, name: str) -> Any:
        get = partial(self._get, instance, name)
        if (reader := self._reader(instance)) is None:
            return get()
        tape, frame = reader
        if isinstance(method := inspect.getattr_static(type(instance), name, None), FunctionType):
            if method is not inspect.getattr_static(self._cls, name, None):
                tape.gap(f"the method {name} of a subclass of {self._cls.__name__}", blocks=False)
            return get()
        codec = self._codec(tape, instance)
        if name in (*SCOPES, "cookies", "session"):
            codec = dict_codec(tape, name, frame, partial(self._credentials, instance))
        return tape.call("step", partial(StepRequest, f"{self._label}.{name}", use="optional"), get, codec)

    def _call(
        self, name: str, is_async: bool, run: Callable[..., Any], instance: Any, args: Any, kwargs: Any
    ) -> Any:
        if instance is None or (reader := self._reader(instance)) is None:
            return run(*args, **kwargs)
        tape, arguments = reader[0], [*args, *filter(None, [kwargs])]
        request = partial(StepRequest, f"{self._label}.{name.strip('_')}", arguments, use="optional")
        take_step = tape.acall if is_async else tape.call
        return take_step("step", request, partial(run, *args, **kwargs), self._codec(tape, instance))

    def _codec(self, tape: Tape, instance: Any) -> ResultCodec:
        def record(result: Any, step: OpenStep) -> tuple[Any, object]:
            hide = partial(_without, tape, self._credentials(instance))
            if not isinstance(result, Iterator):
                return result, hide(record_whole(result, step)[1])
            items = list(result)  # These are headers or keys, which are all in memory.
            return (each for each in items), {"$iterates": hide(items)}

        def restore(output: Any, _: object) -> Any:
            return (
                (each for each in output["$iterates"])
                if type(output) is dict and "$iterates" in output
                else output
            )

        return ResultCodec(record, restore)
