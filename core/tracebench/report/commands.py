"""Puts a run's name into the commands that its audit suggests. A fleet's report keeps `RUN`, since it groups equal fixes."""

import re
from typing import Any

from pydantic import BaseModel

from tracebench.report.model import Audit

_PLACEHOLDER = re.compile(r"(tracebench [a-z-]+ )RUN\b")


def with_run_named(audit: Audit, arguments: str) -> Audit:
    def named(value: Any) -> Any:
        match value:
            case str() if _PLACEHOLDER.search(value):
                return _PLACEHOLDER.sub(lambda found: found[1] + arguments, value)
            case list():
                return list(map(named, value))
            case dict():
                return {key: named(each) for key, each in value.items()}
            case BaseModel():
                return value.model_copy(update=named(dict(value)))
        return value

    return audit.model_copy(update=named(dict(audit)))
