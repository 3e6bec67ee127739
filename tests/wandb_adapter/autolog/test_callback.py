import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import tracebench
from tests.support import models, warm
from tests.support.cli import ROOT, shares, states
from tests.support.recordings import files_holding, home
from tests.support.servers import free_port
from tracebench_wandb import TraceBenchCallback

ROWS = [{"input_ids": [5 + n, 6, 7 + n, 8], "attention_mask": [1] * 4} for n in range(6)]


def trainer_for(model, callback=None, kind="", **options):
    labels = (lambda row: row["input_ids"]) if model.can_generate() else (lambda row: row["input_ids"][0] % 2)
    data = [{**row, "labels": labels(row)} for row in ROWS]
    arguments = getattr(transformers, f"{kind}TrainingArguments")(
        "out",
        num_train_epochs=2,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=2,
        seed=11,
        use_cpu=True,
        disable_tqdm=True,
        # transformers 4 reports to every installed tracker, unless it is told not to.
        **{"eval_strategy": "epoch", "save_strategy": "no", "report_to": "none", **options},
    )
    return getattr(transformers, f"{kind}Trainer")(
        model, arguments, train_dataset=data, eval_dataset=data, processing_class=models.tokenizer(),
        callbacks=[callback or TraceBenchCallback()],
    )  # fmt: skip


def finished(wandb):
    wandb.finish()
    wandb.teardown()
    [folder] = Path("wandb").glob("offline-*")
    return folder


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (models.classifier, {"report_to": "wandb", "hub_token": "hf_abcdefghijklmnopqrstuvwxyz"}),
        (models.classifier, {"bf16": True, "save_strategy": "epoch", "load_best_model_at_end": True}),
        (lambda: models.with_lora(models.llama(), task_type="CAUSAL_LM"), {}),
        (models.t5, {"kind": "Seq2Seq", "predict_with_generate": True, "generation_max_length": 4}),
    ],
)
def test_predictions_on_the_final_weights_audit_whole_and_replay_exact(wandb, cli, caplog, make, options):
    trainer = trainer_for(make(), **options)
    trainer.train()
    trainer.predict(trainer.eval_dataset)
    folder = finished(wandb)
    audit = cli.audit(folder, "--strict", "--require", "365", "--replay")
    assert audit["decisions"] == 6 and "TraceBench" not in caplog.text
    assert (folder / "files/tracebench/audit.html").exists() and not files_holding(home(), b"hf_abcdefghij")
    assert "6 evaluation batches in mid-training" in cli("show", folder).out
    assert cli.json("replay", folder, "--strict")["covered"] == 6


def test_the_callback_changes_no_result(wandb):
    weights = []
    for callback in (transformers.TrainerCallback(), TraceBenchCallback(weights="all")):
        trainer = trainer_for(models.classifier(), callback)
        trainer.train()
        weights.append(trainer.model.classifier.weight)
    assert torch.equal(*weights)
    assert len(list(tracebench.read_decisions(finished(wandb)))) == 12


def test_the_final_weights_are_kept_though_nothing_was_predicted_with_them(wandb, cli):
    trainer = trainer_for(models.classifier(), eval_strategy="no")
    trainer.evaluate()
    trainer.train()
    folder = finished(wandb)
    assert files_holding(folder, trainer.model.classifier.weight.detach().numpy().tobytes())
    assert cli.json("replay", folder, "--strict")["covered"] == 6


def test_a_language_models_logits_are_kept_as_a_digest_that_still_tells(wandb, cli):
    config = transformers.GPT2Config(
        n_embd=8, n_layer=1, n_head=1, **{**models.SPECIAL, "vocab_size": 20_000}
    )
    torch.manual_seed(0)
    trainer_for(transformers.GPT2LMHeadModel(config)).evaluate()
    folder = finished(wandb)
    assert set(next(tracebench.read_decisions(folder)).output) == {
        "logits.argmax",
        "logits.max",
        "logits.digest",
    }
    assert cli.json("replay", folder)["verdict"] == "exact"
    coarser = cli("replay", folder, "--dtype", "bf16")
    assert coarser.out and "exact" not in coarser.out, coarser
    assert set(cli.json("replay", folder, "--dtype", "float64")["counts"]) == {"within_tolerance"}


def test_a_batch_that_was_not_seen_is_an_unknown_number(wandb, cli):
    trainer = trainer_for(models.classifier(), transformers.TrainerCallback())
    trainer.add_callback(TraceBenchCallback())
    trainer.evaluate()
    audit = cli.audit(finished(wandb))
    assert (len(audit["uncounted"]), shares(audit)) == (1, [0] * 3) and audit["decisions"] > 0


