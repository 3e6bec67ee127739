"""Lists the installed packages, and those that a job used, with their origins and the digests of their files."""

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

TRACEBENCH = "tracebench"
_PACKAGE = re.compile(r"^([\w/]+)/__init__\.py,", re.MULTILINE)
_MODULE = re.compile(r"^(\w+)(?:\.[\w-]+)?\.(?:py|so|pyd),", re.MULTILINE)
_FOLDER = re.compile(r"^(\w+)/", re.MULTILINE)
_BY_INSTALLER = re.compile(
    r"[^/]+\.dist-info/(?:INSTALLER|REQUESTED|RECORD.*|direct_url\.json|uv_\w+\.json)|bin/.*|.*\.pyc"
)
"""The files that an installer adds or rewrites, which differ between two installs of one wheel."""


def files_digest(hashes: Mapping[str, str]) -> str:
    """Combine the hashes that a wheel's RECORD gives for its files into one digest."""
    return digest_of("".join(f"{name},{each}\n" for name, each in sorted(hashes.items())).encode())


def without_credentials(url: str) -> str:
    """Drop a URL's login and query, and mask any token in its path."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    return mask_secrets(parts._replace(netloc=host, query="", fragment="").geturl())


class InstalledPackage:
    """One installed distribution. Each metadata file is read when it is first needed."""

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
        outermost = {each for each in packages if packages.isdisjoint(_folders_above(each))}
        modules = {each.replace("/", ".") for each in outermost} | set(_MODULE.findall(record))
        if modules:
            return modules
        return {*_FOLDER.findall(record), *self._text("top_level.txt").split()} - {"bin", "__pycache__"}

    def files(self) -> dict[str, str]:
        """Return the files that came from the wheel, each with its hash from RECORD."""
        rows = (row for row in csv.reader(self._text("RECORD").splitlines()) if len(row) > 1)
        return {row[0]: row[1] for row in rows if is_safe_key(row[0]) and not _BY_INSTALLER.fullmatch(row[0])}

    def requires(self, extra: str) -> Iterator[Requirement]:
        """Yield the requirements that apply on this machine. `extra` may be empty."""
        head = self._text("METADATA").partition("\n\n")[0]
        for line in re.findall(r"^Requires-Dist: *(.+)", head, re.MULTILINE):
            # Parsing is slow, and most lines are for extras.
            if extra or "extra" not in line.partition(";")[2]:
                with suppress(InvalidRequirement):
                    requirement = Requirement(line)
                    if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                        yield requirement

    @cached_property
    def _direct_url(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._text("direct_url.json")))
        return {}

    @property
    def is_editable(self) -> bool:
        return bool(self._direct_url.get("dir_info", {}).get("editable"))

    @cached_property
    def description(self) -> dict[str, Any]:
        """An installer keeps no hash of a wheel from an index, so the digest is of the wheel's files."""
        files, direct = self.files(), self._direct_url
        return {
            "version": self.version,
            "modules": sorted(self.modules),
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


def find_packages(path: list[str]) -> dict[str, InstalledPackage]:
    packages: dict[str, InstalledPackage] = {}
    for distribution in distributions(path=path):
        # Parsing the whole of each METADATA takes ten times as long.
        head = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "")[:4096]
        name, version = (re.search(rf"^{field}: *(\S+)", head, re.MULTILINE) for field in ("Name", "Version"))
        if name and version:
            key = canonicalize_name(name[1])
            packages.setdefault(key, InstalledPackage(key, version[1], distribution))
    return dict(sorted(packages.items()))


@cache
def installed() -> dict[str, InstalledPackage]:
    return find_packages(sys.path)


@cache
def _required(name: str, extra: str) -> list[tuple[str, str]]:
    """Return a package's direct requirements, as pairs of a name and an extra."""
    requirements = installed()[name].requires(extra)
    return [(canonicalize_name(each.name), one) for each in requirements for one in ("", *each.extras)]


def with_requirements(names: Iterable[str]) -> set[str]:
    """Return these packages and their direct and indirect requirements, leaving out any that is not installed."""
    waiting, visited = [(name, "") for name in names], set()
    while waiting:
        if (each := waiting.pop()) not in visited and each[0] in installed():
            visited.add(each)
            waiting += _required(*each)
    return {name for name, _ in visited}


def packages_in_use() -> tuple[InstalledPackage, ...]:
    """Return the imported packages and their requirements.

    An editable install is left out, since it is stored as the user's own code. So is TraceBench, which a replay has.
    """
    packages = installed()
    imported = (name for name, each in packages.items() if any(map(sys.modules.__contains__, each.modules)))
    names = sorted(with_requirements([TRACEBENCH, *imported]) - {TRACEBENCH})
    return tuple(packages[name] for name in names if not packages[name].is_editable)
