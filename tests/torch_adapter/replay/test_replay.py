import base64
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tracebench
from tests.support import models
from tests.support.cli import ROOT
from tests.support.recordings import files_holding, flip, home, recorded
from tracebench_torch import capture, torch_runtime
from tracebench_torch.replay import judge

pytestmark = pytest.mark.slow

SAMPLED = {"do_sample": True, "max_new_tokens": 8, "temperature": 0.8}
GREEDY = {"max_new_tokens": 8}
WITH_SCORES = {**GREEDY, "output_scores": True, "return_dict_in_generate": True}


def generated(options, build=models.gpt2, calls=1, device="cpu"):
    model = build().to(device)
    with capture(model, models.tokenizer()) as watching:
        watching.subjects(["ann", "bob", "cy"])
        for _ in range(calls):
            model.generate(**models.padded(device=device), **options)
    return watching.capsule


@pytest.fixture
def lie(monkeypatch):
    """Makes the recorder sign something other than what happened."""

    def install(change):
        from tracebench.capture.call_writer import CallWriter

        real = CallWriter.add_rows
        monkeypatch.setattr(
            CallWriter,
            "add_rows",
            lambda self, *arguments: change(*arguments[1::2]) or real(self, *arguments),
        )

    return install


def false_token(rows, details):
    rows[1][1]["tokens"][0][3] = (rows[1][1]["tokens"][0][3] + 1) % 200


def other_seed(rows, details):
    details[0]["rng"]["cpu"] = torch.Generator().manual_seed(99).get_state().numpy().tobytes()


def other_prompt(rows, details):
    rows[1][0]["input_ids"] = rows[1][0]["input_ids"].roll(1) * 0 + 77


def cut_short(rows, details):
    for _, output, _ in rows:
        output["tokens"][0].pop()


@pytest.fixture
def elsewhere(monkeypatch):
    """Recordings made from here on claim another version of torch."""
    real = torch_runtime.describe
    monkeypatch.setattr(
        torch_runtime,
        "describe",
        lambda model: {**real(model), "facts": {**torch_runtime.facts(model), "torch": "2.12.0"}},
    )


@pytest.mark.parametrize("options", [GREEDY, SAMPLED])
def test_one_false_token_diverges_and_is_explained(cli, lie, options):
    lie(false_token)
    capsule = generated(options)
    found = cli.json("replay", capsule, "--attach", code=1)
    [finding] = found["findings"]
    assert (found["verdict"], found["counts"], finding["position"]) == (
        "diverged",
        {"exact": 2, "diverged": 1},
        3,
    )
    assert finding["margin"] > 0 and finding["recorded"] != finding["replayed"]
    attached = (
        cli("export", capsule, "--output", "out.tar"),
        next(capsule.path.glob("verdicts/*")).read_text(),
    )
    assert finding["recorded"] not in base64.b64decode(json.loads(attached[1])["payload"]).decode()
    assert cli("verify", "out.tar").code == 0


def test_a_false_text_diverges(cli, lie):
    lie(lambda rows, details: rows[0][1].update(text=["approved"]))
    for flags in ([], ["--dtype", "float16"]):
        assert "text" in cli.json("replay", generated(GREEDY), *flags, code=1)["findings"][0]["reason"]


def test_a_capsule_cannot_name_code_for_generate_to_run(cli, lie):
    lie(lambda rows, details: details[0]["options"].update(custom_generate=".", trust_remote_code=True))
    assert "could run code" in cli.json("replay", generated(GREEDY), code=1)["findings"][0]["reason"]


def test_scores_that_the_caller_got_must_be_equal_too(cli, lie):
    assert cli.json("replay", generated(WITH_SCORES))["verdict"] == "exact"
    assert cli.json("replay", generated(WITH_SCORES), "--dtype", "float16")["verdict"] == "within_tolerance"
    lie(lambda rows, details: details[0].update(numbers=b"other"))
    assert "scores" in cli.json("replay", generated(WITH_SCORES), code=1)["findings"][0]["reason"]


def test_a_lone_score_may_not_cross_its_threshold(cli, lie, elsewhere):
    lie(lambda rows, details: rows[0][1].update(output=torch.tensor([[0.50001]])))
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Sigmoid())
    with capture(model) as watching:
        model(torch.zeros(1, 1))
    assert cli.json("replay", watching.capsule, code=1)["verdict"] == "diverged"


