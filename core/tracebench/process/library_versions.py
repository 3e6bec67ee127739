"""Checks the versions of installed libraries against those that an adapter supports."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version

from packaging.requirements import Requirement
from packaging.version import InvalidVersion

from tracebench.errors import BadInput

_parse_requirement = cache(Requirement)


class Unsupported(BadInput):
    """A library's installed version is too old or too new."""

    def __init__(self, library: str, installed: str, requirement: str) -> None:
        super().__init__(f"{library} {installed} is installed, and {requirement} is supported")
        self.library, self.requirement = library, requirement


@cache
def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def require_versions(requirements: str | tuple[str, ...]) -> None:
    """Raise `Unsupported` if a library is installed in an unsupported version. A missing library passes."""
    for text in (requirements,) if isinstance(requirements, str) else requirements:
        requirement = _parse_requirement(text)
        if (installed := installed_version(requirement.name)) and not _satisfies(installed, requirement):
            raise Unsupported(requirement.name, installed, text)


def _satisfies(installed: str, requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(installed, prereleases=True)
    except InvalidVersion:
        return False
