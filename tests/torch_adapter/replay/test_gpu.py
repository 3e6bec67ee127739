"""What a GPU changes. All that a CPU can show is shown on one, and the tests that are marked `cuda` need a card."""

import json
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

import accelerate
import pytest
import torch
from torch import nn

import tracebench
from tests.support import models
from tests.support.cli import assert_exact, assert_uncounted
from tracebench.capture.call_writer import CallWriter
from tracebench_torch import capture, tensors, torch_runtime
from tracebench_torch.replay import hub_kernels, model_builder, nondeterminism
from tracebench_torch.snapshot import Snapshot

CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)


def cards(count):
    skip = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"it needs {count} CUDA devices")
    return lambda test: pytest.mark.cuda(skip(test))


@pytest.mark.parametrize(
    ("layer", "flags", "error", "verdict", "phrase"),
    [
        (nn.Conv1d, {"benchmark": True}, 1e-6, "within_tolerance", "cudnn.benchmark"),
        (nn.Conv1d, {"benchmark": True}, 1.0, "diverged", "cudnn.benchmark"),
        (nn.ConvTranspose1d, {}, 1e-6, "within_tolerance", "transposed convolution"),
        (nn.ConvTranspose1d, {"deterministic": True}, 1e-6, "diverged", "[]"),
        (nn.Conv1d, {}, 1e-6, "diverged", "[]"),
        (lambda *_: nn.Linear(4, 2), {"benchmark": True}, 1e-6, "diverged", "[]"),
    ],
)
def test_only_a_kernel_that_can_change_bits_earns_the_tolerance(
    cli, monkeypatch, layer, flags, error, verdict, phrase
):
    def add(self, context, rows, *rest, real=CallWriter.add_rows):
        rows[0][1]["output"] += error
        return real(self, context, rows, *rest)

    monkeypatch.setattr(CallWriter, "add_rows", add)
    torch.manual_seed(0)
    with monkeypatch.context() as job, capture(model := layer(2, 2, 3)) as watching:
        for name, value in flags.items():
            job.setattr(torch.backends.cudnn, name, value)
        model(torch.rand(1, 2, 4))
    assert cli.json("replay", watching.capsule, code=1)["runtime_differences"] == []
    monkeypatch.setattr(nondeterminism, "DEVICES", ("cpu",))
    found = cli.json("replay", watching.capsule, code=int(verdict == "diverged"))
    assert found["verdict"] == verdict and phrase in str(found["runtime_differences"])


@pytest.mark.parametrize(("dtype", "found"), [(torch.float32, 1), (torch.int64, 0)])
def test_only_sums_of_floats_depend_on_their_order(monkeypatch, dtype, found):
    monkeypatch.setattr(nondeterminism, "DEVICES", ("cpu",))
    values = torch.ones(2, dtype=dtype)
    assert (
        len(nondeterminism.kernels_used_by(lambda: values.clone().index_add_(0, values.long(), values)))
        == found
    )


def test_cudas_variables_are_set_before_it_starts_and_compared_after(monkeypatch):
    facts, model = torch_runtime.facts, nn.Linear(1, 1)
    monkeypatch.setattr(torch_runtime, "facts", lambda model: {**facts(model), "device": "cuda"})
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    recorded = torch_runtime.describe(model)
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":16:8", NVIDIA_TF32_OVERRIDE="0")
    for has_started, differences in (
        (True, ("CUBLAS_WORKSPACE_CONFIG :4096:8 -> :16:8", "NVIDIA_TF32_OVERRIDE None -> 0")),
        (False, ()),
    ):
        monkeypatch.setattr(torch.cuda, "is_initialized", has_started.__bool__)
        torch_runtime.before_cuda_starts(recorded)
        assert torch_runtime.differences(recorded, model) == differences


def test_flash_attentions_version_is_compared(monkeypatch, tmp_path):
    (model := models.llama()).config._attn_implementation = "flash_attention_2"
    with monkeypatch.context() as installed:
        (folder := tmp_path / "flash_attn-2.0.1.dist-info").mkdir()
        (folder / "METADATA").write_text("Name: flash-attn\nVersion: 2.0.1\n")
        installed.syspath_prepend(tmp_path)
        torch_runtime.installed_version.cache_clear()
        recorded = torch_runtime.describe(model)
    torch_runtime.installed_version.cache_clear()
    assert torch_runtime.differences(recorded, model)[0].startswith("flash-attn 2.0.1 -> ")


@pytest.mark.parametrize("build", [models.classifier, lambda: nn.Embedding(200, 2)])
def test_a_compiled_forward_is_recorded_as_compiled(cli, build):
    model = build()
    model.forward = torch.compile(model.forward, backend="eager")
    with capture(model) as watching:
        model(torch.tensor([[3, 4]]))
    assert cli.json("replay", watching.capsule)["runtime_differences"] == ["compiled True -> False"]


@pytest.mark.parametrize(
    "kernel", ["flash_attention_2", "flash_attention_3", "kernels-community/flash-attn2"]
)
def test_a_kernel_that_is_not_installed_is_never_asked_for(monkeypatch, tmp_path, kernel):
    monkeypatch.setattr(hub_kernels, "installed_version", lambda package: None)
    Snapshot(models.llama(), None).write(tmp_path)
    description = {**json.loads((tmp_path / "model.json").read_text()), "kernels": {"": kernel}}
    assert model_builder._build_from_config(description, CARD).config._attn_implementation == "eager"