@pytest.mark.parametrize("build", [models.gpt2, models.llama, models.t5])
@pytest.mark.parametrize(
    "options",
    [
        GREEDY,
        SAMPLED,
        {**SAMPLED, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.3, "eos_token_id": list(range(1, 30))},
    ],
)
def test_one_pass_finds_no_shortfall_in_honest_tokens(cli, elsewhere, monkeypatch, build, options):
    capsule = generated(options, build)
    monkeypatch.setattr(judge, "_first_difference", lambda *arguments: (0, 1))
    found = cli.json("replay", capsule)
    assert found["counts"] == {"within_tolerance": 3} and "NOT checked" not in str(found["notes"])
    assert cli("replay", capsule, "--strict").code == 1


@pytest.mark.parametrize("top_k", [0, 3])
def test_one_pass_gives_the_same_a_row_at_a_time(cli, elsewhere, monkeypatch, top_k):
    capsule = generated({**SAMPLED, "top_k": top_k})
    monkeypatch.setattr(judge, "_first_difference", lambda *arguments: (0, 1))
    monkeypatch.setattr("tracebench_torch.replay.one_pass._SCORES_AT_ONCE", 1600)
    assert cli.json("replay", capsule)["counts"] == {"within_tolerance": 3}


@pytest.mark.parametrize("fault", [false_token, other_seed, other_prompt, cut_short])
def test_one_pass_tells_a_lie_from_rounding(cli, elsewhere, lie, fault):
    lie(fault)
    found = cli.json("replay", generated(SAMPLED), code=1)
    assert found["verdict"] == "diverged" and found["runtime_differences"][0].startswith("torch 2.12.0 -> ")


def test_across_dtypes_rounding_is_within_tolerance_and_its_error_rates_are_stated(cli):
    found = cli.json("replay", generated({**SAMPLED, "max_new_tokens": 40}, calls=3), "--dtype", "bfloat16")
    assert found["verdict"] == "within_tolerance" and found["runtime_differences"] == [
        "dtype float32 -> bfloat16"
    ]
    no_proof, rates, *_ = found["notes"]
    assert "does not count as proof" in no_proof and "bfloat16 rounding" in rates and "error rates" in rates


def test_a_change_too_small_for_any_one_tokens_bound_diverges_in_bfloat16(cli, lie):
    lie(lambda rows, details: details[1].update(log_probabilities=details[1]["log_probabilities"] - 0.5))
    found = cli.json(
        "replay", generated({**WITH_SCORES, "max_new_tokens": 24}), "--dtype", "bfloat16", code=1
    )
    assert found["counts"] == {"within_tolerance": 2, "diverged": 1}


def test_a_match_on_another_dtype_proves_nothing(cli):
    capsule = generated(WITH_SCORES)
    found = cli.json("replay", capsule, "--dtype", "float16", "--attach")
    assert found["verdict"] in ("exact", "within_tolerance") and "does not count as proof" in str(
        found["notes"]
    )
    assert cli.audit(capsule)["proof"]["state"] == "untried"


def test_where_a_changed_prompt_would_fit_too_the_verdict_cannot_tell_and_proves_nothing(cli):
    model = models.gpt2()
    for block in model.transformer.h:  # It now hardly reads its earlier tokens.
        block.attn.c_proj.weight.data *= 0.001
    with capture(model) as watching:
        model.generate(**models.padded(models.PROMPTS[:1]), **WITH_SCORES)
    found = cli.json("replay", watching.capsule, "--dtype", "bfloat16", "--attach", code=1)
    [finding] = found["findings"]
    assert (found["verdict"], finding["code"]) == ("not_replayable", "undetermined")
    assert finding["reason"].startswith("cannot tell a change from bfloat16 rounding: a slightly changed")
    assert cli.audit(watching.capsule)["proof"]["state"] == "untried"
    cli.json("replay", watching.capsule, "--attach")
    assert cli.audit(watching.capsule)["proof"]["state"] == "proved"


@pytest.mark.parametrize(
    ("options", "phrase"), [(SAMPLED, "cannot be redrawn"), ({**SAMPLED, "num_beams": 2}, "way of decoding")]
)
def test_the_verdict_says_what_it_could_not_check(cli, elsewhere, lie, options, phrase):
    lie(lambda rows, details: other_seed(rows, details) or details[0]["noise"].update(device="cuda"))
    found = cli.json("replay", generated(options))
    assert (
        found["verdict"] == "within_tolerance"
        and phrase in found["notes"][1]
        and "NOT checked" in found["notes"][1]
    )


