"""The environment variables that an application's code reads. A replay gets them, with a placeholder for each secret."""

import os
import re
import sys
from collections.abc import Collection
from typing import Any

from tracebench.process import known_secrets
from tracebench.text.safe_text import MASK

_MACHINES = re.compile(
    r"PATH|HOME|USER|LOGNAME|TMPDIR|PWD|(?:PYTHON|LD_|TRACEBENCH_|MLFLOW_|WANDB_|HF_|LANGSMITH_).*|.*_PROXY|.*_TRACING.*"
)
_UNDER_OTHERS = ("openai", "anthropic")
"""The clients that other libraries build from the environment."""


def variables_for(words: Collection[Any], packages: Collection[str]) -> dict[str, str]:
    """The variables that the code names, or that belong to a library that it imports. A secret is only a placeholder."""
    named = {each for each in words if isinstance(each, str)}
    fields = {each.upper() for each in named}
    packages = {*packages, *(sys.modules.keys() & _UNDER_OTHERS)}
    # `langchain_openai` reads the variables of `openai`.
    prefixes = tuple(
        f"{each.upper()}_" for package in packages for each in (package, *package.split("_")[1:])
    )
    found = {}
    for name, value in list(os.environ.items()):
        if known_secrets.is_secret_variable(name, value):
            known_secrets.remember(value)
            found[name] = MASK
        elif not _MACHINES.fullmatch(name.upper()):
            prefix, _, rest = name.partition("_")
            if (
                name in named
                or name.startswith(prefixes)
                or (rest in fields and f"{prefix}_" in fields)
                or (name in fields and len(name) > 4)
            ):
                found[name] = known_secrets.masked(value)
    return dict(sorted(found.items()))
