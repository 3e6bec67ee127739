"""Chooses the environment variables that the user's code may read. A replay gets them, with a placeholder for each secret."""

import os
import re
import sys
from collections.abc import Collection
from typing import Any

from tracebench.process import known_secrets
from tracebench.text.safe_text import MASK

_MACHINE_SPECIFIC = re.compile(
    r"PATH|HOME|USER|LOGNAME|TMPDIR|PWD|(?:PYTHON|LD_|TRACEBENCH_|MLFLOW_|WANDB_|HF_|LANGSMITH_).*|.*_PROXY|.*_TRACING.*"
)
_INDIRECT_CLIENTS = ("openai", "anthropic")  # The clients that other libraries build from the environment.


def variables_for(words: Collection[Any], packages: Collection[str]) -> dict[str, str]:
    """Return the variables that the code's `words` name or that belong to its `packages`, and a mask for each secret one."""
    strings = {each for each in words if isinstance(each, str)}
    fields = {each.upper() for each in strings}
    packages = {*packages, *(sys.modules.keys() & _INDIRECT_CLIENTS)}
    # `langchain_openai` reads the variables of `openai`.
    libraries = (each for package in packages for each in (package, *package.split("_")[1:]))
    prefixes = tuple(f"{each.upper()}_" for each in libraries)
    variables = {}
    for name, value in list(os.environ.items()):
        if known_secrets.is_secret_variable(name, value):
            known_secrets.remember(value)
            variables[name] = MASK
        elif not _MACHINE_SPECIFIC.fullmatch(name.upper()):
            prefix, _, rest = name.partition("_")
            # A settings class reads `APP_TIMEOUT` or `TIMEOUT` into a field called `timeout`.
            is_field = (rest in fields and f"{prefix}_" in fields) or (name in fields and len(name) > 4)
            if name in strings or name.startswith(prefixes) or is_field:
                variables[name] = known_secrets.masked(value)
    return dict(sorted(variables.items()))
