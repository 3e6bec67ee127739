"""The result of `tracebench erase`, as lines for a terminal."""

from collections.abc import Iterator, Sequence

from tracebench.capsule.maintain.erasure import Erasure
from tracebench.report.capsules import problem_lines
from tracebench.text.safe_text import counted

_LISTED = 10


def _first_ids(ids: Sequence[str]) -> str:
    return ", ".join(ids[:_LISTED]) + (f" and {len(ids) - _LISTED:,} more" if len(ids) > _LISTED else "")


def erasure_lines(result: Erasure) -> Iterator[str]:
    total = counted(sum(len(run.decisions) for run in result.runs), "decision")
    verb = "Would erase" if result.dry_run else "Erased"
    partly = ", but NOT everywhere" if result.problems and not result.dry_run else ""
    yield f"{verb} the payloads of {total}{partly}; {counted(result.runs_searched, 'run')} searched"
    yield from (f"  searched {tracker}" for tracker in result.trackers_searched)
    for run in result.runs:
        yield f"{run.run}: {_first_ids(run.decisions)}"
        yield from (f"  in {place}" for place in run.places)
        if run.within_requests:
            yield f"  made during a traced request: {_first_ids(run.within_requests)}"
        if run.about_several:
            yield f"  about several people, and erased for all of them: {_first_ids(run.about_several)}"
        if run.batch_partners:
            yield f"  in the same batch, and now replayed without the erased rows: {_first_ids(run.batch_partners)}"
    if result.keys_without_capsule:
        keys = counted(result.keys_without_capsule, "more decision")
        yield f"{'Would destroy' if result.dry_run else 'Destroyed'} the keys of {keys}, in capsules that were not found"
    if result.left_over:
        left = counted(result.left_over, "decision")
        yield f"{verb} leftover copies of {left} that an earlier erasure named{partly}"
    hint = ", which only --decision can erase" if result.decisions_without_subject else ""
    yield f"Found {counted(result.decisions_without_subject, 'decision')} with no subject{hint}"
    problems = {problem.message for problem in result.problems}
    yield from (f"not reached: {copy}" for copy in result.other_copies if copy not in problems)
    yield from problem_lines(result.problems, result.notes)
