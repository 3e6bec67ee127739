"""The audit as one page that fetches nothing and runs no script, as MLflow's artifact viewer needs."""

from collections.abc import Iterable
from html import escape

from tracebench.report.formats import DISCLAIMER, HORIZON_HEADER, horizon_cells, replay_sentence
from tracebench.report.model import Audit

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 62rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.35rem } h2 { font-size: 1.05rem; margin-top: 1.6rem }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem .3rem 0; border-bottom: 1px solid #8884 }
th, td:not(:last-child) { white-space: nowrap } td:last-child { min-width: 6rem }
.quiet { opacity: .7 } .state { font-weight: 600; color: #d0452f }
.preserved { color: #1b8f62 } .stored, .pinned { color: #2b83c2 } .reference, .unknown { color: #b87a00 }
.not_applicable { color: #888; font-weight: 400 }
"""


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Cells are markup."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _list(title: str, tag: str, items: list[str]) -> str:
    return f"<h2>{title}</h2><{tag}>{''.join(f'<li>{item}</li>' for item in items)}</{tag}>" if items else ""


def as_html(audit: Audit) -> str:
    verdicts = [replay_sentence(audit)]
    if gate := audit.gate:
        verdicts.append(f"Gate ({gate.level} at {gate.days} days): {'; '.join(gate.reasons) or 'passed'}")
    components = (
        [
            name,
            f'<span class="state {each.state}">{each.state}</span>',
            str(each.expires or ""),
            escape(each.source)
            + "".join(
                f'<div class="quiet">{escape(more)}</div>'
                for more in (each.expiry_basis, each.warning)
                if more
            ),
        ]
        for name, each in audit.components.items()
    )
    fixes = [
        f"{', '.join(fix.components)} (+{fix.gain_pct:.0f}%): <code>{escape(fix.fix)}</code>"
        for fix in audit.fixes
    ]
    about = (
        f"Run {audit.run.name} ({audit.run.tracker} {audit.run.id}), as of {audit.as_of.date()}. "
        f"Profile {audit.profile.name}{', strict' if audit.strict else ''}: {audit.profile.reason}."
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>Audit of {escape(audit.run.name)}</title><style>{_STYLE}</style>",
        f"<h1>{escape(audit.summary)}</h1>",
        *(f"<p><strong>{escape(verdict)}</strong></p>" for verdict in verdicts if verdict),
        f'<p class="quiet">{escape(about)}</p>',
        _table(["Component", "State", "Expires", "Source"], components),
        "<h2>Horizons</h2>",
        _table(HORIZON_HEADER, map(horizon_cells, audit.horizons)),
        _list("Fixes, by gain", "ol", fixes),
        _list("Notes", "ul", [escape(note) for note in audit.notes]),
        f'<p class="quiet">{DISCLAIMER}</p></html>\n',
    ]
    return "\n".join(parts)
