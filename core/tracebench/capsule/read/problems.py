"""Problems that are found while reading capsules, and how commands report them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from tracebench.errors import Damaged, TraceBenchError, Unreachable
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import one_line


class Problem(NamedTuple):
    """Something in a capsule that is damaged, untrusted or unreachable."""

    kind: Literal["damaged", "untrusted", "unreachable"]
    message: str


def problem_of(error: TraceBenchError | OSError) -> Problem:
    if isinstance(error, OSError):
        file = error.filename2 or error.filename or "a file"
        return Problem("unreachable", f"{file}: {error.strerror or 'it is gone'}")
    return Problem("damaged" if isinstance(error, Damaged) else "unreachable", str(error))


def without_untrusted(problems: Iterable[Problem]) -> list[Problem]:
    """Keep the problems that mean damaged or unreachable data, and not merely an untrusted signer."""
    return [problem for problem in problems if problem.kind != "untrusted"]


def raise_first(problems: Iterable[Problem], prefix: str = "") -> None:
    for kind, message in problems:
        raise (Unreachable if kind == "unreachable" else Damaged)(prefix + message)


Status = Literal["verified", "untrusted", "failed", "unknown"]


class ProblemReport(Document):
    """A `Problem` as it appears in a command's result."""

    kind: str
    message: str


def status_of(problems: Iterable[Problem]) -> Status:
    kinds = {problem.kind for problem in problems}
    if "damaged" in kinds:
        return "failed"
    if "untrusted" in kinds:
        return "untrusted"
    return "unknown" if kinds else "verified"


def report_problems(problems: Iterable[Problem]) -> list[ProblemReport]:
    return [ProblemReport(kind=kind, message=one_line(message)) for kind, message in dict.fromkeys(problems)]


@contextmanager
def collect_errors(problems: list[Problem], prefix: str = "") -> Iterator[None]:
    """Add an error to `problems` and carry on, so that one bad copy does not stop the work on the others."""
    try:
        yield
    except (TraceBenchError, OSError) as error:
        kind, message = problem_of(error)
        problems.append(Problem(kind, prefix + message))
