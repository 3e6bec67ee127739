"""Models as accelerate, PEFT, Whisper and sentence-transformers leave them."""

import asyncio
import copy
import functools
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers
from torch import nn

import tracebench
from tests.support import models
from tests.support.cli import ROOT, assert_exact, assert_uncounted, shares
from tracebench.capture.call_writer import CallWriter
from tracebench_torch import capture

SAMPLED = {"do_sample": True, "max_new_tokens": 8}
CLIPS = torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(0))


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 2)).eval()


USES = pytest.mark.parametrize(
    ("build", "use"),
    [
        (models.gpt2, lambda model: model.generate(**models.padded(), **SAMPLED)),
        (models.classifier, lambda model: model(**models.padded())),
        (network, lambda model: model(torch.rand(3, 3))),
    ],
    ids=["generator", "classifier", "network"],
)


@pytest.fixture
def accelerator():
    accelerate.state.AcceleratorState._reset_state(True)  # A `Trainer` in an earlier test leaves its own.
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(True)


@USES
def test_mixed_precision_inside_forward_is_replayed(cli, accelerator, build, use):
    with capture(model := accelerator.prepare(build())) as watching:
        use(model)
    assert_exact(cli, watching.capsule, 3)


def test_mixed_precision_sets_the_tolerance_and_is_seen_under_autologging(watched, cli, accelerator):
    with watched() as run:
        accelerator.prepare(models.classifier())(**models.padded())
    assert_exact(cli, run, 3)
    found = json.loads(cli("replay", run, "--dtype", "float64", "--format", "json").out)
    assert found["runtime_differences"] == ["dtype bfloat16, float32 -> bfloat16, float64"]
    assert "bfloat16 rounding" in found["notes"][0] and "diverged" not in found["counts"]


@USES
def test_a_model_placed_by_a_device_map_is_replayed(cli, build, use):
    model = build()
    places = dict.fromkeys(dict(model.named_children()), "cpu")
    with capture(accelerate.dispatch_model(model, places, force_hooks=True)) as watching:
        use(model)
    assert_exact(cli, watching.capsule, 3)


class Doubling(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return output * 2


def decorated(layer):
    forward = layer.forward
    layer.forward = functools.wraps(forward)(lambda rows: forward(rows) * 2)


@pytest.mark.parametrize(
    "change", [decorated, lambda layer: accelerate.hooks.add_hook_to_module(layer, Doubling())]
)
def test_any_other_wrapper_of_a_forward_is_a_gap(cli, change):
    change((model := models.gpt2()).transformer.h[0].mlp)
    with capture(model) as watching:
        model.generate(**models.padded(), max_new_tokens=2)
    assert "forward of the module 'transformer.h.0.mlp'" in str(cli.json("replay", watching.capsule, code=1))
    assert shares(cli.audit(watching.capsule)) == [0] * 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_timestamps": True, "language": ["fr", "en"]},
        {"return_token_timestamps": True, "attention_mask": torch.ones(2, 16, dtype=torch.long)},
        {"temperature": (0.9, 1.0), "return_dict_in_generate": True, "task": "translate"},
    ],
)
def test_whisper_makes_one_decision_for_each_clip(cli, options):
    with capture(model := models.whisper()) as watching:
        given = model.generate(CLIPS, **options)
    tokens = given if isinstance(given, torch.Tensor) else given["sequences"]
    assert [
        each.output["tokens"][0] for each in tracebench.read_decisions(watching.capsule)
    ] == tokens.tolist()
    assert_exact(cli, watching.capsule, 2)


def test_whisper_is_counted_once_under_autologging_however_often_it_decodes(watched, cli):
    long = {"input_features": CLIPS.repeat(1, 1, 3), "attention_mask": torch.ones(2, 48, dtype=torch.long)}
    with watched() as run:
        (model := models.whisper()).generate(CLIPS)
        model.generate(**long, return_timestamps=True, return_segments=True)
    assert_exact(cli, run, 4)


@pytest.mark.parametrize(
    ("lie", "phrase"),
    [
        (lambda rows, details: rows[1][1]["tokens"][0].append(7), "its tokens differ"),
        (lambda rows, details: rows[1][1].update(text=["approved"]), "its recorded text"),
        (lambda rows, details: details[0].update(numbers=b"other"), "not the numbers"),
    ],
)
def test_a_false_transcript_diverges(cli, monkeypatch, lie, phrase):
    add = CallWriter.add_rows
    monkeypatch.setattr(CallWriter, "add_rows", lambda self, *given: lie(*given[1::2]) or add(self, *given))
    with capture(model := models.whisper(), models.tokenizer()) as watching:
        model.generate(CLIPS)
    found = cli.json("replay", watching.capsule, code=1)
    assert found["verdict"] == "diverged" and phrase in found["findings"][0]["reason"]


def test_the_sample_of_version_2_still_replays(cli):
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(ROOT / "tests/frozen/torch-key-v2.pem")
    assert cli.json("replay", ROOT / "tests/frozen/torch-v2.tar")["counts"] == {"exact": 2}


def test_hidden_states_are_returned_in_a_replay_of_a_later_call_too(cli):
    with capture(model := models.classifier()) as watching:
        for _ in range(2):
            model(**models.padded(), output_hidden_states=True)
    assert_exact(cli, watching.capsule, 6)


