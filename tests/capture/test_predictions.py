import numpy as np
import pandas as pd
import pytest

from tracebench.capsule.format.manifest import Part
from tracebench.capsule.format.rows import from_rows, split
from tracebench.capsule.write.faults import Faults
from tracebench.capture.pins import Pin
from tracebench.capture.predictions import RequestBatch
from tracebench.evidence.record import Component

PIN = Pin(Component.MODEL, Part(state="missing", source="models:/credit/1"))


def wide():
    return np.ones((2, 300))


def labelled():
    return pd.DataFrame({"tokens": [[1], [2]]}, index=["x", "y"])


@pytest.mark.parametrize(
    ("make", "change", "result"),
    [
        (wide, lambda data: data.fill(0), [0, 1]),
        (labelled, lambda data: data["tokens"].iloc[0].clear(), [0, 1]),
        (labelled, lambda data: data.insert(0, "score", 1), 0.5),
    ],
)
def test_a_model_that_changes_its_input_does_not_alter_the_recorded_request(make, change, result):
    data, params = make(), {"stop": ["."]}
    copy = RequestBatch(PIN, [data], {"params": params}, None, keeps_order=False)
    change(data)
    params.clear()
    batch, *_ = copy.to_decisions(result, True, Faults(raise_errors=True))
    requests = batch.requests.rows()
    recorded = requests[0] if np.isscalar(result) else from_rows(requests, split(make()).form)
    assert np.asarray(recorded).tolist() == np.asarray(make()).tolist()
    assert batch.first_detail["kwargs"] == {"params": {"stop": ["."]}}


def test_a_subject_column_that_the_input_lacks_is_warned_of(caplog):
    for column in ("customer", "costumer"):
        assert "will miss them" not in caplog.text
        RequestBatch(PIN, [[{"customer": 81}]], {}, column, False).to_decisions([1], True, Faults(False))
    assert "no column costumer" in caplog.text
