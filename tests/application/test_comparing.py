"""`tracebench compare` on whole decisions."""

from pathlib import Path

import numpy as np
import xgboost

LOANS = """
    import os, numpy as np, tracebench, xgboost

    incomes = np.arange(100.0).reshape(-1, 1)
    model = xgboost.XGBClassifier(n_estimators=9).fit(incomes, incomes[:, 0] > 50)

    @tracebench.step
    def offer(income):
        open(os.environ["WORLD"] + "/offers", "a").write("x")

    @tracebench.decision
    def decide(income):
        if is_approved := bool(model.predict_proba([[income]])[0, 1] > 0.5):
            offer(income)
        return is_approved

    for income in (10, 40, 60, 90):
        decide(income)
    tracebench.decision(lambda: "no model")()
"""


def compared(job, least, code):
    incomes = np.arange(100.0).reshape(-1, 1)
    xgboost.XGBClassifier(n_estimators=5).fit(incomes, incomes[:, 0] > least).save_model("other.ubj")
    return job.cli.json("compare", job.run, "--model", "other.ubj", "--trust-code", code=code)


def test_another_model_changes_final_answers_and_a_new_path_is_undetermined(ran):
    job = ran(LOANS)
    ids = [each["id"] for each in job.shown()]
    stricter, laxer = compared(job, 70, code=1), compared(job, 30, code=1)
    assert stricter["changes"] == [{"decision": ids[2], "recorded": True, "new": False}]
    assert (stricter["decisions"], stricter["unchanged"], stricter["undetermined"]) == (5, 3, [])
    assert "calls no local model" in stricter["reasons"][0]["reason"]
    assert [(each["decision"], each["step"]["name"]) for each in laxer["undetermined"]] == [(ids[1], "offer")]
    assert (laxer["changed"], laxer["unchanged"], Path("offers").read_text()) == (0, 3, "xx")
    job.cli("compare", job.run, "--model", "other.ubj").refused(2, "--trust-code")
