"""Checks the versions of installed libraries against those that an adapter supports."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version

from packaging.requirements import Requirement
from packaging.version import InvalidVersion

from tracebench.errors import BadInput

_parsed = cache(Requirement)


class Unsupported(BadInput):
    """The error for a library whose installed version is too old or too new."""

    def __init__(self, library: str, found: str, requirement: str) -> None:
        super().__init__(f"{library} {found} is installed, and {requirement} is supported")
        self.library = library


@cache
def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def require_versions(requirements: str | tuple[str, ...]) -> None:
    """Raise `Unsupported` for the first library that is installed in another version. An absent one passes."""
    for text in (requirements,) if isinstance(requirements, str) else requirements:
        wanted = _parsed(text)
        if (found := installed_version(wanted.name)) and not _is_within(found, wanted):
            raise Unsupported(wanted.name, found, text)


def _is_within(found: str, wanted: Requirement) -> bool:
    try:
        return wanted.specifier.contains(found, prereleases=True)
    except InvalidVersion:
        return False
