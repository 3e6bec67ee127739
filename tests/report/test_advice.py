"""Each fix that an audit offers is applied to its job, and must gain what it promised."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from statistics import mean

import pandas as pd
import pytest

from tests.support import warm
from tests.support.cli import shares, states
from tests.support.lab import classifier

pytestmark = pytest.mark.slow


def held(audit):
    """The share of all the evidence that counts, for a run whose decisions are alike."""
    groups = {"artifact": slice(4), "control": slice(4, 7), "payload": slice(7, 9)}
    asked = {
        name: sum(each != "not_applicable" for each in list(states(audit).values())[at])
        for name, at in groups.items()
    }
    return sum(mean(shares(audit, f"{name}_coverage_pct")) * n for name, n in asked.items()) / sum(
        asked.values()
    )


def nothing(lab):
    pass


def scoring(lab):
    lab.mlflow.log_param("model_uri", lab.logged.model_uri)
    lab.mlflow.sklearn.load_model(lab.logged.model_uri).predict([[0.0]])


def hosted(lab):
    lab.mlflow.log_param("openai_model", "gpt-4o-2024-08-06")


@pytest.mark.parametrize("job", [nothing, scoring, hosted])
def test_each_line_gains_what_it_promises(lab, cli, job):
    Path("model.safetensors").write_text("weights")
    Path("vectors").mkdir(), Path("vectors/0").write_text("vectors")
    names = {"template": "Hi {name}", "settings": {"a": 1}, "index_dir": "vectors", "seed": 1, "ids": [1]}
    names |= {"requests": ["q"], "outputs": ["a"], "mlflow": lab.mlflow, "subprocess": subprocess}
    with lab.run():
        lab.logged = lab.log_model()

    def audit_with(*lines):
        with lab.run() as run:
            job(lab)
            for line in lines:
                exec(line, names)
        return cli.audit(run)

    before = audit_with()
    first, *others = before["fixes"]
    assert first["fix"].startswith("tracebench.autolog()") and before["made_decisions"] is None
    lines = [each for each in others if each["gain_pct"]]
    assert lines
    for fix in lines:
        assert held(audit_with(fix["fix"])) - held(before) == pytest.approx(fix["gain_pct"], abs=0.01), fix
    assert first["gain_pct"] == pytest.approx(sum(each["gain_pct"] for each in lines), abs=0.01)
    if job is hosted:
        assert not re.search("safetensors|batch_ids|pip list", str(before))
        assert "--level reconstructable" in others[-1]["fix"]


JOBS = {
    "estimator": (
        "mlflow.log_param('model_uri', uri)",
        "return mlflow.sklearn.load_model(uri).predict([[x]])",
    ),
    "rules": ("", "return x > 3"),
    "hosted": (
        "mlflow.log_param('model', 'gpt-4o-2024-08-06')",
        "return openai.OpenAI().chat.completions.create(model='gpt-4o', messages=[]).choices[0].message.content",
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_autolog_gains_what_it_promises(lab, cli, checkout, provider, name):
    with lab.run():
        uri = lab.log_model().model_uri

    def audit_of(module, top="", decorator=""):
        logging, body = JOBS[name]
        source = f"import mlflow, openai, tracebench\nuri = {uri!r}\n{top}\n{decorator}\ndef decide(x):\n    {body}\n"
        decide = checkout(**{module: source}).decide
        with lab.run() as run:
            exec(logging, {"mlflow": lab.mlflow, "uri": uri})
            decide(1.0)
        return cli.audit(run)

    before = audit_of("as_it_was")
    fix = before["fixes"][0]
    after = audit_of("fixed", fix["fix"], "@tracebench.decision" * ("@tracebench.decision" in fix["fix"]))
    left = {component for each in after["fixes"] for component in each["components"]}
    assert left.isdisjoint(fix["components"]) and "autolog" not in str(after["fixes"])
    assert held(after) >= held(before) + fix["gain_pct"] - 0.01
    assert shares(after, "reconstructable_pct") == [100] * 3


def test_one_line_that_closes_everything_goes_before_autolog(lab, cli):
    with lab.run({"batch_ids": [1], "depth": 3}) as run:
        lab.log_model()
        lab.mlflow.log_text("input,prediction\n0.5,1\n", "predictions.csv")
    audit = cli.audit(run)
    assert [each["components"] for each in audit["fixes"]] == [["random_seed"]] and audit["made_decisions"]


def test_a_killed_service_is_told_to_seal_and_not_that_it_has_no_model(lab, cli):
    script = (
        "import os, signal, mlflow, tracebench, time\nfrom sklearn.dummy import DummyRegressor\ntracebench.autolog()\n"
        "print(mlflow.start_run().info.run_id, flush=True)\nDummyRegressor().fit([[0]], [1]).predict([[0]])\n"
        "time.sleep(1.5)\nos.kill(os.getpid(), signal.SIGKILL)"
    )
    environment = {**os.environ, "MLFLOW_TRACKING_URI": lab.uri}
    run = subprocess.run(
        [*warm.python(script), "-c", script], env=environment, capture_output=True, text=True
    ).stdout
    [fix] = cli.audit(run)["fixes"]
    assert fix["fix"].startswith(f"tracebench seal {run.strip()}") and set(
        states(cli.audit(run)).values()
    ) == {"unknown"}
    lab.run_with()
    assert "tracebench seal" in cli.json("audit", lab.experiment)["causes"][0]["fix"]
    cli.json("seal", run)
    assert shares(cli.audit(run)) == [100] * 3


def test_what_could_not_be_read_promises_nothing_and_is_not_blamed_on_other_runs(lab, cli):
    runs = [lab.run_with({"seed": 1}) for _ in range(3)]
    lab.sql("UPDATE runs SET artifact_uri = 'nowhere://x' WHERE run_uuid = ?", runs[0])
    [unknown] = [each for each in cli.json("audit", lab.experiment)["causes"] if each["state"] == "unknown"]
    assert (unknown["runs"], unknown["saves"], unknown["gain"]) == (1, 0, 0)
    assert [each["gain_pct"] for each in cli.audit(runs[0])["fixes"] if "model" in each["components"]] == [0]


def test_a_policy_that_is_a_pyfunc_needs_no_prompt_or_index(lab, cli, checkout, watched):
    policy = checkout(
        policy="""
        import mlflow
        class Policy(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                return (model_input.income > 3).tolist()
        """
    )
    with lab.run():
        uri = lab.mlflow.pyfunc.log_model(
            name="m", python_model=policy.Policy(), pip_requirements=[]
        ).model_uri
    with watched() as run:
        lab.mlflow.pyfunc.load_model(uri).predict(pd.DataFrame({"income": [1, 5]}))
    assert states(cli.audit(run))["prompt"] == "missing"
    cli.audit(run, "--replay", "--trust-code", "--attach")
    audit = cli.audit(run, "--require", "365", "--proved")
    assert [states(audit)[each] for each in ("prompt", "index")] == ["not_applicable"] * 2


def test_a_job_that_also_saves_its_predictions_counts_them_once(lab, cli, watched):
    with watched() as run:
        rows = pd.DataFrame({"input": [0.1, 0.9, 0.4]})
        rows["prediction"] = classifier().predict(rows.to_numpy())
        lab.mlflow.log_text(rows.to_csv(), "predictions.csv")
    audit = cli.audit(run, "--require", "365", "--replay")
    assert audit["decisions"] == 3 and "taken for a copy" in str(audit["notes"])
    assert cli.json("seal", run)["decisions"] == 0


@pytest.mark.parametrize("lab", ["sqlite", "server"], indirect=True)
def test_a_training_run_is_told_whether_its_model_lasts_and_what_used_it(lab, cli):
    name, logged = lab.register()
    users = {lab.run_with({"model_uri": f"models:/{name}@champion"}, run_name="<b>nightly")}
    with lab.run() as run:
        lab.mlflow.log_input(model=lab.mlflow.entities.LoggedModelInput(logged.model_id))
    lab.mlflow.set_active_model(model_id=logged.model_id)
    lab.trace(), lab.trace(), lab.mlflow.flush_trace_async_logging(), lab.mlflow.clear_active_model()
    lab.run_with({"model_uri": "models:/another/1"})

    audit = cli.audit(logged.run_id, "--require", "30", code=1)
    training = audit["training"]
    assert (audit["made_decisions"], audit["decisions"], audit["fixes"]) == (False, 0, [])
    assert training["model"]["lasts"] and training["environment"]["lasts"]
    assert {each["locator"]: each["traces"] for each in training["used_by"] if each["traces"]}.popitem()[
        1
    ] == 2
    assert {each["locator"] for each in training["used_by"] if not each["traces"]} == {*users, run}
    for kind in ("table", "markdown", "html", "json"):
        text = cli("audit-run", logged.run_id, "--format", kind).out
        assert "made no decisions" in text and run in text and "batch_ids" not in text
    page = cli("audit-run", logged.run_id, "--format", "html").out
    assert "&lt;b&gt;nightly" in page and "<b>nightly" not in page

    shutil.rmtree(lab.folder_of(logged.model_id))
    assert "model" in cli.audit(logged.run_id)["summary"].split("will last")[-1]
    fleet = cli.json("audit", lab.client.get_experiment(lab.experiment).name)
    assert (fleet["training_runs"], fleet["training_at_risk"], fleet["decisions"]) == (1, 1, 2)
    assert logged.run_id not in str(fleet["causes"]) and "of 2 known decisions" in fleet["summary"]
    page = cli("audit", lab.client.get_experiment(lab.experiment).name, "--format", "html").out
    assert [logged.run_id in each for each in page.split('id="training"')] == [False, True]


@pytest.mark.parametrize(
    ("name", "metrics", "file", "made"),
    [
        ("fit", ["train_loss", "test_accuracy", "f1_score"], "confusion.png", False),
        ("fit", ["accuracy"], "notes.txt", None),
        ("nightly-scoring", ["train_loss"], "notes.txt", None),
        ("fit", ["epoch", "rows_scored"], "notes.txt", None),
        ("fit", ["epoch"], "predictions.npy", None),
    ],
)
def test_a_run_made_no_decisions_only_if_it_trained_and_shows_no_scoring(lab, cli, name, metrics, file, made):
    with lab.run(run_name=name) as run:
        lab.mlflow.log_metrics(dict.fromkeys(metrics, 1)), lab.mlflow.log_text("1", file)
    assert cli.audit(run, "--require", "1", code=1)["made_decisions"] is made
