import csv
import json
import os
from pathlib import Path

import jsonschema
from markdown_it import MarkdownIt

from tests.support.cli import ROOT
from tracebench.report.model import Audit

HOSTILE = "=1+1 | <img src=x> [red]a[/red] [b](c) *d* `e` \x1b[2J\nnext"
SCHEMA = json.loads((ROOT / "docs/audit.schema.json").read_text())


def test_the_published_schema_is_the_models(lab, cli):
    assert Audit.model_json_schema(mode="serialization") == SCHEMA
    jsonschema.validate(cli.audit(lab.run_with(), "--require", "1", code=1), SCHEMA)


def test_a_report_of_version_1_still_opens():
    audit = Audit.model_validate_json((ROOT / "tests/frozen/audit-v1.json").read_text())
    assert (audit.decisions, audit.components["model"].state) == (3, "reference")


def test_the_table_fits_one_screen(lab, cli):
    os.environ["COLUMNS"] = "120"
    lines = cli("audit-run", lab.run_with({"model": "x" * 500})).out.splitlines()
    assert lines[0].startswith("At 365 days") and len(lines) <= 29
    assert max(map(len, lines)) <= 120


def test_users_text_stays_text(lab, cli):
    run = lab.run_with({"model": HOSTILE, "index_uri": "https://ml:hunter2@host/x"}, run_name=HOSTILE)
    table, markdown, sheet = (
        cli("audit-run", run, "--format", each).out for each in ("table", "markdown", "csv")
    )
    assert "[red]a[/red]" in table and "\x1b" not in table and "hunter2" not in table + markdown
    page = MarkdownIt().enable("table").render(markdown)
    assert not any(tag in page for tag in ("<img", "<a ", "<em>", "<code>e"))
    assert "<img" not in (html := cli("audit-run", run, "--format", "html").out) and "&lt;img" in html
    assert page.count("<td>") == 9 * 7 + 3 * 7
    rows = list(csv.DictReader(sheet.splitlines()))
    assert [row["days"] for row in rows] == ["30", "90", "365"] and rows[0]["run_name"].startswith("'=1+1")


def test_output_goes_to_the_file_in_the_format_of_its_suffix(lab, cli):
    run = lab.run_with()
    result = cli("audit-run", "--horizons", "30", "1y", run, "--output", "out/audit.json", "--require", "7")
    assert (result.code, result.out) == (1, "") and "gate failed" in result.err
    assert [each["days"] for each in json.loads(Path("out/audit.json").read_text())["horizons"]] == [
        7,
        30,
        365,
    ]
    cli("audit-run", run, "--output", "out").refused(2, "cannot write out")
