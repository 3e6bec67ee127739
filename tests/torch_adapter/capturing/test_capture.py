import copy
import json
import pickle
import random
from contextlib import nullcontext
from dataclasses import dataclass

import numpy
import pytest
import torch
import transformers
from torch import nn

import tracebench
from tests.support import models
from tests.support.cli import in_new_process, shares, states
from tests.support.recordings import files_holding, home
from tracebench.capsule.crypto import keys
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.targets import open_target
from tracebench.store import blobs
from tracebench.trackers.interface import AccessOptions
from tracebench_torch import capture, tensors
from tracebench_torch.replay.model_builder import rebuild

SAMPLED = {"do_sample": True, "max_new_tokens": 8}
WIDTH = 8


def captured(model, work, tokenizer=True):
    with (
        tracebench.record(raise_errors=True) as rec,
        capture(model, models.tokenizer() if tokenizer else None),
    ):
        work(model)
    return rec.capsule


def generating(**options):
    return lambda model: model.generate(**models.padded(), **options)


def verdict(cli, capsule, *flags):
    result = cli("replay", capsule, "--format", "json", *flags)
    assert result.out, result.err
    return json.loads(result.out)


def assert_exact(cli, capsule, *flags, decisions=None):
    found = verdict(cli, capsule, *flags)
    assert (found["verdict"], found["runtime_differences"]) == ("exact", []), found["findings"]
    assert found["covered"] == (decisions or capsule.decisions) > 0


def segment_of(capsule):
    [segment] = read_contents(open_target(str(capsule), AccessOptions()).location, keys.load_trust()).segments
    return segment


def model_file(name):
    return json.loads(files_holding(home(), name)[0].read_bytes())


@pytest.mark.slow
def test_what_users_trip_over_replays_exact_in_a_fresh_process(cli):
    tokenizer = models.tokenizer()
    lora, rotary, piped = (
        models.with_lora(models.llama(), task_type="CAUSAL_LM"),
        models.llama().to(torch.bfloat16),
        models.gpt2(),
    )
    with tracebench.record(raise_errors=True) as rec:
        with capture(lora, tokenizer):
            lora.generate(**models.padded(), **SAMPLED)
        with capture(beams := models.t5(), tokenizer):
            beams.generate(
                **models.padded(), **SAMPLED, num_beams=3, repetition_penalty=1.4, num_return_sequences=2
            )
        with capture(rotary, tokenizer):
            rotary.generate(**models.padded(), max_new_tokens=48)
        with capture(piped, tokenizer):
            write = transformers.pipeline("text-generation", piped, tokenizer=tokenizer)
            torch.manual_seed(1)
            texts = [
                write("w5 w6", max_new_tokens=8, return_full_text=False)[0]["generated_text"]
                for _ in range(3)
            ]
    decisions = list(tracebench.read_decisions(rec.capsule))
    assert [each.output["text"][0] for each in decisions[-3:]] == [text.strip() for text in texts] and len(
        set(texts)
    ) == 3
    result = in_new_process("replay", rec.capsule, "--strict")
    assert (result.code, result.err) == (0, "") and result.out.startswith("exact: 12 of 12"), result
    for alone in (decisions[1], decisions[-1]):
        assert_exact(cli, rec.capsule, "--strict", "--decision", alone.id, decisions=1)


@pytest.mark.parametrize("options", [{}, SAMPLED, {"num_beams": 2, "max_new_tokens": 5}])
def test_capturing_changes_neither_outputs_nor_the_rng(options):
    model, seen = models.gpt2().train(), []
    for watching in (nullcontext(), capture(model, models.tokenizer())):
        torch.manual_seed(3)
        with watching:
            seen.append((generating(**options)(model).tolist(), torch.get_rng_state().tolist()))
    assert seen[0] == seen[1] and watching.capsule.decisions == 3
    assert not {"generate", "_get_logits_processor"} & set(vars(model))


def test_a_copy_of_a_captured_model_runs_itself():
    model, row = nn.Linear(2, 1), torch.ones(1, 2)
    with capture(model) as watching:
        for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            nn.init.zeros_(duplicate.weight)
            assert duplicate(row).item() == duplicate.bias.item()
    assert watching.capsule.decisions == 0


def column_major(model):
    for each in model.parameters():
        each.data = each.data.T.contiguous().T if each.ndim == 2 else each.data
    return model


def eager(model):
    model.set_attn_implementation("eager")
    return model


def louder_dropout(model):
    model.transformer.drop.p = 0.6
    return model.train()


@pytest.mark.parametrize("change", [louder_dropout, column_major, eager, lambda model: model.half()])
def test_the_model_is_replayed_as_it_was_in_memory(cli, change):
    assert_exact(cli, captured(change(models.gpt2()), generating(**SAMPLED)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 9},
        {"do_sample": True, "top_k": None},
        {**SAMPLED, "stop_strings": ["w1"], "tokenizer": models.tokenizer()},
    ],
)
def test_lengths_and_defaults_mean_what_they_meant(cli, options):
    assert_exact(cli, captured(models.gpt2(), generating(**options)))


