"""Renders an audit for the terminal, on one screen."""

from collections.abc import Iterator

from rich.text import Text

from tracebench.evidence.record import State
from tracebench.report import formats
from tracebench.report.model import Audit, ComponentReport, TrainingReport
from tracebench.report.training import users_sentence
from tracebench.text.safe_text import counted

_COLOURS = {
    State.NOT_APPLICABLE: "dim",
    State.PRESERVED: "green",
    State.STORED: "cyan",
    State.PINNED: "cyan",
    State.REFERENCE: "yellow",
    State.UNKNOWN: "magenta",
}
_MAX_NAMED = 3
_MAX_GAPS = 8
_HORIZON_WIDTHS = (11, 9, 10, 10, 10, 17, 12)


def _component_line(name: str, report: ComponentReport, decisions: int) -> Text:
    line = Text(f"{name:<18}").append(f"{report.state:<15}", _COLOURS.get(report.state, "red"))
    if report.expires and report.expiry_basis:
        line.append(f"until {report.expires} ({report.expiry_basis.split(':')[0]}); ", "yellow")
    if 0 < report.decisions < decisions:
        line.append(f"{report.decisions:,} of {decisions:,}: ")
    return line.append(report.source)


def _horizon_line(cells: tuple[str, ...] | list[str], style: str = "") -> Text:
    padded = (
        cell.ljust(width) if column < 2 else cell.rjust(width)
        for column, (cell, width) in enumerate(zip(cells, _HORIZON_WIDTHS, strict=True))
    )
    return Text("".join(padded), style)


def terminal_lines(audit: Audit, width: int | None) -> Iterator[Text]:
    """Yield the audit's lines. Sources are cut to `width`; fixes are not, so that they can be copied."""
    yield Text(audit.summary, "bold red" if audit.proof and audit.proof.state == "failed" else "bold")
    if replay := formats.replay_sentence(audit):
        yield Text(replay, "bold red" if audit.replay and audit.replay.diverged else "bold")
    yield Text(f"Run {audit.run.name} ({audit.run.tracker} {audit.run.id})", "dim")
    yield from _training_lines(audit.training) if audit.training else _score_lines(audit, width)
    if advice := formats.proof_advice(audit):
        yield Text(advice)
    if gate := audit.gate:
        yield Text(formats.gate_sentence(gate), "green" if gate.passed else "bold red")


def _score_lines(audit: Audit, width: int | None) -> Iterator[Text]:
    yield Text(formats.profile_sentence(audit), "dim")
    yield Text()
    for name, report in audit.components.items():
        line = _component_line(name, report, audit.decisions)
        if width:
            line.truncate(width, overflow="ellipsis")
        yield line
    yield Text()
    yield _horizon_line(formats.HORIZON_HEADER, "bold")
    yield from map(_horizon_line, formats.horizon_rows(audit))
    if audit.has_losses:
        yield Text(f"\n{formats.UNCOUNTED_HEADING}", "bold")
        yield from (Text(f"  {formats.located(each)}", "red") for each in audit.uncounted[:_MAX_GAPS])
    if audit.gaps:
        yield Text(f"\n{formats.GAPS_HEADING}", "bold")
    for gap in audit.gaps[:_MAX_GAPS]:
        yield Text(f"  {formats.gap_sentence(gap, audit)}", "red")
        yield Text(f"    fix: {gap.fix}")
    if unlisted := len(audit.gaps[_MAX_GAPS:]):
        yield Text(f"  and {unlisted:,} more, which the other formats list")
    if audit.fixes:
        yield Text(f"\n{formats.FIXES_HEADING}", "bold")
    for fix in audit.fixes:
        count = len(fix.components)
        components = f"{count} components" if count > _MAX_NAMED else ", ".join(fix.components)
        yield Text(f"{formats.gain_text(fix, audit):>5} ", "green") + Text(f"{components}: {fix.fix}")


def _training_lines(report: TrainingReport) -> Iterator[Text]:
    yield Text()
    for name, each in report.parts().items():
        state = f"{each.state:<11}", _COLOURS.get(each.state, "red")
        yield Text.assemble(f"{name:<13}", state, each.source)
        if each.fix:
            yield Text(f"{'':<13}fix: {each.fix}")
    yield Text(f"\n{users_sentence(report)}")
    for user in report.used_by or ():
        traces = f": {counted(user.traces, 'trace')}" if user.traces else ""
        yield Text(f"  {user.name} ({user.locator}){traces}")
