"""Read a run's config as named text values, some of which name artifacts."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

ARTIFACT_NAME = re.compile(r"(?:wandb-artifact://)?((?:[\w.-]+/){0,2}[\w.-]+):([\w.-]+)")
"""The groups are [[entity/]project/]collection, and the alias or version."""


def is_version(selector: str) -> bool:
    """Return whether the text after an artifact's colon is a fixed version, such as v3, and not an alias."""
    return re.fullmatch(r"v\d+", selector) is not None


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)