def test_the_effective_config_is_kept_and_not_the_models_own():
    model = models.gpt2()
    own = model.generation_config.to_dict()
    captured(model, generating(**SAMPLED))
    assert model.generation_config.to_dict() == own
    ours = model_file(b"torch-call/v")["generation"]
    theirs = model._prepare_generation_config(None, **SAMPLED)[0].to_dict()
    assert ours["top_k"] == 50 and all(theirs[name] == value for name, value in ours.items())


@pytest.mark.parametrize("given", [None, {"max_new_tokens": 5, "top_p": 1.0}, {"max_length": 9, "top_k": 3}])
def test_a_given_config_is_merged_with_the_models_own_as_the_library_does(cli, given):
    model = models.gpt2()
    model.generation_config.update(do_sample=True, top_k=None, top_p=0.5, temperature=3.0)
    options = {"generation_config": transformers.GenerationConfig(do_sample=True, **given)} if given else {}
    assert_exact(cli, captured(model, generating(**options)))


def test_right_padding_is_replayed(cli):
    inputs = models.tokenizer()(models.PROMPTS, return_tensors="pt", padding=True, padding_side="right")
    assert_exact(cli, captured(models.gpt2(), lambda model: model.generate(**inputs, max_new_tokens=6)))


def test_a_classifier_replays_bit_for_bit_with_its_autocast_flags_and_alignment(cli, tmp_path):
    models.classifier().save_pretrained(tmp_path / "saved")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")

    def work(model):
        transformers.pipeline("text-classification", model, tokenizer=models.tokenizer())(models.PROMPTS)
        with torch.autocast("cpu", torch.bfloat16):
            model(**models.padded())
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            model(**models.padded())

    capsule = captured(model, work)
    assert_exact(cli, capsule, decisions=9)
    assert next(tracebench.read_decisions(capsule)).output["label"].startswith("LABEL_")
    assert shares(cli.audit(capsule, "--strict")) == [100] * 3


def test_an_adapter_on_a_classifier_and_its_being_turned_off_are_replayed(cli):
    def work(model):
        model(**models.padded())
        with model.disable_adapter():
            model(**models.padded())

    assert_exact(
        cli,
        captured(models.with_lora(models.classifier(), task_type="SEQ_CLS", target_modules=["q_lin"]), work),
    )


def test_a_rounded_unsaved_buffer_and_strides_come_back(tmp_path):
    model = column_major(models.llama().to(torch.bfloat16))
    segment = segment_of(captured(model, generating()))
    [context] = segment.manifest.contexts.values()
    for name, blob in blobs.read_tree(
        segment.storage().blobs, context.components["model"][0].tree
    ).files.items():
        blobs.copy_out(segment.storage().blobs, blob.sha256, tmp_path / "model" / name)
    built = rebuild(tmp_path / "model", torch.device("cpu"), None, trust_code=False)
    for ours, theirs in zip(
        [*built.parameters(), *built.buffers()], [*model.parameters(), *model.buffers()], strict=True
    ):
        assert torch.equal(ours, theirs) and (ours.dtype, tensors.layout_of(ours)) == (
            theirs.dtype,
            tensors.layout_of(theirs),
        )


@pytest.mark.parametrize("offset", [0, 4, 38, 63])
def test_a_tensor_goes_back_to_the_same_byte(offset):
    values, layout = torch.rand(3, 5), tensors.Layout((1, 3), offset)
    placed = tensors.laid_out(values, layout, torch.device("cpu"))
    assert torch.equal(placed, values) and tensors.layout_of(placed) == layout


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.5, fused=True).step()


@pytest.mark.parametrize(
    "change", [fused_step, lambda weight: weight.data.add_(1), lambda weight: weight.detach().numpy().fill(2)]
)
def test_weights_are_stored_once_and_again_only_when_they_change(cli, change):
    def work(model):
        for step in range(4):
            model(torch.ones(1, WIDTH))
            if step == 1:
                change(model[1].weight)

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(WIDTH, 2))
    assert_exact(cli, captured(model, work, tokenizer=False))
    assert [
        len(files_holding(home() / "store/blobs", b'"%d.weight":{"dtype"' % layer)) for layer in (0, 1)
    ] == [1, 2]


def test_tensors_made_in_inference_mode_and_batch_norm_in_train_mode_are_captured(cli):
    with torch.inference_mode():
        frozen = captured(nn.Linear(WIDTH, 2), lambda model: model(torch.ones(WIDTH)), tokenizer=False)
    learning = captured(
        nn.BatchNorm1d(WIDTH), lambda model: [model(torch.rand(4, WIDTH)) for _ in range(2)], tokenizer=False
    )
    assert_exact(cli, frozen, decisions=1)
    assert_exact(cli, learning, decisions=8)


