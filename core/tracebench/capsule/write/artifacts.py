"""Stores the files or text given to `Recorder.artifact`, and describes them as a part of a component."""

import json
import logging
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from tracebench.capsule.format import payloads
from tracebench.capsule.format.manifest import Part
from tracebench.discovery import logged_values
from tracebench.discovery.logged_files import ReadFile, why_incomplete
from tracebench.errors import BadInput
from tracebench.evidence.record import Component, State
from tracebench.store.ingest import Ingest
from tracebench.store.objects import checked_key
from tracebench.text.safe_text import counted, mask_secrets, one_line, shorten, without_secrets

_log = logging.getLogger("tracebench")
_IGNORED_FILES = (".git", "__pycache__", ".DS_Store")
_CREDENTIAL_FILES = (".env", ".env.*", ".netrc", ".pypirc", ".git-credentials", ".aws")
_SSH_FILES = (".ssh", "id_rsa", "id_ed25519")
_CONFIG_LIMIT = 64 << 20
_DESCRIPTION_LIMIT = 1 << 20
_NEED_BYTES = (Component.MODEL, Component.INDEX)


def list_files(path: Path) -> dict[str, Path]:
    """List the files under a path. Links are followed, since the Hugging Face cache is made of them."""
    if path.is_file():
        return {checked_key(path.name): path}
    if not path.is_dir():
        raise BadInput(f"{path} is not a file or a folder; for text, pass text=")
    files: dict[str, Path] = {}

    def visit(folder: Path, ancestors: tuple[Path, ...]) -> None:
        for entry in sorted(folder.iterdir()):
            if any(fnmatch(entry.name, pattern) for pattern in _CREDENTIAL_FILES + _SSH_FILES):
                _log.warning("left out %s: it may hold secrets", one_line(str(entry)))
            elif entry.name in _IGNORED_FILES:
                continue
            elif entry.is_file():
                files[checked_key(entry.relative_to(path).as_posix())] = entry
            elif not entry.is_dir():
                raise BadInput(f"{entry} is a broken link, or not a regular file")
            elif entry.resolve() not in ancestors:
                visit(entry, (*ancestors, entry.resolve()))

    visit(path, (path.resolve(),))
    if not files:
        raise BadInput(f"{path} holds no files")
    return files


def _mask_config(data: bytes) -> bytes:
    return mask_secrets(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _lost_part(component: Component, sizes: dict[str, int], read: ReadFile, source: str) -> Part | None:
    """Return a `lost` part for a model or an index that is empty, incomplete or only a pointer."""
    if component not in _NEED_BYTES or not (why := why_incomplete(sizes, read, source)):
        return None
    _log.warning("the %s is not kept: %s", component, one_line(why.source))
    return Part(state=State.LOST, source=one_line(why.source))


def store_files(component: Component, path: Path, files: dict[str, Path], ingest: Ingest) -> Part:
    source = f"{os.path.basename(os.path.abspath(path))} ({counted(len(files), 'file')})"
    sizes = {name: file.stat().st_size for name, file in files.items()}
    if lost := _lost_part(component, sizes, lambda name, _: files[name].read_bytes(), source):
        return lost
    masked = {}
    for name, file in files.items() if component is Component.CONFIG else ():
        data = file.read_bytes() if sizes[name] <= _CONFIG_LIMIT else b""
        if b"\0" not in data and (clean := _mask_config(data)) != data:
            masked[name] = ingest.data(clean)
    blobs = ingest.files({name: file for name, file in files.items() if name not in masked}) | masked
    warning = "secrets in it were masked" if masked else None
    if component is Component.CONFIG and any(blob.size > _CONFIG_LIMIT for blob in blobs.values()):
        warning = f"secrets were not masked in a config file of over {_CONFIG_LIMIT:,} bytes"
        _log.warning("%s: %s", one_line(str(path)), warning)
    return Part(state=State.PRESERVED, source=source, tree=ingest.tree(blobs), warning=warning)


def as_file(component: Component, text: object) -> tuple[str, bytes]:
    """Return a file name and the bytes for an artifact that was given as `text=`."""
    if isinstance(text, str | bytes) and not text and component is Component.MODEL:
        raise BadInput("the model is empty")
    if isinstance(text, bytes):
        return f"{component}.bin", text
    if isinstance(text, str):
        return f"{component}.txt", text.encode(errors="surrogatepass")
    plain = payloads.plain(payloads.decode(payloads.encode(text)))
    return f"{component}.json", json.dumps(plain, indent=1).encode()


def _bare_name(data: bytes) -> str | None:
    """Return the name if the text only names a model or an index, since a name does not preserve the bytes."""
    if len(data) > _DESCRIPTION_LIMIT:
        return None
    try:
        text = data.decode().strip()
    except UnicodeDecodeError:
        return None
    if len(data) <= logged_values.NAME_LIMIT and text.startswith("{"):
        with suppress(ValueError):
            return next((each for each in json.loads(text).values() if isinstance(each, str)), None)
    return text if logged_values.is_name_or_repr(text) else None


def store_text(component: Component, file: str, data: bytes, ingest: Ingest) -> Part:
    sizes = {file: 0 if data.isspace() else len(data)}
    if lost := _lost_part(component, sizes, lambda *_: data, "the text given"):
        return lost
    if component in _NEED_BYTES and (name := _bare_name(data)):
        named = logged_values.classify(component, mask_secrets(name), "the recording", State.PRESERVED)
        name = shorten(mask_secrets(name), logged_values.NAME_LIMIT)
        return Part(state=named.state, source=named.source, name=name, hosted=named.hosted)
    clean = data
    if component is Component.CONFIG and file.endswith(".json"):
        clean = json.dumps(without_secrets(json.loads(data)), indent=1).encode()
    elif component is Component.CONFIG and b"\0" not in data:
        clean = _mask_config(data)
    warning = "secrets in it were masked" if clean != data else None
    tree = ingest.tree({file: ingest.data(clean)})
    source = f"{counted(len(clean), 'byte')} of text"
    return Part(state=State.PRESERVED, source=source, tree=tree, warning=warning)
