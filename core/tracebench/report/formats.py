"""The audit as JSON, Markdown and CSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from tracebench.report.model import (
    Audit,
    FixReport,
    GapReport,
    GateReport,
    HorizonReport,
    TrainingReport,
    UncountedReport,
)
from tracebench.report.training import users_sentence
from tracebench.text.safe_text import counted

DISCLAIMER = "An audit checks that the evidence exists. Only a replay shows that it gives the same answer."
FIXES_HEADING = "Fixes, by the share of evidence that each restores"
UNCOUNTED_HEADING = "Why the number of decisions is unknown"
GAPS_HEADING = "Gaps: what the decisions used, and was not recorded"
LASTING_HEADER = ("Item", "Lasts", "State", "Source")
USER_HEADER = ("Used by", "Id", "Traces")
HORIZON_HEADER = ("Horizon", "Basis", "Artifacts", "Controls", "Payloads", "Reconstructable", "Replayable")


def profile_sentence(audit: Audit) -> str:
    name, reason = audit.profile.name + (", strict" if audit.strict else ""), audit.profile.reason
    return f"Profile: {name}. {reason[:1].upper()}{reason[1:]}."


def decision_count(audit: Audit) -> str:
    return counted(audit.decisions, "known decision" if audit.uncounted else "decision")


def replay_sentence(audit: Audit) -> str | None:
    if (replay := audit.replay) is None:
        return None
    decisions = decision_count(audit)
    if replay.diverged:
        return f"Replay: {replay.diverged:,} of {decisions} DIVERGED, and no later replay was exact"
    if replay.problems or not replay.verdict:
        return f"Replay: {replay.problems[0] if replay.problems else 'no verdict is signed by a trusted key'}"
    return f"Replay: {replay.verdict}, on {replay.covered:,} of {decisions}"


def gain_text(fix: FixReport, audit: Audit) -> str:
    return f"+{fix.gain_pct:.0f}%" if fix.gain_pct and not audit.uncounted else ""


def located(gap: GapReport | UncountedReport) -> str:
    return f"{gap.file}:{gap.line}: {gap.what}" if gap.file and gap.line else gap.what


def gap_sentence(gap: GapReport, audit: Audit) -> str:
    return f"{located(gap)} ({gap.decisions:,} of {decision_count(audit)})"


def lasting_cells(report: TrainingReport) -> list[list[str]]:
    answers = {True: "yes", False: "no", None: "unknown"}
    return [[name, answers[each.lasts], each.state, each.source] for name, each in report.parts().items()]


def user_cells(report: TrainingReport) -> list[list[str]]:
    return [
        [each.name, each.locator, f"{each.traces:,}" if each.traces else ""] for each in report.used_by or ()
    ]


def proof_advice(audit: Audit) -> str | None:
    if audit.training:
        return "To record the model's decisions, call tracebench.autolog() in the jobs that use it"
    advice, line = audit.proof and audit.proof.next, "tracebench.autolog()"
    is_among_fixes = advice and line in advice and any(line in each.fix for each in audit.fixes)
    return f"For proof: {advice}" if advice and not is_among_fixes else None


def gate_sentence(gate: GateReport) -> str:
    verdict = "passed" if gate.passed else f"failed: {'; '.join(gate.reasons)}"
    return f"Gate ({gate.level} at {gate.days} days) {verdict}"


def as_json(audit: Audit) -> str:
    return audit.model_dump_json(indent=2) + "\n"


def spreadsheet_cell(value: object) -> object:
    """Escape a cell that starts like a formula, so that a spreadsheet does not run it."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def csv_table(rows: Sequence[Mapping[str, object]]) -> str:
    sheet = io.StringIO()
    cells = (map(spreadsheet_cell, row.values()) for row in rows)
    csv.writer(sheet, lineterminator="\n").writerows([rows[0], *cells])
    return sheet.getvalue()


def as_csv(audit: Audit) -> str:
    """Write one row for each horizon, so that the reports of many runs can be stacked."""
    run = {
        "tracker": audit.run.tracker,
        "run_id": audit.run.id,
        "run_name": audit.run.name,
        "profile": audit.profile.name,
        "decisions": audit.decisions,
    }
    states = {str(name): each.state for name, each in audit.components.items()}
    proof = audit.proof and audit.proof.state
    end = {**states, "proof": proof, "count_known": not audit.uncounted}
    return csv_table([{**run, **horizon_record(each, audit), **end} for each in audit.horizons])


