"""Check whether a requirements, conda or lock file pins every package."""

import re
import tomllib
from collections.abc import Iterator
from functools import lru_cache

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tracebench.discovery.logged_values import text_contents
from tracebench.evidence.record import Content, Evidence, State
from tracebench.text.safe_text import counted, mask_secrets, shorten
from tracebench.text.user_files import decode

SIZE_LIMIT = 16 << 20

_FIXED_URL = re.compile(r"@[0-9a-f]{40}\b|sha256=[0-9a-f]{64}")
_CONDA_PIN = re.compile(r"[\w.:/-]+\s*(?:==\s*\d[\w.+!]*|=\d\w*\.\w+\.[\w.]+|=[\w.+!]+=\w+)(?:=\w+)?")
_INSTALLERS = re.compile(r"(?:pip|setuptools|wheel)\b(?![-_.])")
_PACKAGE = re.compile(r"(?:^|::|/|egg=)([A-Za-z][\w.-]*?)(?:\.git)?(?![\w.-])")
"""A package's name: at the start of a line, after a conda channel, or in a repository's address."""
_INCLUDE_OPTIONS = ("-r", "--requirement", "-e", "--editable")


def read_environment(name: str, data: bytes, source: str) -> Evidence:
    try:
        text = decode(data)
        pins = list(_parse(name, text))
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError, RecursionError):
        return Evidence(State.LOST, f"{source} is malformed")
    if not pins:
        return Evidence(State.MISSING, f"{source} names no package")

    def contents() -> Iterator[Content]:
        return text_contents(name, mask_secrets(text))()

    if unpinned := [line for line, pinned in pins if not pinned]:
        return Evidence(
            State.REFERENCE,
            f"unpinned {shorten(', '.join(unpinned), 50)} in {source}",
            fix=f"pin every requirement with ==, starting with {shorten(unpinned[0], 40)}",
            contents=contents,
        )
    packages = frozenset(canonicalize_name(name) for line, _ in pins for name in _PACKAGE.findall(line))
    source = f"{source}: {counted(len(pins), 'pinned package')}"
    return Evidence(State.STORED, source, packages=packages, contents=contents)


def _parse(name: str, text: str) -> Iterator[tuple[str, bool]]:
    """Return each requirement, and whether it is pinned."""
    if name.endswith(".lock"):
        return _parse_lock(text)
    return _parse_conda(text) if "ml" in name[-3:] else _parse_pip(text)


def _parse_pip(text: str) -> Iterator[tuple[str, bool]]:
    for raw in text.replace("\\\n", " ").splitlines():
        line = re.split(r"(?:^|\s)#|\s--hash", raw)[0].strip()
        if line and (not line.startswith("-") or line.startswith(_INCLUDE_OPTIONS)):
            yield line, _is_pinned(line)


@lru_cache(4096)
def _is_pinned(line: str) -> bool:
    if _FIXED_URL.search(line):
        return True
    try:
        specifiers = Requirement(line).specifier
    except InvalidRequirement:
        return False
    return any(each.operator in ("==", "===") and "*" not in each.version for each in specifiers)


def _parse_conda(text: str) -> Iterator[tuple[str, bool]]:
    for entry in (yaml.safe_load(text) or {}).get("dependencies") or []:
        if isinstance(entry, dict):
            yield from _parse_pip("\n".join(entry.get("pip") or []))
        elif not _INSTALLERS.match(entry):
            yield entry, _CONDA_PIN.fullmatch(entry) is not None


def _parse_lock(text: str) -> Iterator[tuple[str, bool]]:
    for package in tomllib.loads(text).get("package", []):
        yield str(package["name"]), "version" in package
