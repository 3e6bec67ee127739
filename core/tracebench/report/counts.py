"""Reports a run whose number of decisions is unknown. Such a run has counts of its known decisions, and no shares."""

from collections.abc import Mapping, Sequence

from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import CUT_SHORT, Component, Evidence, Gap
from tracebench.report.model import HorizonReport, KnownReport, UncountedCause, UncountedReport
from tracebench.scoring.sufficiency import RECONSTRUCTION, REPLAY, Cohort, Score
from tracebench.text.safe_text import counted, one_line

NO_DECISIONS = UncountedReport(
    cause="no_decisions", what="the run shows no decisions, and may have made any number"
)
_FATES: Mapping[UncountedCause, str] = {
    "unfinished": "lost",
    "unreadable": "lost or unreadable",
    "not_recorded": "not recorded",
}


def uncounted_reports(
    cohorts: Sequence[Cohort], gaps: Mapping[Evidence, CaptureGap]
) -> list[UncountedReport]:
    """List the reasons why a run has more decisions than are known. `gaps` has those that the job sealed."""

    def report(why: Evidence) -> UncountedReport:
        fix = why.fix and one_line(why.fix)
        if gap := gaps.get(why):
            file = gap.file and one_line(gap.file)
            return UncountedReport(
                cause="not_recorded", what=one_line(gap.what), fix=fix, file=file, line=gap.line
            )
        cause: UncountedCause = "unfinished" if why.gap in (*CUT_SHORT, Gap.DROPPED) else "unreadable"
        return UncountedReport(cause=cause, what=one_line(why.source), fix=fix)

    return list(
        dict.fromkeys(report(each.needs[Component.REQUEST][0]) for each in cohorts if each.is_placeholder)
    )


def known_report(days: int, scored: Score) -> KnownReport:
    return KnownReport(
        days=days, replayable=scored.complete(REPLAY), reconstructable=scored.complete(RECONSTRUCTION)
    )


def without_shares(horizon: HorizonReport) -> HorizonReport:
    """Set each share to 0, which is all that is certain of a share of an unknown number."""
    return horizon.model_copy(update={name: 0.0 for name, value in horizon if isinstance(value, float)})


def count_phrase(decisions: int, uncounted: Sequence[UncountedReport]) -> str:
    """Return a run's number of decisions in words, such as "40 known, and an unknown number lost"."""
    if fates := [fate for cause, fate in _FATES.items() if any(each.cause == cause for each in uncounted)]:
        return f"{decisions:,} known, and an unknown number {fates[0]}"
    return "unknown" if uncounted else f"{decisions:,}"


def summary(decisions: int, uncounted: Sequence[UncountedReport], known: KnownReport) -> str:
    """Summarise the farthest horizon of a run whose number of decisions is unknown."""
    if NO_DECISIONS in uncounted:
        return (
            f"At {counted(known.days, 'day')}, the run shows no decisions to replay: their number is unknown."
        )
    sentence = f"Decisions: {count_phrase(decisions, uncounted)}."
    if decisions:
        sentence += f" At {counted(known.days, 'day')}, {known.replayable:,} of the known have the evidence for a replay"
        if known.reconstructable > known.replayable:
            sentence += f", and {known.reconstructable:,} for a reconstruction"
        sentence += "."
    return sentence