def horizon_record(horizon: HorizonReport, audit: Audit) -> dict[str, object]:
    """Return a horizon's cells in a table of data. Shares of an unknown number are left empty."""
    return {name: None if audit.has_losses and isinstance(value, float) else value for name, value in horizon}


def markdown_text(value: object) -> str:
    escaped = re.sub(r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", str(value or ""))
    return re.sub(r"(?<=www)\.|:(?=//)", r"\\\g<0>", escaped)  # Bare addresses would become links.


def markdown_code(line: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}"


def markdown_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> list[str]:
    header = list(header)
    lines = [header, ["---"] * len(header), *([markdown_text(cell) for cell in row] for row in rows)]
    return [*(f"| {' | '.join(line)} |" for line in lines), ""]


def as_markdown(audit: Audit) -> str:
    lines = [
        f"# Audit of {markdown_text(audit.run.name or audit.run.id)}",
        "",
        f"**{markdown_text(audit.summary)}**",
        "",
        f"Run {markdown_text(audit.run.id)} in {audit.run.tracker}, as of {audit.as_of.date()}. "
        + markdown_text(profile_sentence(audit)),
        "",
    ]
    if replay := replay_sentence(audit):
        lines += [f"**{markdown_text(replay)}.**", ""]
    if audit.gate:
        lines += [f"{markdown_text(gate_sentence(audit.gate))}.", ""]
    lines += _training_lines(audit.training) if audit.training else _scored_lines(audit)
    if advice := proof_advice(audit):
        lines += [markdown_text(advice), ""]
    if audit.notes:
        lines += ["## Notes", "", *(f"- {markdown_text(note)}" for note in audit.notes), ""]
    return "\n".join([*lines, DISCLAIMER, ""])


def _scored_lines(audit: Audit) -> list[str]:
    lines = markdown_table(
        ["Component", "State", "Decisions", "Source", "Expires", "Basis of expiry", "Warning"],
        (
            [name, each.state, each.decisions, each.source, each.expires, each.expiry_basis, each.warning]
            for name, each in audit.components.items()
        ),
    )
    lines += markdown_table(HORIZON_HEADER, horizon_rows(audit))
    if audit.has_losses:
        reasons = (f"- {markdown_text(located(each))}" for each in audit.uncounted)
        lines += [f"## {UNCOUNTED_HEADING}", "", *reasons, ""]
    if audit.gaps:
        items = (
            f"- {markdown_text(gap_sentence(gap, audit))}. Fix: {markdown_code(gap.fix)}"
            for gap in audit.gaps
        )
        lines += [f"## {GAPS_HEADING}", "", *items, ""]
    if audit.fixes:
        lines += [f"## {FIXES_HEADING}", ""]
        for number, fix in enumerate(audit.fixes, 1):
            gain = f" ({text})" if (text := gain_text(fix, audit)) else ""
            lines.append(f"{number}. {', '.join(fix.components)}{gain}: {markdown_code(fix.fix)}")
        lines.append("")
    return lines


def _training_lines(report: TrainingReport) -> list[str]:
    lines = markdown_table(LASTING_HEADER, lasting_cells(report))
    lines += [
        f"For the {name}: {markdown_code(each.fix)}\n" for name, each in report.parts().items() if each.fix
    ]
    lines += [markdown_text(users_sentence(report)), ""]
    return lines + (markdown_table(USER_HEADER, user_cells(report)) if report.used_by else [])


def format_pct(value: float) -> str:
    return f"{value:g}%" if value > 99 or value < 1 else f"{value:.0f}%"


def horizon_rows(audit: Audit) -> list[list[str]]:
    """Return the table of scores. If the number of decisions is unknown, it has counts in place of shares."""
    if not audit.uncounted:
        return list(map(_horizon_cells, audit.horizons))
    return [
        [
            f"{each.days} days",
            each.basis,
            *"???",
            f"{known.reconstructable:,} of ?",
            f"{known.replayable:,} of ?",
        ]
        for each, known in zip(audit.horizons, audit.known, strict=True)
    ]


def _horizon_cells(horizon: HorizonReport) -> list[str]:
    shares = (
        horizon.artifact_coverage_pct,
        horizon.control_coverage_pct,
        horizon.payload_coverage_pct,
        horizon.reconstructable_pct,
        horizon.replay_sufficient_pct,
    )
    return [f"{horizon.days} days", horizon.basis, *map(format_pct, shares)]
