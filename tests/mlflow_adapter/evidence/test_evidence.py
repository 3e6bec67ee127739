import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest

from tests.support.cli import shares, states
from tests.support.lab import PINNED, classifier

pytestmark = pytest.mark.slow

DAY_MS = 86_400_000


def in_days(days):
    return (datetime.now(UTC) + timedelta(days=days)).date().isoformat()


@pytest.mark.parametrize(("seed", "state"), [(3, "preserved"), (None, "missing")])
def test_autologged_classifier_is_asked_for_no_prompt(lab, cli, seed, state):
    from sklearn.linear_model import LogisticRegression

    lab.mlflow.sklearn.autolog(log_models=False, silent=True)
    try:
        with lab.run() as run:
            LogisticRegression(random_state=seed).fit([[0.0], [1.0]], [0, 1])
    finally:
        lab.mlflow.sklearn.autolog(disable=True)
    audit = cli.audit(run)
    assert audit["profile"]["name"] == "tabular"
    assert [states(audit)[part] for part in ("prompt", "index")] == ["not_applicable"] * 2
    assert states(audit)["random_seed"] == state


def test_silence_is_never_not_applicable(lab, cli):
    audit = cli.audit(lab.run_with())
    assert set(states(audit).values()) == {"missing"}
    assert (audit["decisions"], audit["uncounted"][0]["cause"]) == (0, "no_decisions")


def test_a_rag_chain_is_marked_down_for_its_index_whatever_the_profile(lab, cli):
    with lab.run() as run:
        lab.trace(spans=[("RETRIEVER", {}), ("LLM", {})])
    assert states(cli.audit(run))["index"] == "missing"
    assert states(cli.audit(run, "--profile", "llm"))["index"] == "missing"


def test_a_tool_may_hide_an_index(lab, cli):
    with lab.run() as run:
        lab.trace(spans=[("TOOL", {}), ("LLM", {})])
    assert states(cli.audit(run))["index"] == "missing"


def test_a_hosted_model_is_reconstructable_until_it_retires_and_never_replayable(lab, cli):
    attributes = {
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.response.model": "gpt-4o-2024-08-06",
        "gen_ai.request.temperature": 0,
        "gen_ai.request.seed": 0,
        "gen_ai.system_instructions": "Be brief.",
    }
    with lab.run({"batch_ids": [1], "model": "gpt-4o"}) as run:
        lab.mlflow.log_text("openai==1.0.0", "requirements.txt")
        lab.trace(spans=[("UNKNOWN", attributes)])
    audit = cli.audit(run, "--require", "365", "--level", "reconstructable")
    assert (states(audit)["model"], states(audit)["random_seed"]) == ("pinned", "stored")
    assert shares(audit) == [0] * 3

    Path("tracebench.toml").write_text(f'[retirements]\n"gpt-4o-2024-08-06" = {in_days(60)}')
    audit = cli.audit(run)
    assert shares(audit, "reconstructable_pct") == [100, 0, 0]
    assert audit["components"]["model"]["expires"] == in_days(60)

    later = cli.audit(run, "--as-of", in_days(70), "--require", "30", "--level", "reconstructable", code=1)
    assert (states(later)["model"], shares(later, "reconstructable_pct")[0]) == ("lost", 100)


def test_a_logged_wrapper_does_not_stand_for_the_hosted_model_it_calls(lab, cli):
    with lab.run({"model": "claude-sonnet-latest"}) as run:
        lab.log_model()
    assert states(cli.audit(run))["model"] == "reference"


@pytest.mark.parametrize(
    ("flavor", "state"),
    [
        (f"transformers: {{source_model_name: a/b, source_model_revision: {'a' * 40}}}", "pinned"),
        ("langchain: {}", "reference"),
        ("- not a mapping", "lost"),
    ],
)
def test_a_model_folder_without_weights_is_not_stored(lab, cli, flavor, state):
    with lab.run() as run:
        lab.mlflow.log_text(f"flavors:\n  {flavor}", "model/MLmodel")
    assert states(cli.audit(run))["model"] == state


def test_a_child_inherits_from_its_parents(lab, cli):
    with lab.run({"seed": 1, "prompt": "Say {it}"}), lab.run(nested=True):
        child = lab.run_with({"prompt": "prompts/x.txt"}, nested=True)
    audit = cli.audit(child)
    assert "parent run" in audit["components"]["random_seed"]["source"]
    assert states(audit)["prompt"] == "reference"


