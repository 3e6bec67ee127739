import json
import re

import pytest

from benchmarks.live.__main__ import policy_rows
from tests.support.cli import ROOT

RESULTS = ROOT / "results/live"


@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
@pytest.mark.slow
def test_the_live_policies_give_the_checked_in_figures_and_never_claim_what_is_gone(tracker):
    rows = policy_rows(tracker)
    checked_in = json.loads((RESULTS / "results.json").read_text())["policies"]
    assert len(rows) == 30 and rows == [row for row in checked_in if row["tracker"] == rows[0]["tracker"]]
    assert all(row["observed"]["artifact_coverage_pct"] <= row["fetched_pct"] for row in rows)


def test_the_readme_shows_rows_that_were_measured():
    shown = re.findall(r"^\| (?:MLflow|W\\&B) \|.*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert shown and set(shown) <= set((RESULTS / "results.md").read_text().splitlines())
