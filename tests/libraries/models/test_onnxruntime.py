from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import tracebench
from tests.support.cli import assert_exact, shares

FEED = {"rows": np.arange(6, dtype="f4").reshape(3, 2) / 7, "scale": np.array(2, "f4")}


def saved(weight=1.0, **options):
    def value(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["rows", "weights"], ["raw"]),
            helper.make_node("Mul", ["raw", "scale"], ["score"]),
            helper.make_node("ReduceSum", ["score"], ["total"], keepdims=0),
        ],
        "scorer",
        [value("rows", [None, 2]), value("scale", [])],
        [value("score", [None, 1]), value("total", [])],
        [numpy_helper.from_array(np.full((2, 1), weight, "f4"), "weights")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, "model.onnx", size_threshold=0, location="weights.bin", **options)
    return "model.onnx"


@pytest.mark.parametrize("is_external", [False, True])
def test_each_row_is_a_decision_of_the_file_as_it_was_read(watched, cli, is_external):
    with watched() as run:
        session = onnxruntime.InferenceSession(saved(save_as_external_data=is_external))
        Path("weights.bin").unlink(missing_ok=True)
        other = onnxruntime.InferenceSession(Path(saved(5.0)).read_bytes())
        [scores] = session.run(["score"], FEED)
        other.run(output_names=["score"], input_feed={**FEED, "rows": FEED["rows"][:1]})
        session.run(None, FEED)  # Its total belongs to no row, so this is one decision.
    decisions = list(tracebench.read_decisions(run))
    assert [each.output for each in decisions[:3]] == [{"score": each} for each in scores.tolist()]
    assert decisions[1].request == {"rows": FEED["rows"][1].tolist()}
    assert_exact(cli, run, 5)


def test_a_model_that_may_not_be_its_file_is_a_gap(watched, cli):
    early = onnxruntime.InferenceSession(saved())
    with watched() as run:
        options, weights = (
            onnxruntime.SessionOptions(),
            onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((2, 1), "f4")),
        )
        options.add_initializer("weights", weights)
        for session in (early, onnxruntime.InferenceSession(saved(), options)):
            session.run(["score"], FEED)
    audit = cli.audit(run)
    assert (audit["decisions"], shares(audit)) == (6, [0] * 3)


def test_a_call_with_bound_buffers_is_a_gap(watched, cli):
    with watched() as run:
        session = onnxruntime.InferenceSession(saved())
        session.run(["score"], FEED)
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(each) for name, each in FEED.items()}
        session.run_with_ort_values(["score"], values)
    assert shares(cli.audit(run)) == [75] * 3