def test_a_run_that_is_its_own_parent_is_read_once(lab, cli):
    run = lab.run_with({"seed": 1})
    lab.client.set_tag(run, "mlflow.parentRunId", run)
    assert states(cli.audit(run))["random_seed"] == "preserved"


def test_a_value_that_mlflow_cut_is_lost(lab, cli):
    run = lab.run_with({"prompt": "word " * 2000, "rules": "x" * 7000})
    lab.client.set_tag(run, "batch_ids", "1," * 5000)
    found = states(cli.audit(run))
    assert [found[part] for part in ("prompt", "config", "batch_fingerprint")] == ["lost"] * 3


def test_an_unpinned_requirement_makes_the_runtime_a_reference(lab, cli):
    with lab.run() as run:
        lab.log_model([*PINNED, "pandas>=2"])
    runtime = cli.audit(run)["components"]["runtime_digest"]
    assert runtime["state"] == "reference" and "pandas>=2" in runtime["fix"]


def test_a_pickled_model_is_audited_without_being_loaded(lab, cli):
    with lab.run() as run:
        logged = lab.log_model(serialization_format="cloudpickle")
    (lab.folder_of(logged.model_id) / "model.pkl").write_bytes(b"cbuiltins\nexit\n(I9\ntR.")
    assert states(cli.audit(run))["model"] == "stored"


def test_input_models_and_a_traces_model_are_followed(lab, cli):
    _, logged = lab.register()
    with lab.run() as by_metric:
        lab.mlflow.log_metric("accuracy", 1, model_id=logged.model_id)
    with lab.run() as by_trace, lab.mlflow.set_active_model(model_id=logged.model_id):
        lab.trace()
    assert [states(cli.audit(run))["model"] for run in (by_metric, by_trace)] == ["stored"] * 2
    lab.client.delete_logged_model(logged.model_id)
    assert [states(cli.audit(run))["model"] for run in (by_metric, by_trace)] == ["lost"] * 2


def test_a_ready_version_whose_bytes_were_collected_is_lost(lab, cli):
    name, logged = lab.register()
    shutil.rmtree(lab.folder_of(logged.model_id))
    assert states(cli.audit(f"models:/{name}@champion"))["model"] == "lost"


def test_a_recreated_model_is_not_the_version_that_the_run_used(lab, cli):
    name, _ = lab.register()
    run = lab.run_with({"model_name": name, "model_version": 1})
    assert states(cli.audit(run))["model"] == "stored"
    lab.client.delete_registered_model(name)
    lab.register(name=name)
    assert states(cli.audit(run))["model"] == "lost"


def test_a_deleted_prompt_version_is_lost(lab, cli):
    prompt = lab.mlflow.genai.register_prompt(lab.name("prompt"), "Hello {{name}}")
    with lab.run() as run:
        lab.mlflow.genai.load_prompt(prompt.uri)
    lab.client.delete_prompt_version(prompt.name, "1")
    assert states(cli.audit(run))["prompt"] == "lost"


def test_a_stage_is_a_reference(lab, cli):
    name, _ = lab.register(versions=2)
    with pytest.warns(FutureWarning):
        lab.client.transition_model_version_stage(name, 1, "Production")
    model = cli.audit(lab.run_with({"model_uri": f"models:/{name}/production"}))["components"]["model"]
    assert model["state"] == "reference" and "today version 1" in model["source"]


def test_drift_is_measured_from_the_registrys_dates(lab, cli):
    name, _ = lab.register(versions=4)
    lab.sql(f"UPDATE model_versions SET creation_time = creation_time - (5 - version) * 40 * {DAY_MS}")
    run = lab.run_with({"model_uri": f"models:/{name}@champion"})
    audit = cli.audit(run, "--horizons", "39", "41")
    assert audit["components"]["model"]["expiry_basis"].startswith("measured drift: a new version every 40")
    assert shares(audit, "artifact_coverage_pct") == [50, 0]


def test_an_alias_counts_when_observed_only_if_its_target_is_proved(lab, cli):
    only_one, either = lab.register(versions=1)[0], lab.register(versions=2)[0]
    for name, coverage in ((only_one, 50), (either, 0)):
        run = lab.run_with({"model_uri": f"models:/{name}@champion"})
        audit = cli.audit(run, "--as-of", in_days(40), "--horizons", "30")
        assert audit["horizons"][0]["basis"] == "observed"
        assert shares(audit, "artifact_coverage_pct") == [coverage]


