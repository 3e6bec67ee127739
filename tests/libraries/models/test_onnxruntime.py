from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import tracebench
from tests.support.cli import assert_exact, assert_uncounted, shares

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
    assert_uncounted(cli, run, 3)


def test_a_session_made_from_bytes_replays_with_its_options(watched, cli):
    """By default ONNX Runtime merges two quantisations into one, which rounds differently."""
    nodes = [
        helper.make_node(kind, [f"x{at}", f"scale{at // 2}", "zero"], [f"x{at + 1}"])
        for at, kind in enumerate(["QuantizeLinear", "DequantizeLinear"] * 2)
    ]
    constants = {"scale0": np.array(0.3, "f4"), "scale1": np.array(0.07, "f4"), "zero": np.array(0, "u1")}
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 2])] for name in ("x0", "x4")]
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "rounder", *ends, weights)
    data = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    unmerged, with_folder = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    unmerged.add_session_config_entry("session.disable_double_qdq_remover", "1")
    with_folder.add_session_config_entry("session.model_external_initializers_file_folder_path", ".")
    with watched() as run:
        usual, *others = (
            onnxruntime.InferenceSession(data.SerializeToString(), **each).run(None, {"x0": FEED["rows"]})
            for each in ({}, {"sess_options": unmerged}, {"disabled_optimizers": ["DoubleQDQPairsRemover"]})
        )
        external = Path(saved(save_as_external_data=True)).read_bytes()
        onnxruntime.InferenceSession(external, with_folder).run(["score"], FEED)
    assert not any(np.array_equal(usual, each) for each in others)
    assert_exact(cli, run, 12)
