"""The handling of --subject that `show`, `export` and `replay` share."""

from typing import TYPE_CHECKING, Any

from tracebench.cli.output import tell
from tracebench.errors import BadInput

if TYPE_CHECKING:
    from tracebench.capsule.read.decisions import Query
    from tracebench.capsule.read.subjects import Search


def parse_query(
    target: str | None,
    decision: str | None,
    subject: str | None,
    since: str | None,
    until: str | None,
    dates_need_subject: bool = True,
) -> "Query":
    from tracebench.capsule.read.decisions import Query
    from tracebench.store import instants

    if target is None and subject is None:
        raise BadInput("name a run or a file as TARGET, or a person as --subject")
    if (since or until) and subject is None and dates_need_subject:
        raise BadInput("--since and --until need --subject")
    start, end = (instants.parse(each) if each else None for each in (since, until))
    if start is not None and end is not None and start >= end:
        raise BadInput("--until must be later than --since; it names the first day that is left out")
    return Query(decision, subject, since=start, until=end)


def report_search(search: "Search | None") -> dict[str, Any]:
    """Print the places that were searched or not reached, and return the same as fields for a JSON result."""
    from tracebench.capsule.read.problems import report_problems

    if search is None:
        return {}
    tell("searched", search.summary())
    for note in search.notes():
        tell("note", note)
    for problem in (problems := report_problems(search.problems)):
        tell("not searched", problem.message)
    return {
        "searched": list(dict.fromkeys(search.places)),
        "runs_searched": len(search.runs),
        "decisions_without_subject": search.without_subject,
        "incomplete": list(search.gaps()),
        "problems": [each.model_dump() for each in problems],
    }