def test_a_classifiers_numbers_are_within_tolerance_only_across_runtimes(cli, lie):
    def classified():
        with capture(model := models.classifier()) as watching:
            model(**models.padded())
        return watching.capsule

    assert cli.json("replay", classified(), "--dtype", "float16")["verdict"] == "within_tolerance"
    lie(lambda rows, details: rows[0][1].update(logits=rows[0][1]["logits"].nextafter(torch.tensor(9.0))))
    assert cli.json("replay", classified(), code=1)["counts"] == {"diverged": 1, "exact": 2}


def test_a_divergence_fails_the_gate_until_those_decisions_replay_exact(lab, cli, monkeypatch):
    with lab.run() as run:
        generated(GREEDY)
    ids = [each.id for each in tracebench.read_decisions(run)]
    cli.json("replay", run, "--attach")
    assert cli.audit(run, "--require", "365")["replay"] == {
        "verdict": "exact",
        "covered": 3,
        "diverged": 0,
        **{name: [] for name in ("problems", "findings", "runtime_differences", "notes")},
    }
    with monkeypatch.context() as faulty_machine:
        faulty_machine.setattr(judge, "_first_difference", lambda *arguments: (0, 1))
        faulty_machine.setattr("tracebench.store.instants.now", lambda: 1)
        cli.json("replay", run, "--attach", "--decision", ids[1], code=1)
    cli.json("replay", run, "--attach", "--decision", ids[0])
    gated = cli("audit-run", run, "--require", "365")
    assert gated.code == 1 and "1 of 3 decisions DIVERGED" in gated.out

    [diverged] = [
        name
        for name, value in lab.client.get_run(run).data.tags.items()
        if value == "diverged" and ".verdict." in name
    ]
    assert lab.client.get_run(run).data.tags["tracebench.replay"] == "diverged"
    file = lab.folder_of(run) / f"tracebench/verdicts/{diverged.rpartition('.')[2]}.json"
    file.rename("hidden")
    lab.client.delete_tag(run, diverged)
    assert "damaged or gone" in " ".join(cli.audit(run, "--require", "365", code=1)["gate"]["reasons"])
    Path("hidden").rename(file)

    cli.json("replay", run, "--attach", "--decision", ids[1])
    assert cli.audit(run, "--require", "365")["replay"]["diverged"] == 0


def test_a_sample_states_its_size_and_interval(cli):
    found = cli.json("replay", generated(GREEDY, calls=4), "--sample", "5")
    assert (found["covered"], found["decisions"], found["sample"]["diverged_pct"]) == (5, 12, [0, 43.448])


def test_an_interrupted_replay_resumes(cli, monkeypatch):
    from tracebench_torch.replay.replayer import TorchReplayer

    capsule, real, calls = generated(SAMPLED, calls=3), TorchReplayer.replay, []

    def replay(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(TorchReplayer, "replay", replay)
    assert cli("replay", capsule).code == 130
    resumed = cli("replay", capsule)
    assert "6 of 9" in resumed.err and resumed.out.startswith("exact: 9 of 9") and len(calls) == 4
    assert not list(home().glob("replays/*"))


def test_nothing_compared_is_never_exact(cli):
    with capture(models.gpt2()) as unused:
        pass
    erased = generated(GREEDY)
    for subject in ("ann", "bob", "cy"):
        cli.json("erase", "--subject", subject)
    with tracebench.record(payloads="digests"):
        digests = generated(GREEDY) or tracebench.capsule.write.recorder.open_writer()
    for target, phrase in (
        (unused.capsule, "no decision"),
        (erased, "erased"),
        (digests.capsule, "not kept"),
        (recorded()[0], "capture"),
    ):
        result = cli("replay", target)
        assert result.code == 1 and result.out.startswith("not_replayable") and phrase in result.out


@pytest.mark.parametrize("options", [GREEDY, SAMPLED])
def test_the_rest_of_a_batch_replays_after_an_erasure_and_so_does_one_exported_decision(cli, options):
    capsule = generated(options)
    cli.json("erase", "--subject", "ann")
    cli.json(
        "export", capsule, "--decision", list(tracebench.read_decisions(capsule))[2].id, "--output", "one.tar"
    )
    found = [cli.json("replay", target, "--strict") for target in (capsule, "one.tar")]
    assert [each["counts"] for each in found] == [{"exact": 2}, {"exact": 1}] and "without the rest" in found[
        1
    ]["notes"][0]


def test_two_threads_that_sample_at_once_are_a_gap_and_not_a_divergence(cli):
    model, both = models.gpt2(), threading.Barrier(2)
    streamer = SimpleNamespace(put=lambda _: None, end=both.wait)
    with capture(model) as watching, ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda _: model.generate(**models.padded(["w5"]), **SAMPLED, streamer=streamer), range(2)
            )
        )
    assert "another thread" in str(cli.audit(watching.capsule, "--require", "30", code=1)["gaps"])
    assert cli.json("replay", watching.capsule, code=1)["counts"] == {"not_replayable": 2}