def sealed_seeds(cli, folder):
    shown = (cli("show", folder, "--decision", each.id).out for each in tracebench.read_decisions(folder))
    return [re.search(r"trainer's seed (\d+)", text)[1] for text in shown]


@pytest.mark.parametrize("shared", ["model", "callback"])
def test_trainers_that_take_turns_each_seal_their_own_arguments(wandb, cli, shared):
    model, callback = models.classifier(), TraceBenchCallback()
    first = trainer_for(model, callback)
    second = trainer_for(model) if shared == "model" else trainer_for(models.classifier(), callback)
    second.args.seed = 12
    for trainer in (first, second, first):
        trainer.predict(ROWS[:1])
    assert sealed_seeds(cli, finished(wandb)) == ["11", "12", "11"]


def test_calls_outside_the_trainers_evaluation_start_no_run_and_store_no_weights(wandb):
    model = trainer_for(models.classifier()).model
    with torch.no_grad():
        model(torch.tensor([[5, 6]]))
    trainer_for(model, transformers.TrainerCallback()).train()
    assert wandb.run is None and not home().exists()


def test_an_evaluation_after_an_interrupted_training_is_recorded(wandb, cli):
    class Interrupting(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    trainer = trainer_for(models.classifier())
    trainer.add_callback(Interrupting())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.evaluate()
    assert cli.json("replay", finished(wandb), "--strict")["covered"] == 6


def test_a_store_that_cannot_be_written_does_not_fail_the_job(wandb, cli, caplog):
    home().write_text("not a folder")
    trainer = trainer_for(models.classifier())
    trainer.train()
    assert "eval_loss" in trainer.evaluate()
    folder = finished(wandb)
    os.environ["TRACEBENCH_HOME"] = "other"
    assert "TraceBench could not" in caplog.text and states(cli.audit(folder))["request_input"] == "unknown"


def test_every_rank_records_and_rank_0_seals(wandb, cli):
    code = """
import torch
from tests.wandb_adapter.autolog.test_callback import models, trainer_for
torch.set_num_threads(1)
trainer = trainer_for(models.classifier(), ddp_backend="gloo", report_to="wandb")
trainer.train()
trainer.evaluate()
"""
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    shared |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [*warm.python("transformers"), "-c", code],
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    for process in ranks:
        errors = process.communicate(timeout=240)[1]
        assert process.returncode == 0 and "TraceBench" not in errors, errors
    [folder] = Path("wandb").glob("offline-*")
    verified = cli.json("verify", folder)
    assert (verified["decisions"], len(verified["recordings"]), verified["complete"]) == (
        8,
        2,
        True,
    )  # Both are padded to 4 rows.
    assert shares(cli.audit(folder)) == [100] * 3 and cli.json("replay", folder)["verdict"] == "exact"


def test_the_manuals_example_audits_whole_and_replays_exact_from_its_folder(wandb, cli):
    subprocess.run(
        [*warm.python("transformers"), ROOT / "examples/fine_tune.py"], check=True, capture_output=True
    )
    assert shares(cli.audit("wandb/latest-run", "--strict")) == [100] * 3
    assert cli.json("replay", "wandb/latest-run", "--strict")["covered"] == 8


def test_autolog_records_no_training_step_and_opens_no_mlflow_run(wandb, cli):
    code = """
import mlflow, tracebench, wandb
tracebench.autolog()
from tests.support import models
model = models.classifier()
with wandb.init():
    model.train()(**models.padded()).logits.sum().backward()
    model.eval()(**models.padded())
model(**models.padded())
"""
    subprocess.run(
        [*warm.python("transformers"), "-c", code],
        check=True,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
    )
    assert cli.audit("wandb/latest-run")["decisions"] == 3 and not Path("mlflow.db").exists()


def test_a_batch_that_finds_no_writer_is_counted_as_dropped(wandb, cli, monkeypatch):
    trainer = trainer_for(models.classifier())
    trainer.predict(trainer.eval_dataset)
    with monkeypatch.context() as patch:
        patch.setattr(TraceBenchCallback, "_writer", None)
        assert len(trainer.predict(trainer.eval_dataset).predictions) == 6
    verified = cli.json("verify", finished(wandb))
    assert (verified["decisions"], verified["dropped"]) == (6, 6)
