"""A recorded runtime: what it takes to build it again."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints, TypeAdapter, ValidationError

from tracebench.environment.distributions import OWN
from tracebench.store import strict_json, versions
from tracebench.store.blobs import Digest
from tracebench.store.objects import Objects
from tracebench.text.safe_text import one_line

RUNTIME_FILE, HELD_FOLDER = "runtime.json", "packages/"
_Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9-]*$")]
_Version = Annotated[str, StringConstraints(pattern=r"^[0-9A-Za-z][0-9A-Za-z.!+_-]*$")]
"""Names and versions go into an installer's input, so nothing else may pass for one."""


def held_name(package: str) -> str:
    return f"{HELD_FOLDER}{package}.zip"


class Package(BaseModel):
    """One distribution, as it was recorded."""

    version: _Version
    files_sha256: Digest | None = None
    tags: list[str] = []
    origin: str | None = None
    origin_sha256: Digest | None = None


class Runtime(BaseModel):
    """The fields of `runtime.json` that a rebuild needs."""

    format: versions.RUNTIME = Field(alias="schema")
    python: Annotated[str, StringConstraints(pattern=r"^\w+ \d+\.\d+\.[\w+]+$")]
    system: str
    cpu: str
    packages: dict[str, str]
    """All that were installed."""
    used: dict[_Name, Package] | None = None
    """Version 1 does not say which were used, and has no digests."""

    def install(self) -> bytes:
        """The same for every runtime of one Python environment, whatever was imported from it."""
        return strict_json.canonical([self.format, self.python, self.system, self.packages])


@dataclass
class Wanted:
    """What some decisions need of one Python environment."""

    runtime: Runtime
    packages: dict[str, Package] = field(default_factory=dict)
    held: dict[str, tuple[Objects, str]] = field(default_factory=dict)
    """Where each sealed package's blob is, and its digest."""
    libraries: set[str] = field(default_factory=set)
    """For a runtime of version 1: the distributions that its models are known to need."""

    def listed(self) -> dict[str, Package]:
        """The packages that were used, or all that were installed if that is not known."""
        if self.runtime.used is not None:
            return dict(sorted(self.packages.items()))
        pairs = (each for each in self.runtime.packages.items() if each[0] != OWN)
        return {name: package for name, version in pairs if (package := _package(name, version))}

    def requirements(self) -> str:
        runtime = self.runtime
        lines = [f"# {runtime.python} on {runtime.system}, {runtime.cpu}"]
        if OWN in runtime.packages:  # On PyPI that name is another project's.
            lines.append(f"# {OWN} {runtime.packages[OWN]}: install it from its repository")
        for name, package in self.listed().items():
            public, _, build = package.version.partition("+")
            about = filter(
                None, [build and f"the {build} build", package.origin and f"from {package.origin}"]
            )
            lines.append("  # ".join([f"{name}=={public}", *about]))
        return "".join(f"{one_line(line)}\n" for line in lines)


def _package(name: str, version: str) -> Package | None:
    try:
        return _PACKAGES.validate_python({name: {"version": version}})[name]
    except ValidationError:
        return None


_PACKAGES = TypeAdapter(dict[_Name, Package])
