"""Writes a recorded environment as a PEP 751 lock file."""

import tomllib

import msgspec

from tracebench.environment import uv
from tracebench.environment.distributions import TRACEBENCH
from tracebench.environment.recorded import EnvironmentSpec, pins_of
from tracebench.environment.runtime import minor_version
from tracebench.errors import BadInput, Unreachable
from tracebench.text.safe_text import mask_secrets

_HEADER = "# The wheels are those that the index has today. `tracebench replay --env recorded` checks their files.\n"


def pylock(spec: EnvironmentSpec) -> tuple[str, str | None]:
    """Return the lock file's text, and a warning if uv could not look up the wheels."""
    packages, version = spec.listed(), spec.runtime.python.split()[1]
    flags = ["--no-deps", "--no-header", "--format", "pylock.toml", "--python-version", version]
    locked, failure, index_flags = {}, None, uv.index_flags(needs_trusted_index=False) or []
    try:
        text = uv.run("pip", "compile", *flags, *index_flags, "pins.txt", pins=pins_of(packages))
        locked = {each["name"]: each for each in tomllib.loads(text).get("packages", [])}
    except (Unreachable, BadInput) as error:
        failure = f"the lock file has versions and no wheels, so an installer will refuse it: {error}"
    entries = [
        {
            **locked.get(name, {"name": name}),
            "version": package.version,
            "tool": {TRACEBENCH: package.model_dump(exclude={"version"}, exclude_none=True)},
        }
        for name, package in packages.items()
    ]
    document = {
        "lock-version": "1.0",
        "created-by": TRACEBENCH,
        "requires-python": f"=={minor_version(version)}.*",
        "packages": entries,
    }
    return _HEADER + mask_secrets(msgspec.toml.encode(document).decode()), failure