def test_a_moved_alias_counts_in_no_forecast(lab, cli):
    name, logged = lab.register(versions=2)
    run = lab.run_with({"model_uri": f"models:/{name}@champion"})
    lab.client.set_registered_model_alias(
        name, "champion", lab.mlflow.register_model(logged.model_uri, name).version
    )
    audit = cli.audit(run, "--horizons", "0")
    assert "made after the run" in audit["components"]["model"]["source"]
    assert shares(audit, "artifact_coverage_pct") == [0]


def test_a_dataset_is_no_payload(lab, cli):
    with lab.run() as run:
        lab.mlflow.log_input(lab.mlflow.data.from_pandas(pd.DataFrame({"a": [1.0]}), name="rows"), "eval")
    request = cli.audit(run)["components"]["request_input"]
    assert request["state"] == "missing" and "no rows" in request["source"]


def test_a_table_that_is_gone_held_an_unknown_number(lab, cli):
    with lab.run() as run:
        lab.mlflow.log_table({"inputs": ["a"], "outputs": ["b"]}, "kept.parquet")
        lab.mlflow.log_table({"inputs": ["a"], "outputs": ["b"]}, "gone.json")
    (lab.folder_of(run) / "gone.json").unlink()
    audit = cli.audit(run)
    assert (states(audit)["request_input"], shares(audit, "payload_complete_pct")[0]) == ("lost", 0)
    assert (audit["decisions"], audit["uncounted"][0]["cause"]) == (1, "unreadable")


def test_a_project_maps_its_own_names(lab, cli):
    Path("tracebench.toml").write_text(
        'tables = ["scored/*.csv"]\nabsent = ["index"]\n'
        '[names]\nrandom_seed.params = "rng"\nbatch_fingerprint.tags = ["shard"]\nmodel.artifacts = ["net"]\n'
        'request_input.columns = ["Frage"]\nreference_output.columns = ["Antwort"]\n'
    )
    with lab.run({"rng": 4}, tags={"shard": "s-1"}) as run:
        lab.mlflow.log_text("weights", "net/w.bin")
        lab.mlflow.log_text("Frage;Antwort\na;b\nc;d\n", "scored/march.csv")
    audit = cli.audit(run)
    found = states(audit)
    assert [found[part] for part in ("model", "batch_fingerprint", "reference_output")] == ["stored"] * 3
    assert (audit["decisions"], found["index"]) == (2, "not_applicable")
    assert audit["components"]["random_seed"]["source"] == "param rng"


@pytest.mark.parametrize("lab", ["sqlite", "folder"], indirect=True)
def test_a_trace_with_no_spans_is_still_a_decision(lab, cli):
    with lab.run() as run:
        lab.trace()
        gone = lab.trace()
    if lab.kind == "sqlite":
        lab.sql("DELETE FROM spans WHERE trace_id = ?", gone)
    else:
        (lab.folder_of(gone) / "traces.json").unlink()
    audit = cli.audit(run)
    assert (audit["decisions"], states(audit)["request_input"]) == (2, "lost")
    assert shares(audit, "payload_complete_pct") == [50] * 3


@pytest.mark.parametrize("lab", ["sqlite", "server"], indirect=True)
def test_traces_are_read_across_pages(lab, cli, monkeypatch):
    monkeypatch.setattr("tracebench_mlflow.backends.traces.TRACES_PER_PAGE", 2)
    with lab.run() as run:
        for number in range(5):
            lab.trace(output=None if number == 0 else "answer")
    audit = cli.audit(run)
    assert (audit["decisions"], shares(audit, "payload_complete_pct")[0]) == (5, 80)


def test_status_proves_nothing_and_a_killed_run_is_audited_from_its_start(lab, cli):
    started = int(datetime.now(UTC).timestamp() * 1000) - 50 * DAY_MS
    run = lab.client.create_run(lab.experiment, start_time=started).info.run_id
    killed = cli.audit(run)
    assert shares(killed, "basis") == ["observed", "forecast", "forecast"]
    assert any("no end time" in note for note in killed["notes"])
    lab.client.set_terminated(run, "FINISHED")
    assert cli.audit(run)["horizons"] == killed["horizons"]


def test_a_model_named_by_run_is_followed(lab, cli):
    with lab.run() as training:
        lab.mlflow.sklearn.log_model(classifier(), name="clf", pip_requirements=PINNED)
    assert states(cli.audit(lab.run_with({"model": f"runs:/{training}/clf"})))["model"] == "stored"
    assert states(cli.audit(lab.run_with({"model": f"runs:/{training}/../x"})))["model"] != "stored"
    assert states(cli.audit(lab.run_with({"model": f"runs:/{'0' * 32}/clf"})))["model"] == "lost"


