"""Jobs under autologging. One that needs its own process, for its imports or its exit, uses `job`; the rest use `here`."""

import os
import shutil
import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import tracebench
from tests.support import warm
from tests.support.cli import ROOT, shares, states
from tests.support.lab import classifier
from tests.support.recordings import home
from tests.support.servers import free_port
from tracebench.process.session import SESSION

pytestmark = pytest.mark.slow

on_server = pytest.mark.parametrize("lab", ["server"], indirect=True)
PRELUDE = """
import mlflow, numpy as np
URI = "models:/credit@champion"
ROWS = np.array([[0.1], [0.9]])
"""


def job(lab, script, *arguments, code=0, **variables):
    if not isinstance(script, Path):
        Path("job.py").write_text(PRELUDE + textwrap.dedent(script))
        script = "job.py"
    environment = {**os.environ, "MLFLOW_TRACKING_URI": lab.uri, "TRACEBENCH_AUTOLOG": "1", **variables}
    environment.setdefault("TRACEBENCH_EXPERIMENT", lab.client.get_experiment(lab.experiment).name)
    done = subprocess.run(
        [*warm.python("mlflow sklearn"), script, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == code, done.stderr
    done.warnings = [line for line in done.stderr.splitlines() if "TraceBench" in line]
    return done


@pytest.fixture
def here(lab, caplog, capsys):
    """Runs a job in this process. Stopping the session stands in for the job's exit."""

    def run(script, **variables):
        os.environ.update(TRACEBENCH_EXPERIMENT=lab.client.get_experiment(lab.experiment).name, **variables)
        tracebench.autolog()
        try:
            exec(PRELUDE + textwrap.dedent(script), {"__name__": "__main__"})
        finally:
            SESSION.stop()
            for name in variables:
                del os.environ[name]
        warnings = [line for line in caplog.messages if "TraceBench" in line]
        return SimpleNamespace(stdout=capsys.readouterr().out, warnings=warnings)

    return run


def runs(lab):
    return {run.info.run_name: run for run in reversed(lab.client.search_runs([lab.experiment]))}


def newest(lab):
    return lab.client.search_runs([lab.experiment])[0]


def strictly(lab):
    """The oldest MLflow that we support can only pickle."""
    return ["--strict"] + ["--trust-code"] * (not hasattr(lab.mlflow.sklearn, "SERIALIZATION_FORMAT_SKOPS"))


def attached(run):
    return run.data.tags.get("tracebench.audit.replayable_365d")


@on_server
def test_an_unmodified_scoring_script_outlives_its_alias_and_its_version(lab, cli):
    job(lab, ROOT / "examples/train_credit_model.py")
    assert attached(newest(lab)) == "none" and cli.audit(newest(lab).info.run_id)["decisions"] == 0
    assert job(lab, ROOT / "examples/score_applications.py").warnings == []
    scoring = newest(lab)
    assert (scoring.info.status, attached(scoring)) == ("FINISHED", "all")
    assert scoring.data.tags["tracebench.runtime"].startswith("sha256:")
    assert job(lab, ROOT / "examples/gate_evaluation.py").warnings == []
    assert newest(lab).data.metrics["tracebench_replay_sufficient_pct_365d"] == 100

    old = lab.client.get_model_version("credit", 1)
    with lab.run():
        lab.client.set_registered_model_alias(
            "credit", "champion", lab.log_model(registered_model_name="credit").registered_model_version
        )
    lab.client.delete_model_version("credit", 1)
    shutil.rmtree(lab.folder_of(old.source.removeprefix("models:/")))
    shutil.rmtree(home() / "store")

    audit = cli.audit(scoring.info.run_id, "--strict")
    assert (audit["decisions"], shares(audit)) == (3, [100] * 3)
    assert "models:/credit@champion = models:/credit/1" in audit["components"]["model"]["source"]
    assert cli.json("replay", scoring.info.run_id, *strictly(lab))["covered"] == 3
    lab.client.delete_registered_model("credit")


@on_server
def test_an_unmodified_transformers_script_audits_whole_and_replays_exact(lab, cli):
    from tests.support import models

    models.gpt2().save_pretrained("model")
    models.tokenizer().save_pretrained("model")
    done = job(lab, ROOT / "examples/write_letters.py", "model")
    shutil.rmtree("model")
    run = newest(lab)
    assert (done.warnings, attached(run)) == ([], "all")
    assert cli.json("replay", run.info.run_id, "--strict")["covered"] == 2
    assert "text" in next(tracebench.read_decisions(run.info.run_id)).output


def test_every_way_that_a_run_ends_is_sealed_and_audited(lab, cli):
    lab.register(name="credit")
    done = job(
        lab,
        """
        import threading, multiprocessing, tracebench
        tracebench.autolog()
        model = mlflow.sklearn.load_model(URI)
        with mlflow.start_run(run_name="resumed") as first:
            model.predict(ROWS)
        with mlflow.start_run(first.info.run_id):
            model.predict_proba(X=ROWS)
        try:
            with mlflow.start_run(run_name="failed"):
                for worker in (threading.Thread, multiprocessing.Process):
                    each = worker(target=model.predict, args=(ROWS,))
                    each.start()
                    each.join()
                1 / 0
        except ZeroDivisionError:
            pass
        client = mlflow.MlflowClient()
        client.set_terminated(client.create_run(first.info.experiment_id, run_name="by-client").info.run_id)
        mlflow.start_run(run_name="outer")
        model.predict(ROWS)
        mlflow.start_run(run_name="inner", nested=True)
        model.predict(ROWS[:1])
        raise SystemExit(5)
        """,
        code=5,
        TRACEBENCH_AUTOLOG="",
    )
    assert done.warnings == []
    found = runs(lab)
    assert (found["failed"].info.status, attached(found["by-client"])) == ("FAILED", "none")
    for name, decisions in (("resumed", 4), ("failed", 4), ("outer", 2), ("inner", 1)):
        assert attached(found[name]) == "all", name
        assert cli.json("replay", found[name].info.run_id, *strictly(lab))["covered"] == decisions


def test_prompts_seeds_and_traces_become_evidence_and_a_hosted_model_is_not_replayable(lab, cli, here):
    lab.mlflow.genai.register_prompt("support", "Answer: {{question}}")
    lab.mlflow.genai.set_prompt_alias("support", "live", 1)
    done = here(
        """
        np.random.seed(11)
        with mlflow.start_run():
            mlflow.log_param("prompt_uri", "prompts:/support@live")
            with mlflow.start_span("chat", span_type="CHAT_MODEL") as span:
                mlflow.genai.load_prompt("prompts:/support@live")
                span.set_inputs({"model": "gpt-4o", "temperature": 0, "question": "why"})
                span.set_outputs({"model": "gpt-4o-2024-08-06", "answer": "because"})
            mlflow.MlflowClient().delete_prompt_version("support", "1")
        """,
    )
    run = newest(lab).info.run_id
    lab.client.delete_traces(lab.experiment, max_timestamp_millis=1 << 50)
    audit = cli.audit(run, "--require", "365", "--level", "reconstructable")
    assert (done.warnings, audit["decisions"], shares(audit)) == ([], 1, [0] * 3)
    assert [states(audit)[part] for part in ("model", "prompt", "random_seed")] == [
        "pinned",
        "preserved",
        "preserved",
    ]
    [dossier] = cli.json("show", run)["decisions"]
    loads = 2 if lab.mlflow.__version__.startswith("3.1.") else 1  # It loads a prompt again to link it.
    assert [part["text"] for part in dossier["components"]["prompt"]] == ["Answer: {{question}}"] * loads
    assert "reconstructed, not re-executed" in cli("replay", run).out


def test_pickles_need_trust_subjects_are_kept_and_a_refitted_model_is_not_the_pinned_one(lab, cli, here):
    lab.register(name="credit")
    here(
        """
        import pandas as pd, pickle
        from sklearn.ensemble import RandomForestClassifier

        class Lottery(mlflow.pyfunc.PythonModel):
            def predict(self, context, model_input, params=None):
                return model_input.assign(draw=np.random.rand(len(model_input)))

        with mlflow.start_run(run_name="pyfunc"):
            uri = mlflow.pyfunc.log_model(name="m", python_model=Lottery(), pip_requirements=["numpy==2"]).model_uri
            people = pd.DataFrame({"who": ["ann", "bob"], "age": np.array([30, 40], "i4")}, index=["x", "y"])
            mlflow.pyfunc.load_model(uri).predict(people)
        with mlflow.start_run(run_name="forest"):
            forest = RandomForestClassifier(3).fit(ROWS, [0, 1])
            trusted = {"skops_trusted_types": ["sklearn.tree._tree.Tree"], "pip_requirements": ["numpy==2"]}
            for name in ("used", "unused"):
                logged = mlflow.sklearn.log_model(forest, name=name, registered_model_name=name, **trusted)
            mlflow.sklearn.load_model("models:/used/latest").predict_proba(ROWS)
        with mlflow.start_run(run_name="refitted"):
            model = mlflow.sklearn.load_model(URI)
            assert b"tracebench" not in pickle.dumps(model)
            model.fit(ROWS, [1, 0]).predict(ROWS)
        """,
        TRACEBENCH_SUBJECT_COLUMN="who",
    )
    found = {name: run.info.run_id for name, run in runs(lab).items()}
    assert "--trust-code" in cli("replay", found["pyfunc"]).out
    assert cli.json("replay", found["pyfunc"], "--trust-code", "--strict")["covered"] == 2
    assert states(cli.audit(found["pyfunc"]))["index"] == "missing"
    assert cli.json("show", found["pyfunc"], "--subject", "bob")["decisions"][0]["request"]["value"] == {
        "who": "bob",
        "age": 40,
    }
    assert cli.json("replay", found["forest"], "--strict", "--attach")["covered"] == 2
    assert [
        cli("audit-run", f"models:/{name}/1", "--require", "365").code for name in ("used", "unused")
    ] == [0, 1]
    assert "as it was in memory" in cli.audit(found["refitted"])["components"]["model"]["source"]
    assert cli.json("replay", found["refitted"], "--strict")["covered"] == 2


SCORING = """
with mlflow.start_run():
    model = mlflow.pyfunc.load_model(URI)
    for _ in range(3):
        print(model.predict(ROWS))
"""


@pytest.mark.cold
def test_mlflows_own_autologging_still_sees_a_library_that_is_imported_after_our_line(lab, cli):
    job(
        lab,
        f"""
        import tracebench
        mlflow.autolog(log_models=False, log_datasets=False)
        tracebench.autolog()
        from sklearn.dummy import DummyRegressor
        with mlflow.start_run(experiment_id="{lab.experiment}"):
            DummyRegressor().fit(ROWS, [0, 1]).predict(ROWS)
        """,
        TRACEBENCH_AUTOLOG="",
    )
    run = newest(lab)
    assert run.data.params["strategy"] == "mean"
    assert cli.json("replay", run.info.run_id)["counts"] == {"exact": 2}


def test_a_job_that_turns_tracing_off_is_sealed_with_no_complaint(lab, cli):
    done = job(
        lab,
        f"""
        from sklearn.dummy import DummyRegressor
        mlflow.tracing.disable()
        with mlflow.start_run(experiment_id="{lab.experiment}"):
            DummyRegressor().fit(ROWS, [0, 1]).predict(ROWS)
        """,
    )
    assert not done.warnings and "flush" not in done.stderr
    assert shares(cli.audit(newest(lab).info.run_id)) == [100] * 3


@pytest.mark.cold
def test_installed_but_not_enabled_it_changes_no_run_and_loads_no_core(lab):
    lab.register(name="credit")
    evaluating = """
mlflow.models.evaluate(URI, ROWS, targets=np.array([0, 1]), model_type="regressor")
import sys
assert "tracebench.settings.config" not in sys.modules
"""
    job(lab, SCORING + evaluating, TRACEBENCH_AUTOLOG="0")
    assert "tracebench" not in str(
        [run.data.to_dictionary()["tags"].keys() | run.data.metrics.keys() for run in runs(lab).values()]
    )
    assert not home().exists()


def test_a_store_that_cannot_be_written_warns_once_and_the_audit_shows_the_gap(lab, cli):
    lab.register(name="credit")
    home().write_text("not a folder")
    done = job(lab, SCORING)
    assert done.stdout.count("[0 1]") == 3 and len(done.warnings) == 1
    assert (
        states(cli.audit(newest(lab).info.run_id))["request_input"] == "unknown"
        and attached(newest(lab)) == "unknown"
    )
    assert "Error" in job(lab, SCORING, code=1, TRACEBENCH_RAISE_ERRORS="1").stderr


def test_a_shared_store_that_is_down_leaves_a_gap_that_seal_closes(lab, cli, here):
    lab.register(name="credit")
    down = {"TRACEBENCH_STORE": "s3://evidence", "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    [warning] = here(SCORING, **down).warnings
    run = newest(lab)
    assert "tracebench seal" in warning and attached(run) == "unknown"
    cli.json("seal", run.info.run_id)
    assert shares(cli.audit(run.info.run_id)) == [100] * 3


def test_a_bug_or_a_hang_of_ours_does_not_fail_the_job(lab, cli):
    lab.register(name="credit")
    sabotage = """
import time, tracebench.capsule.format.rows, tracebench.audit.assessment
tracebench.capsule.format.rows.split = None
tracebench.audit.assessment.attach_audit = lambda *arguments: time.sleep(1000)
"""
    done = job(lab, sabotage + SCORING, TRACEBENCH_FINISH_SECONDS="6")
    audit = cli.audit(newest(lab).info.run_id)
    assert (done.stdout.count("[0 1]"), audit["decisions"], states(audit)["request_input"]) == (3, 6, "lost")


def test_an_mlflow_without_our_hook_points_turns_autologging_off(lab):
    done = job(
        lab,
        """
        import tracebench
        del mlflow.tracking.fluent._get_latest_active_run
        tracebench.autolog()
        client = mlflow.MlflowClient()
        client.set_terminated(client.create_run("0").info.run_id)
        """,
        TRACEBENCH_AUTOLOG="",
    )
    assert len(done.warnings) == 1 and "autologging is off" in done.warnings[0] and not home().exists()


def test_a_service_seals_in_segments_while_it_runs(lab, cli):
    lab.register(name="credit")
    job(
        lab,
        """
        import os, time
        model = mlflow.pyfunc.load_model(URI)
        model.predict(ROWS)
        while not any('"segments":1' in str(run.data.tags) for run in mlflow.search_runs(output_format="list")):
            time.sleep(0.2)
        os.kill(os.getpid(), 9)
        """,
        code=-9,
        TRACEBENCH_SEGMENT_SECONDS="0.2",
    )
    result = cli.json("verify", newest(lab).info.run_id)
    assert (result["decisions"], result["complete"]) == (2, False)


def test_a_watched_pipeline_still_pickles_and_autologs_and_a_refitted_step_is_sealed_anew(lab, cli, here):
    here(
        """
        import pickle, random
        from sklearn.base import clone
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        fitted = make_pipeline(StandardScaler(), LogisticRegression()).fit(ROWS, [0, 1])
        mlflow.sklearn.save_model(fitted, "saved", pip_requirements=["numpy==2"])
        model = mlflow.sklearn.load_model("saved")
        assert pickle.loads(pickle.dumps(random.seed)) is random.seed and not hasattr(model, "transform")
        with mlflow.start_run(run_name="copied"):
            assert list(pickle.loads(pickle.dumps(model.predict))(ROWS)) == list(model.predict(ROWS))
        with mlflow.start_run(run_name="whole"):
            model.predict(ROWS)
        with mlflow.start_run(run_name="step"):
            model[-1].fit(ROWS, [1, 0])
            model.predict(ROWS)
        mlflow.sklearn.autolog(log_models=False)
        with mlflow.start_run(run_name="autologged"):
            clone(model).fit(ROWS, [0, 1])

        mlflow.sklearn.save_model(fitted[-1], "last", pip_requirements=["numpy==2"])
        last = mlflow.sklearn.load_model("last")
        mlflow.sklearn.autolog(disable=True)
        with mlflow.start_run(run_name="after"):
            last.predict(ROWS)

        class Own:
            def predict(self, rows):
                return rows

        import cloudpickle
        mlflow.sklearn.save_model(Own(), "own", serialization_format="cloudpickle", pip_requirements=[])
        assert list(pickle.loads(cloudpickle.dumps(mlflow.sklearn.load_model("own"))).predict([1])) == [1]
        """,
    )
    found = runs(lab)
    assert [attached(found[name]) for name in ("whole", "step", "after")] == ["all"] * 3
    copied = cli.audit(found["copied"].info.run_id)
    assert (copied["decisions"], shares(copied)[0]) == (4, 100)
    assert "standardscaler__copy" in found["autologged"].data.params


def test_a_model_call_inside_a_trace_is_erased_with_the_traces_user(lab, cli, watched):
    model = classifier()
    with watched() as run, lab.mlflow.start_span("request") as span:
        span.set_inputs("question")
        model.predict([[0.123456]])
        lab.mlflow.update_current_trace(metadata={"mlflow.trace.user": "ann"})
        span.set_outputs("answer")
    assert len(cli.json("erase", "--subject", "ann")["runs"][0]["decisions"]) == 2
    assert [each.request for each in tracebench.read_decisions(run)] == [None, None]


def test_a_logged_model_does_not_come_to_require_tracebench(lab):
    job(
        lab,
        """
        from sklearn.dummy import DummyClassifier
        mlflow.sklearn.save_model(DummyClassifier().fit(ROWS, [0, 1]), "saved", input_example=ROWS)
        """,
    )
    required = Path("saved/requirements.txt").read_text()
    assert "scikit-learn" in required and "tracebench" not in required
    assert not lab.client.search_runs([lab.experiment])


def test_a_downloaded_folder_is_named_by_its_registered_model_meta(lab, cli, watched):
    lab.mlflow.sklearn.save_model(classifier(), "saved", pip_requirements=[])
    Path("saved/registered_model_meta").write_text("model_name: credit\nmodel_version: '3'\n")
    with watched() as run:
        lab.mlflow.pyfunc.load_model("saved").predict([[0.5]])
    assert "saved = models:/credit/3" in cli.audit(run)["components"]["model"]["source"]
