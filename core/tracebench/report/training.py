"""The report on a run that only trained a model: whether the model will last, and which runs used it."""

from tracebench.evidence.record import Component, Evidence, Needs, RunEvidence, State, Users
from tracebench.report.advice import Advisor
from tracebench.report.model import Lasting, TrainingReport, UserReport
from tracebench.scoring.sufficiency import Rules, counts
from tracebench.store.instants import DAY
from tracebench.text.safe_text import counted, one_line

_NO_CODE = Evidence(State.MISSING, "no commit or source file is logged", "run the job from a git checkout")
_MAX_USERS = 100
_RANK = list(State).index


def training_report(
    run: RunEvidence, needs: Needs, days: int, rules: Rules, advisor: Advisor, users: Users | None
) -> TrainingReport:
    """The model may still be making decisions, so the horizon is counted from today."""

    def lasting(component: Component, parts: tuple[Evidence, ...]) -> Lasting:
        failing = [each for each in parts if not counts(component, each, rules.today, days * DAY, rules)]
        worst = max(failing or parts, key=lambda each: _RANK(each.state))
        fix = advisor.fix(component, worst, needs) if failing else None
        lasts = None if worst.state is State.UNKNOWN else not failing
        return Lasting(lasts=lasts, state=worst.state, source=one_line(worst.source), fix=fix and fix.text)

    return TrainingReport(
        days=days,
        model=lasting(Component.MODEL, needs[Component.MODEL]),
        code=lasting(Component.RUNTIME, (run.activity.code or _NO_CODE,)),
        environment=lasting(Component.RUNTIME, needs[Component.RUNTIME]),
        used_by=users
        and [
            UserReport(locator=each.locator, name=one_line(each.name), traces=each.traces)
            for each in users.found[:_MAX_USERS]
        ],
        users=users and len(users.found),
        unseen_uses=users.unseen and one_line(users.unseen) if users else None,
    )


def outlook(report: TrainingReport) -> str:
    """Say in one sentence whether the model, the code and the environment will last."""
    clauses: list[str] = []
    for lasts, verb in ((True, "will last"), (False, "will not"), (None, "could not be checked")):
        if names := [name for name, each in report.parts().items() if each.lasts is lasts]:
            listed = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
            clauses.append(f"its {listed} {verb}{' last' if lasts is False and not clauses else ''}")
    return f"For {counted(report.days, 'more day')}, {'; '.join(clauses)}."


def users_sentence(report: TrainingReport) -> str:
    if report.used_by is None:
        return "The tracker was not searched for uses of the model."
    unseen = f" Uses that the tracker cannot show: {report.unseen_uses}." if report.unseen_uses else ""
    if not report.users:
        return f"No run or trace is known to have used the model.{unseen}"
    runs = counted(report.users, "run")
    return f"The model was used by {runs}, counting each group of traces as one.{unseen}"