def test_stop_strings_keep_the_tokenizer_that_the_call_was_given(watched, cli):
    inputs, (other := models.tokenizer()).name_or_path = models.padded(), "another/name"
    with watched() as run:
        models.gpt2().generate(**inputs, **SAMPLED, stop_strings=["w1"], tokenizer=other)
    assert_exact(cli, run, 3)


def test_a_classifier_with_an_adapter_is_seen_under_autologging(watched, cli):
    with watched() as run:
        models.with_lora(models.classifier(), task_type="SEQ_CLS", target_modules=["q_lin"])(
            **models.padded()
        )
    assert_exact(cli, run, 3)


def test_a_head_that_is_not_recorded_is_a_gap_inside_another_module_too(watched, cli):
    with watched() as run, torch.no_grad():
        models.classifier()(**models.padded(["w5"]))
        nn.Sequential(models.llama()).eval()(torch.tensor([[3, 4]]))
    assert_uncounted(cli, run, 1)


def test_rows_that_are_pieces_of_one_input_are_not_given_to_the_next_subject(watched, cli):
    with watched() as run, tracebench.subjects(["ann", "bob"]):
        classify = transformers.pipeline(
            "zero-shot-classification", models.classifier(), tokenizer=models.tokenizer(), device="cpu"
        )
        classify(["w5", "w6"], ["w7", "w8"], batch_size=2)
    cli.json("erase", "--subject", "ann")
    assert not [each for each in tracebench.read_decisions(run) if "w5" in str(each.request)]


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {"text_config": SMALL | models.SPECIAL, "vision_config": SMALL | {"image_size": 4, "patch_size": 4}}


def matching():
    with capture(model := transformers.CLIPModel(transformers.CLIPConfig(**TOWERS))) as watching:
        yield watching
        model(input_ids=torch.tensor([[5, 1], [6, 1]]), pixel_values=torch.rand(2, 3, 4, 4))


def describing():
    config = transformers.LlavaConfig(image_token_index=9, **copy.deepcopy(TOWERS))
    with capture(model := transformers.LlavaForConditionalGeneration(config)) as watching:
        yield watching
        model.generate(torch.tensor([[9, 9], [9, 5]]), pixel_values=torch.rand(3, 3, 4, 4), max_new_tokens=2)


def remembering():
    with capture(model := nn.LSTM(2, 2, batch_first=True)) as watching:
        yield watching
        model(torch.rand(2, 3, 2))


@pytest.mark.parametrize("job", [matching, describing, remembering])
def test_rows_that_cannot_be_kept_apart_are_one_decision_about_everyone(cli, job):
    for watching in job():
        watching.subjects(["ann", "bob"])
    assert_exact(cli, watching.capsule, 1)
    cli.json("erase", "--subject", "bob")
    assert cli.json("verify", watching.capsule)["erased"] == 1


class Humming(transformers.GPT2LMHeadModel):
    def generate(self, input_ids):
        return super().generate(input_ids, max_new_tokens=2).float().sin()


def test_a_generate_that_returns_no_tokens_is_a_gap(watched, cli):
    with watched() as run:
        Humming(models.gpt2().config).generate(torch.tensor([[5], [6]]))
    audit = cli.audit(run)
    assert (audit["decisions"], shares(audit)) == (2, [0] * 3)


@pytest.mark.slow
def test_capture_records_each_text_that_sentences_are_encoded_from(cli):
    from sentence_transformers import SentenceTransformer

    models.classifier().distilbert.save_pretrained("saved")
    models.tokenizer().save_pretrained("saved")
    with capture(encoder := SentenceTransformer("saved", local_files_only=True)) as watching:
        watching.subjects(["ann", "bob", "cy", "di"])
        encoder.encode(models.PROMPTS)
        vector = encoder.encode_query("w1 w2")
    [shown] = cli.json("show", watching.capsule, "--subject", "di")["decisions"]
    assert (shown["request"]["value"], shown["output"]["value"]) == ("w1 w2", vector.tolist())
    assert_exact(cli, watching.capsule, 4)


def meeting():
    """A streamer that holds each of two calls until the other has started."""
    return SimpleNamespace(put=lambda _: None, end=threading.Barrier(2, timeout=60).wait)


def test_two_threads_that_sample_at_once_under_autologging_are_a_gap(watched, cli):
    with watched() as run, ThreadPoolExecutor(2) as pool:
        sample = functools.partial(models.gpt2().generate, **SAMPLED, streamer=meeting())
        list(pool.map(sample, torch.tensor([[[5]], [[6]]])))
    assert "another thread" in str(cli.audit(run, "--require", "30", code=1)["gaps"])
    assert cli.json("replay", run, code=1)["counts"] == {"not_replayable": 2}


def test_tasks_that_overlap_or_begin_inside_a_call_are_each_captured(cli):
    model, prompt, tasks, both = models.gpt2(), torch.tensor([[5]]), [], meeting()

    async def later():
        model.generate(prompt, max_new_tokens=2)

    async def serve():
        await asyncio.gather(
            *(asyncio.to_thread(model.generate, prompt, max_new_tokens=2, streamer=both) for _ in range(2))
        )
        starting = SimpleNamespace(put=lambda _: None, end=lambda: tasks.append(asyncio.create_task(later())))
        model.generate(prompt, max_new_tokens=2, streamer=starting)
        await asyncio.gather(*tasks)

    with capture(model) as watching:
        asyncio.run(serve())
    assert_exact(cli, watching.capsule, 4)