@pytest.mark.parametrize(
    "change", [torch.neg, lambda data: data.roll(1), lambda data: data.index_fill(0, torch.tensor(9000), 0)]
)
def test_the_on_device_checksum_sees_changes(change):
    def sums(values):
        return torch.cat(list(tensors.device_sums(values.view(torch.uint8))))

    values = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(sums(values), sums(values.clone())) and not torch.equal(
        sums(values), sums(change(values))
    )


@dataclass
class Settings:
    gain: float


def squash(values):
    return torch.tanh(values / WIDTH)


class Scorer(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings, self.offset = settings, torch.rand(WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
        self.again = self.encoder

    def forward(self, rows, scale=1):
        return {
            "score": squash(self.again(self.encoder(rows + self.offset))).sum((1, 2))
            * self.settings.gain
            * scale
        }


@pytest.mark.slow
def test_a_plain_module_is_sealed_with_its_source_and_runs_only_with_trust(cli):
    capsule = captured(
        Scorer(Settings(2.0)), lambda model: model(torch.rand(2, 3, WIDTH), scale=3), tokenizer=False
    )
    assert "--trust-code" in verdict(cli, capsule)["findings"][0]["reason"]
    assert in_new_process("replay", capsule, "--trust-code", "--strict").code == 0
    [source] = files_holding(home(), b"class Scorer")
    assert b"def squash" in source.read_bytes() and b"def test_" not in source.read_bytes()


class Jittery(nn.Module):
    def forward(self, values):
        return values + numpy.random.rand() + random.random()


def test_draws_from_numpy_and_python_inside_a_forward_are_replayed(cli):
    capsule = captured(Jittery(), lambda model: [model(torch.ones(2, 1)) for _ in range(2)], tokenizer=False)
    assert cli.json("replay", capsule, "--trust-code")["counts"] == {"exact": 4}


def prompt_tuned(model):
    import peft

    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    return tuned.eval().generate(**models.padded(), max_new_tokens=2)


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    return model.generate(**models.padded())


@pytest.mark.parametrize(
    ("work", "phrase"),
    [
        (generating(logits_processor=[lambda ids, scores: -scores]), "a custom logits processor"),
        (generating(prefix_allowed_tokens_fn=lambda row, ids: [5]), "prefix_allowed_tokens_fn"),
        (generating(max_time=60.0), "max_time"),
        (prompt_tuned, "prepare_inputs_for_generation"),
        (hooked, "a hook on the module 'lm_head'"),
    ],
)
def test_what_cannot_be_captured_is_said_by_replay_and_by_audit(cli, work, phrase):
    capsule = captured(models.gpt2(), work)
    found = verdict(cli, capsule)
    assert found["verdict"] == "not_replayable" and phrase in found["findings"][0]["reason"]
    assert phrase in str(cli.audit(capsule, "--require", "30", code=1)["gaps"])


def test_a_fault_in_capture_leaves_the_call_whole_and_the_decisions_counted(cli, monkeypatch):
    model = models.gpt2()
    monkeypatch.delattr("tracebench_torch.snapshot.Snapshot.store")
    with capture(model) as watching:
        assert generating()(model).shape[0] == 3
    audit = cli.audit(watching.capsule)
    assert (audit["decisions"], states(audit)["reference_output"]) == (3, "lost")


@pytest.mark.parametrize(
    "options",
    [
        SAMPLED,
        {"num_beams": 3, "max_new_tokens": 6, "num_return_sequences": 2, "eos_token_id": list(range(2, 40))},
    ],
)
def test_log_probabilities_are_the_models_own(monkeypatch, options):
    monkeypatch.setattr(
        "tracebench_torch.capturing.logit_tap._INITIAL_STEPS", 3
    )  # So that its buffer must grow.
    with capture(model := models.gpt2()) as watching:
        given = generating(**options, output_logits=True, return_dict_in_generate=True)(model)
    expected = model.compute_transition_scores(given.sequences, given.logits, given.get("beam_indices"), True)
    details = (entry.detail() for entry in scan(segment_of(watching.capsule)))
    ours = torch.cat([detail["log_probabilities"] for detail in details])
    torch.testing.assert_close(ours[expected != 0], expected[expected != 0])


def test_a_recurrent_layer_replays(cli):
    model = nn.LSTM(WIDTH, 4, batch_first=True)
    assert_exact(cli, captured(model, lambda model: model(torch.rand(3, 5, WIDTH)), tokenizer=False))


def test_tracing_is_left_alone_and_a_global_hook_is_a_gap(cli):
    model, row = nn.Linear(WIDTH, 2), torch.ones(1, WIDTH)
    with capture(model) as watching:
        torch.compile(model, backend="eager", fullgraph=True)(row)
        with nn.modules.module.register_module_forward_hook(lambda *arguments: None):
            model(row)
    assert [each["reason"] for each in verdict(cli, watching.capsule)["findings"]] == ["a global module hook"]