def test_no_layer_can_fetch_a_kernel_during_a_replay(cli, monkeypatch):
    with capture(model := nn.Linear(1, 1)) as watching:
        model(torch.ones(1))
    fetched, kernels = [], ModuleType("kernels")
    vars(kernels).update(__spec__=ModuleSpec("kernels", None), get_kernel=fetched.append)
    import_module("transformers.integrations.hub_kernels")  # Or it would import the stand-in.
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    monkeypatch.setattr(hub_kernels, "installed_version", lambda package: "1")
    monkeypatch.setattr(nn.Linear, "forward", lambda *_: kernels.get_kernel("someone/code"))
    assert "FileNotFoundError" in cli.json("replay", watching.capsule, code=1)["findings"][0]["reason"]
    assert not fetched and kernels.get_kernel == fetched.append


def test_the_on_device_checksum_makes_no_copy_of_the_weights():
    data = torch.zeros(1 << 22, dtype=torch.uint8)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        list(tensors.device_sums(data))
    assert 0 < max(each.cpu_memory_usage for each in profile.function_events) < len(data) / 20


@pytest.mark.parametrize("part", [..., (slice(None), 0), 0, (slice(2), slice(2))])
@pytest.mark.parametrize("factor", [-1, 2])
def test_the_on_device_checksum_sees_changes_that_could_wrap_around(part, factor):
    def sums():
        return torch.cat(list(tensors.device_sums(weights.view(-1).view(torch.uint8))))

    weights = torch.rand(4093, 64, generator=torch.Generator().manual_seed(0))
    before = sums()
    weights[part] *= factor
    assert not torch.equal(before, sums())


@pytest.mark.parametrize(
    ("precision", "convolutions"), [("high", False), ("medium", True), ("highest", False)]
)
def test_the_older_tf32_flags_can_be_read_during_a_replay_and_after(precision, convolutions):
    def flags():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    before, usual = flags(), torch_runtime.describe(model := nn.Linear(1, 1))
    with torch_runtime.restored(usual, CPU):
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = convolutions
        recorded = torch_runtime.describe(model)
    with torch_runtime.restored(recorded, CPU):
        assert flags() == (precision, convolutions) and torch_runtime.describe(model) == recorded
    assert flags() == before and torch_runtime.describe(model) == usual


def test_no_tensor_is_read_while_a_cuda_graph_is_captured_and_the_call_is_a_gap(watched, cli, monkeypatch):
    read = []
    with watched() as run, torch.no_grad():
        layer, classifier, ids = nn.Embedding(9, 2).eval(), models.classifier(), torch.tensor([[3, 4]])
        layer(ids), classifier(ids)
        with monkeypatch.context() as graph:
            for name in ("is_initialized", "is_current_stream_capturing"):
                graph.setattr(torch.cuda, name, lambda: True)
            graph.setattr("tracebench_torch.calls.Call.add_argument", lambda *given: read.append(given))
            graph.setattr("tracebench_torch.snapshot.fingerprint", read.append)
            layer(ids), classifier(ids)
    assert not read
    assert_uncounted(cli, run, 2)


@pytest.mark.parametrize(
    ("count", "device", "may_split", "expected"),
    [(2, CARD, True, "cuda:1"), (1, CARD, True, "cuda:0"), (2, CARD, False, "cuda:0"), (2, CPU, True, "cpu")],
)
def test_a_split_model_goes_back_to_its_cards_if_they_are_here(
    monkeypatch, count, device, may_split, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    described = {
        "": {"parameters": {"a": {"card": 0}, "b": {"card": 1}}, "buffers": {"c": None}, "tensors": {}}
    }
    assert str(model_builder.placement(described, device, may_split)("cuda:1")) == expected


@cards(1)
def test_a_cuda_graph_still_works_and_is_a_gap(cli):
    model, rows, graph = nn.Linear(4, 2).cuda(), torch.ones(1, 4, device="cuda"), torch.cuda.CUDAGraph()
    with capture(model) as watching, torch.no_grad():
        expected = model(rows)
        with torch.cuda.graph(graph):
            answer = model(rows)
        graph.replay()
    assert torch.allclose(answer, expected)
    assert_uncounted(cli, watching.capsule, 1)


@cards(1)
def test_kernels_that_were_picked_by_speed_never_diverge(cli, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ConvTranspose2d(32, 8, 3)).cuda()
    with capture(model) as watching:
        model(torch.rand(4, 8, 32, 32, device="cuda"))
    assert cli.json("replay", watching.capsule)["covered"] == 4


@cards(1)
def test_a_change_of_weights_on_the_card_is_seen(cli):
    with capture(model := nn.Linear(256, 256).cuda()) as watching:
        for _ in range(2):
            model(torch.ones(1, 256, device="cuda"))
            model.weight.data.neg_()
    assert_exact(cli, watching.capsule, 2)


@cards(2)
def test_a_model_that_is_split_over_two_cards_replays_on_both(cli):
    model = accelerate.dispatch_model(models.llama(), {"model": 0, "lm_head": 1})
    with tracebench.record(raise_errors=True) as rec, capture(model):
        model.generate(**models.padded(device="cuda"), do_sample=True, max_new_tokens=8)
    assert cli.json("replay", rec.capsule, "--strict")["runtime_differences"] == []
    assert (
        "device cuda+cuda -> cuda"
        in cli.json("replay", rec.capsule, "--device", "cuda")["runtime_differences"]
    )
