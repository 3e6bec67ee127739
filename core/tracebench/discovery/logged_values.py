"""Classify a logged value as the content itself, a pinned name, or a reference whose target can change."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from tracebench.discovery.hugging_face import hub_contents
from tracebench.evidence.record import Component, Content, Evidence, State
from tracebench.text.safe_text import shorten

_UNSET = {"", "none", "null", "nan", "n/a", "unknown", "false", "true", "[]", "{}"}
_HOSTED = re.compile(
    r"(?:^|[/:.])(?:gpt-(?:[3-9]|audio|image)|chatgpt|o[1-9](?:$|-)|claude|gemini|command-|grok-|"
    r"mistral-(?:large|medium|small)|text-(?:davinci|embedding)|deepseek-(?:chat|reasoner)|databricks-)"
    r"|^(?:endpoints|gateway|openai|anthropic|bedrock|azure):/"
)
_DATED = re.compile(r"[-@](?:20\d\d-?[01]\d-?[0-3]\d|[01]\d[0-3]\d|2\d[01]\d|00\d)(?:-preview|-v\d+:\d+)?$")
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")
_ADDRESS = r" at 0x[0-9a-fA-F]+>"
_PANDAS_FOOTER = r"(?:\[\d+ rows x \d+ columns\]|Length: \d+, dtype: \w+)$"
_ABRIDGED = re.compile(rf"{_ADDRESS}[\])]?$|\s\.\.\.,?\s|{_PANDAS_FOOTER}")
_ABRIDGED_PAYLOAD = re.compile(
    rf"<.*{_ADDRESS}$|\[REDACTED\]$|(?:array\(|tensor\()?\[[-+\d\s.,e\[\]]*\s\.\.\.,?\s[-+\d\s\[]"
)
_NOT_INPUTS = ("self", "cls", "context", "client")
_LIST_FILE = re.compile(r"[^\s,]+\.(?:txt|csv|jsonl?|npy|pkl|parquet)|[a-z][\w+.-]*://[^\s,]+")
_REFERENCE_KEY = re.compile(r"_(?:name|path|uri|url|file|dir|id)$")
_REPR_SYNTAX = re.compile(r"[\w.]+(?=\()|\b(?:dtype|name)=[^,)]+")
"""The text that Python prints around ids, as in `array([1, 2], dtype=int32)` and `[np.int64(1)]`."""
_OBJECT_REPR = re.compile(r"[\w.]+\(.*\)|<[^<>]*>", re.DOTALL)
NAME_LIMIT = 250
_COMMIT = re.compile(r"[0-9a-f]{40}")
_DIGEST = re.compile(r"(?:^|@|sha256:)[0-9a-f]{64}$")
_LOCATION = re.compile(r"[a-z][\w+.-]*:/.*|(?:[A-Za-z]:\\|[/~]|\.\.?/).*|.*\.[a-z]{2,5}", re.IGNORECASE)


def is_unset(value: str) -> bool:
    return value.strip().lower() in _UNSET


def text_contents(name: str, text: str) -> Callable[[], Iterator[Content]]:
    def contents() -> Iterator[Content]:
        data = text.encode(errors="backslashreplace")
        yield Content(name, len(data), lambda: io.BytesIO(data))

    return contents


def classify_model_name(
    name: str, source: str, revision: str | None = None, hosted: bool = False
) -> Evidence:
    if hosted or _HOSTED.search(name.lower()):
        if _DATED.search(name):
            return Evidence(State.PINNED, source, name=name, hosted=True)
        fix = "call a dated snapshot of the model, and log the name in the response"
        return Evidence(State.REFERENCE, source, fix, name=name, hosted=True)
    on_hub = _HUB_NAME.fullmatch(name)
    revision = revision or (on_hub["revision"] if on_hub else None)
    contents = hub_contents(on_hub["name"], revision) if on_hub and revision else None
    is_path = name.startswith(("/", ".", "~")) or ":" in name  # A commit cannot pin a path or URI.
    is_pinned = bool(revision and not is_path and _COMMIT.fullmatch(revision)) or bool(_DIGEST.search(name))
    return Evidence(State.PINNED if is_pinned else State.REFERENCE, source, name=name, contents=contents)


def classify(component: Component, value: str, source: str, state: State, name: str = "") -> Evidence:
    """Classify a logged value. `state` is `preserved` if the tracker keeps it write-once, else `stored`."""
    value = value.strip()
    if is_unset(value):
        return Evidence(State.MISSING, f"{source} is '{value}'")
    if _ABRIDGED.search(value) and component is not Component.PROMPT:
        return Evidence(State.LOST, f"{source} holds a repr or a truncated printout, not the value")
    content = Evidence(state, source, contents=text_contents(f"{component}.txt", value))
    reference = Evidence(State.REFERENCE, f"'{shorten(value)}' in {source}", target=value)
    match component:
        case Component.MODEL:
            return classify_model_name(value, reference.source)
        case Component.SEED:
            # Libraries take -1 to mean "pick one".
            is_seed = re.fullmatch(r"\d+(?:\.0)?", value)
            return content if is_seed else Evidence(State.MISSING, f"{reference.source} is not a seed")
        case Component.INDEX | Component.RUNTIME:
            return replace(reference, state=State.PINNED) if _DIGEST.search(value) else reference
        case Component.PROMPT | Component.CONFIG:
            is_text = "\n" in value or (re.search("[{ ]", value) and not _LOCATION.fullmatch(value))
            is_named = _REFERENCE_KEY.search(name) or (value.startswith("<") and " at 0x" in value)
            return content if is_text and not is_named else reference
        case Component.BATCH if _LIST_FILE.fullmatch(value):
            return reference
        case Component.BATCH:
            ids = set(re.findall(r"[^\s,;\[\](){}'\"]+", _REPR_SYNTAX.sub("", value)))
            if not (any(map(str.isdigit, "".join(ids))) or (ids and re.search(r"[\[(,;]", value))):
                return Evidence(State.MISSING, f"{reference.source} is not a list of ids")
            return replace(content, members=len(ids)) if name in ("batch_ids", "batch_members") else content
        case _:
            return content


def is_name_or_repr(text: str) -> bool:
    """Return whether a text is only the name or the repr of a model or an index, and not its content."""
    is_one_short_line = len(text) <= NAME_LIMIT and text.isprintable() and not text.startswith(("[", "{"))
    return is_one_short_line or _OBJECT_REPR.fullmatch(text) is not None


def classify_payload(value: object, source: str) -> Evidence:
    """Classify a logged request or output.

    It may not be the real value: trackers log a repr of what they cannot serialise, and keep media in other
    files.
    """
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, str):
            if _ABRIDGED_PAYLOAD.match(part) or ("\n" in part and re.search(_PANDAS_FOOTER, part[-60:])):
                return Evidence(State.LOST, f"{source} holds a repr or a truncated printout")
            if part.startswith("mlflow-attachment://"):
                return Evidence(
                    State.UNKNOWN, f"{source} refers to a media file, and does not hold its bytes"
                )
        elif isinstance(part, dict):
            if part.get("type") == "image" and "filepath" in part:
                return Evidence(
                    State.UNKNOWN, f"{source} refers to a media file, and does not hold its bytes"
                )
            pending += (
                each for key, each in part.items() if not (key in _NOT_INPUTS and str(each).startswith("<"))
            )
        elif isinstance(part, list) and part and not isinstance(part[0], int | float):
            pending += part
    return Evidence(State.STORED, source)