@pytest.mark.parametrize(
    ("params", "artifact", "state"),
    [
        ({"model_path": "s3://b/prod/model"}, "model/confusion.png", "reference"),
        ({"model_name_or_path": "org/base"}, "adapter_model.safetensors", "reference"),
        ({}, "adapter_model.safetensors", "missing"),
        ({"model_name": "org/base", "dataset.revision": "a" * 40}, "notes.txt", "reference"),
        ({"model_name": "org/base", "revision": "a" * 40}, "notes.txt", "pinned"),
        ({"model_path": "/tmp/out/net.bin"}, "net.bin", "stored"),
    ],
)
def test_a_model_counts_only_with_its_weights(lab, cli, params, artifact, state):
    with lab.run(params) as run:
        lab.mlflow.log_text("bytes", artifact)
    assert states(cli.audit(run))["model"] == state


def test_a_git_lfs_pointer_is_not_the_model(lab, cli):
    with lab.run() as run:
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
        lab.mlflow.log_text(pointer, "model.pkl")
    assert states(cli.audit(run))["model"] == "unknown"


def test_a_classifier_does_not_stand_for_a_language_model_beside_it(lab, cli):
    with lab.run() as traced:
        lab.log_model()
        lab.trace(spans=[("LLM", {})])
    with lab.run({"llm_model": "gpt-4o-2024-08-06", "prompt_name": "Support Bot"}) as named:
        lab.log_model()
    assert states(cli.audit(traced))["model"] == "missing"
    assert [states(cli.audit(named))[part] for part in ("prompt", "index")] == ["reference", "missing"]


def test_a_version_inside_a_deleted_run_counts_in_no_forecast(lab, cli):
    with lab.run() as training:
        lab.log_v2_model()
        source = lab.mlflow.get_artifact_uri("model")
    lab.client.create_registered_model("old")
    lab.client.create_model_version("old", source, training)
    run = lab.run_with({"model_uri": "models:/old/1"})
    assert shares(cli.audit(run), "artifact_coverage_pct")[0] == 50
    lab.client.delete_run(training)
    assert shares(cli.audit(run), "artifact_coverage_pct")[0] == 0


@pytest.mark.parametrize(
    ("text", "state"), [('request,output\na,"yes\nb,\n', "lost"), ("request,output\na,NA\n", "missing")]
)
def test_a_bad_table_does_not_pass(lab, cli, text, state):
    Path("tracebench.toml").write_text('tables = "t.csv"')
    with lab.run() as run:
        lab.mlflow.log_text(text, "t.csv")
    assert states(cli.audit(run))["reference_output"] == state


def test_an_external_model_is_only_a_name_and_hides_no_real_one(lab, cli):
    external = lab.mlflow.create_external_model(name="app")
    with lab.mlflow.set_active_model(model_id=external.model_id):
        with lab.run() as labelled:
            lab.trace()
        with lab.run() as calling:
            lab.trace(spans=[("LLM", {"gen_ai.response.model": "gpt-4o-2024-08-06"})])
    named = lab.run_with({"model_uri": external.model_uri})
    found = [states(cli.audit(run))["model"] for run in (labelled, named, calling)]
    assert found == ["missing", "missing", "pinned"]


def test_an_input_that_mlflow_only_printed_is_lost(lab, cli):
    with lab.run() as run:
        lab.trace({"model": object()})
    assert states(cli.audit(run))["request_input"] == "lost"


@pytest.mark.parametrize(
    ("params", "artifact", "part", "state"),
    [
        ({}, "model-00001-of-00002.safetensors", "model", "lost"),
        ({"model_name": "resnet", "revision": "a" * 40}, "notes.txt", "model", "reference"),
        ({"model_path": "/tmp/net", "model_revision": "a" * 40}, "notes.txt", "model", "reference"),
        ({"docker_image": "registry/scorer"}, "scorer/log.txt", "runtime_digest", "reference"),
        ({"index_name": "docs"}, "docs/recall.png", "index", "reference"),
        ({}, "prompt.txt.dvc", "prompt", "missing"),
        ({"batch_ids": "s3://b/ids.txt"}, "notes.txt", "batch_fingerprint", "reference"),
        ({"prompt": "word " * 99 + "wo..."}, "notes.txt", "prompt", "lost"),
    ],
)
def test_what_only_resembles_a_component_does_not_count(lab, cli, params, artifact, part, state):
    with lab.run(params) as run:
        lab.mlflow.log_text("bytes", artifact)
    assert states(cli.audit(run))[part] == state
