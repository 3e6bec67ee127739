"""The distributions that a job used: those that it imported and those that they require, with their origins and digests."""

import csv
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tracebench.store.blobs import digest_of
from tracebench.store.objects import is_safe_key
from tracebench.text.safe_text import mask_secrets

OWN = "tracebench"
_PACKAGE = re.compile(r"^([\w/]+)/__init__\.py,", re.MULTILINE)
_MODULE = re.compile(r"^(\w+)(?:\.[\w-]+)?\.(?:py|so|pyd),", re.MULTILINE)
_FOLDER = re.compile(r"^(\w+)/", re.MULTILINE)
_INSTALLERS_OWN = re.compile(
    r"[^/]+\.dist-info/(?:INSTALLER|REQUESTED|RECORD.*|direct_url\.json|uv_\w+\.json)|bin/.*|.*\.pyc"
)
"""What an installer adds or rewrites, and so differs between two installs of one wheel."""


def files_digest(hashes: Mapping[str, str]) -> str:
    """One digest of a wheel's files, given each one's hash as a RECORD spells it."""
    return digest_of("".join(f"{name},{each}\n" for name, each in sorted(hashes.items())).encode())


def without_credentials(url: str) -> str:
    """A token can be in the user, in the query, or in the path."""
    parts = urlsplit(url)
    return mask_secrets(
        parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
    )


class Installed:
    """One installed distribution. Each of its files is read when it is first needed."""

    def __init__(self, name: str, version: str, distribution: Any) -> None:
        self.name, self.version, self._distribution = name, version, distribution
        self.root = Path(distribution.locate_file(""))

    def _text(self, name: str) -> str:
        with suppress(OSError, ValueError):
            return str(self._distribution.read_text(name) or "")
        return ""

    @cached_property
    def modules(self) -> set[str]:
        """The outermost packages and modules that it provides, such as `yaml` or `google.protobuf`."""
        record = self._text("RECORD")
        packages = set(_PACKAGE.findall(record))
        outermost = {each for each in packages if not any(map(packages.__contains__, _folders_above(each)))}
        found = {each.replace("/", ".") for each in outermost} | set(_MODULE.findall(record))
        return found or {*_FOLDER.findall(record), *self._text("top_level.txt").split()} - {
            "bin",
            "__pycache__",
        }

    def files(self) -> dict[str, str]:
        """The files that came from its wheel, each with the hash that its RECORD gives."""
        rows = (row for row in csv.reader(self._text("RECORD").splitlines()) if len(row) > 1)
        return {
            row[0]: row[1] for row in rows if is_safe_key(row[0]) and not _INSTALLERS_OWN.fullmatch(row[0])
        }

    def requires(self, extra: str) -> Iterator[Requirement]:
        """What it requires on this machine, with one extra or none."""
        head = self._text("METADATA").partition("\n\n")[0]
        for line in re.findall(r"^Requires-Dist: *(.+)", head, re.MULTILINE):
            with suppress(InvalidRequirement):
                if (
                    extra or "extra" not in line.partition(";")[2]
                ):  # Parsing is slow, and most lines are for extras.
                    wanted = Requirement(line)
                    if not wanted.marker or wanted.marker.evaluate({"extra": extra}):
                        yield wanted

    @cached_property
    def _direct(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._text("direct_url.json")))
        return {}

    @property
    def is_editable(self) -> bool:
        return bool(self._direct.get("dir_info", {}).get("editable"))

    @cached_property
    def description(self) -> dict[str, Any]:
        """An installer keeps no hash of a wheel from an index, so the digest is of the wheel's files."""
        files, direct = self.files(), self._direct
        return {
            "version": self.version,
            "files_sha256": files_digest(files) if files and all(files.values()) else None,
            "tags": re.findall(r"^Tag: *(\S+)", self._text("WHEEL"), re.MULTILINE),
            "installer": self._text("INSTALLER").strip() or None,
            "origin": without_credentials(direct["url"]) if "url" in direct else None,
            "origin_sha256": direct.get("archive_info", {}).get("hashes", {}).get("sha256"),
            "commit": direct.get("vcs_info", {}).get("commit_id"),
        }


def _folders_above(path: str) -> Iterator[str]:
    while path := os.path.dirname(path):
        yield path


def found_in(path: list[str]) -> dict[str, Installed]:
    found: dict[str, Installed] = {}
    for distribution in distributions(path=path):
        # Parsing the whole of each METADATA takes ten times as long.
        head = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "")[:4096]
        name, version = (re.search(rf"^{field}: *(\S+)", head, re.MULTILINE) for field in ("Name", "Version"))
        if name and version:
            found.setdefault(key := canonicalize_name(name[1]), Installed(key, version[1], distribution))
    return dict(sorted(found.items()))


@cache
def installed() -> dict[str, Installed]:
    return found_in(sys.path)


@cache
def _required(name: str, extra: str) -> list[tuple[str, str]]:
    wanted = installed()[name].requires(extra)
    return [(canonicalize_name(each.name), one) for each in wanted for one in ("", *each.extras)]


def with_requirements(names: Iterable[str]) -> set[str]:
    """These distributions and all that they require, of those that are installed."""
    waiting, seen = [(name, "") for name in names], set()
    while waiting:
        if (each := waiting.pop()) not in seen and each[0] in installed():
            seen.add(each)
            waiting += _required(*each)
    return {name for name, _ in seen}


def in_use() -> tuple[Installed, ...]:
    """An editable install is the user's own code, which is sealed as such. TraceBench is brought by whoever replays."""
    every = installed()
    imported = (name for name, each in every.items() if any(map(sys.modules.__contains__, each.modules)))
    names = sorted(with_requirements([OWN, *imported]) - {OWN})
    return tuple(every[name] for name in names if not every[name].is_editable)
