"""Reads a recorded `runtime.json` into the list of packages that a rebuild of the environment must install."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, Field, StringConstraints, TypeAdapter, ValidationError

from tracebench.environment.distributions import TRACEBENCH
from tracebench.store import strict_json, versions
from tracebench.store.blobs import Digest
from tracebench.store.objects import Objects
from tracebench.text.safe_text import one_line

RUNTIME_FILE = "runtime.json"
_Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9-]*$")]
_Version = Annotated[str, StringConstraints(pattern=r"^[0-9A-Za-z][0-9A-Za-z.!+_-]*$")]
"""Names and versions go into an installer's input, so these patterns keep options and URLs out."""


def package_file(package: str) -> str:
    """Return the path of a sealed package in the runtime's tree."""
    return f"packages/{package}.zip"


class Package(BaseModel):
    """One distribution, as it was recorded."""

    version: _Version
    files_sha256: Digest | None = None
    tags: list[str] = []
    origin: str | None = None
    origin_sha256: Digest | None = None


def pins_of(packages: Mapping[str, Package]) -> list[str]:
    """Return uv's requirement lines. A wheel that was installed from a file or a URL is fetched from there again."""
    pins = []
    for name, package in packages.items():
        url = urlsplit(package.origin or "")
        link = url.geturl()
        is_file = url.scheme == "file" and os.path.isfile(unquote(url.path))
        exists = is_file or url.scheme in ("http", "https")
        is_wheel = exists and url.path.endswith(".whl") and len(link.split()) == 1
        pins.append(f"{name} @ {link}" if is_wheel and package.files_sha256 else f"{name}=={package.version}")
    return pins


class Runtime(BaseModel):
    """The fields of `runtime.json` that a rebuild needs."""

    format: versions.RUNTIME = Field(alias="schema")
    python: Annotated[str, StringConstraints(pattern=r"^\w+ \d+\.\d+\.[\w+]+$")]
    system: str
    cpu: str
    packages: dict[str, str]  # The version of every installed package.
    used: dict[_Name, Package] | None = None
    """The packages that the job used, with their digests. Version 1 of the format does not have this."""

    def environment_key(self) -> bytes:
        """Return a key that all runtimes of one Python environment share, whichever packages each job imported."""
        return strict_json.canonical([self.format, self.python, self.system, self.packages])


@dataclass
class EnvironmentSpec:
    """The packages that a set of decisions needs from one recorded environment."""

    runtime: Runtime
    packages: dict[str, Package] = field(default_factory=dict)
    sealed_packages: dict[str, tuple[Objects, str]] = field(default_factory=dict)
    """The store and the blob digest of each package that is in the capsule."""
    libraries: set[str] = field(default_factory=set)
    """For a runtime of version 1: the distributions that the models are known to need."""

    def listed(self) -> dict[str, Package]:
        """Return the packages that were used, or all the installed ones if the record does not say."""
        if self.runtime.used is not None:
            return dict(sorted(self.packages.items()))
        pairs = (each for each in self.runtime.packages.items() if each[0] != TRACEBENCH)
        return {name: package for name, version in pairs if (package := _valid_package(name, version))}

    def requirements(self) -> str:
        runtime = self.runtime
        lines = [f"# {runtime.python} on {runtime.system}, {runtime.cpu}"]
        if TRACEBENCH in runtime.packages:  # On PyPI that name is another project's.
            lines.append(f"# {TRACEBENCH} {runtime.packages[TRACEBENCH]}: install it from its repository")
        for name, package in self.listed().items():
            public, _, build = package.version.partition("+")
            notes = [build and f"the {build} build", package.origin and f"from {package.origin}"]
            lines.append("  # ".join([f"{name}=={public}", *filter(None, notes)]))
        return "".join(f"{one_line(line)}\n" for line in lines)


def _valid_package(name: str, version: str) -> Package | None:
    try:
        return _PACKAGES.validate_python({name: {"version": version}})[name]
    except ValidationError:
        return None


_PACKAGES = TypeAdapter(dict[_Name, Package])