def test_it_verifies_first(cli, tmp_path):
    capsule = generated(GREEDY)
    with pytest.MonkeyPatch.context() as stranger:
        stranger.setenv("TRACEBENCH_HOME", str(tmp_path / "stranger"))
        cli("replay", capsule).refused(1, "not trusted")
    flip(files_holding(home(), b'wte.weight":{"dtype"')[0], -1)
    cli("replay", capsule).refused(1, "SHA-256")


def test_running_out_of_memory_is_a_verdict(cli, monkeypatch):
    capsule = generated(GREEDY)
    monkeypatch.setattr(judge.Rerun, "start", lambda self: torch.empty(1 << 60, dtype=torch.uint8))
    assert "out of memory" in cli.json("replay", capsule, code=1)["findings"][0]["reason"]


def test_requirements_rebuild_the_runtime_and_name_no_stranger(cli):
    cli.json("replay", generated(GREEDY), "--requirements", "runtime.txt")
    lines = [line.split(" #")[0] for line in Path("runtime.txt").read_text().splitlines()]
    assert f"torch=={torch.__version__.split('+')[0]}" in lines and not any(
        line.startswith("tracebench") for line in lines
    )


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--device", "tpu"), ("--device", "cuda:99"), ("--dtype", "int8"), ("--decision", "x")],
)
def test_a_bad_option_is_named(cli, flag, value):
    cli("replay", generated(GREEDY), flag, value).refused(2, value)


def test_tf32_and_the_other_switches_are_restored_and_then_put_back():
    before = torch_runtime.describe(model := torch.nn.Linear(1, 1))
    has_split_k = hasattr(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction_split_k")
    changed = {
        "cuda.matmul.fp32_precision": "tf32",
        "mkldnn.matmul.fp32_precision": "bf16",
        "fp16_reduction": [False, not has_split_k],
        "flash_sdp": False,
        "deterministic": 1,
        "threads": 3,
    }
    with torch_runtime.restored(
        {**before, "switches": {**before["switches"], **changed}}, torch.device("cpu")
    ):
        assert changed.items() <= torch_runtime.describe(model)["switches"].items()
    assert torch_runtime.describe(model) == before


def test_a_capsule_of_version_1_still_replays(cli):
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(ROOT / "tests/frozen/torch-key-v1.pem")
    found = cli.json("replay", ROOT / "tests/frozen/torch-v1.tar", "--trust-code")
    assert found["covered"] == 4 and found["verdict"] in ("exact", "within_tolerance")


def test_a_capsule_without_profiles_is_judged_by_its_log_probabilities(cli, lie):
    def as_released(rows, details):
        for each in details:
            del each["profiles"]

    lie(as_released)
    assert cli.json("replay", generated(WITH_SCORES), "--dtype", "float16")["counts"] == {
        "within_tolerance": 3
    }


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [GREEDY, SAMPLED, {**SAMPLED, "num_beams": 2}])
def test_cuda_replays_exact_on_its_own_card_and_within_tolerance_on_the_cpu(cli, dtype, options):
    capsule = generated(options, lambda: models.llama().to(dtype), device="cuda")
    assert cli.json("replay", capsule, "--strict")["runtime_differences"] == []
    assert cli.json("replay", capsule, "--device", "cpu")["runtime_differences"]
    assert (
        cli.json("replay", generated(options, lambda: models.llama().to(dtype)), "--device", "cuda")[
            "covered"
        ]
        == 3
    )
