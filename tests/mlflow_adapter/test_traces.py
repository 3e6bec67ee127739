"""Production traces: they have no run, their tracker deletes them, and its queue drops them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.cli import shares, states
from tests.support.lab import every_store
from tests.support.recordings import files_holding, home

pytestmark = pytest.mark.slow


def support(lab, who="ann", **settings):
    mlflow = lab.mlflow
    with mlflow.start_span("answer") as root:
        root.set_inputs({"question": f"Is {who} covered?"})
        mlflow.update_current_trace(metadata={"mlflow.trace.user": who, "mlflow.trace.session": "talk-1"})
        for kind, asked, got in (
            ("RETRIEVER", "cover", [{"page_content": "Floods are covered."}]),
            ("TOOL", {"policy": who}, {"excess": 250}),
            (
                "LLM",
                {"model": "gpt-4o-2024-08-06", "messages": [{"content": "Be fair."}], **settings},
                "Yes.",
            ),
        ):
            with mlflow.start_span(kind.lower(), kind) as span:
                span.set_inputs(asked), span.set_outputs(got)
        root.set_outputs("Yes.")
    mlflow.flush_trace_async_logging()
    return root.trace_id


@every_store
def test_traces_with_no_run_are_audited_sealed_once_and_outlive_their_tracker(lab, cli):
    with lab.run():
        lab.trace()
    first, *others = [support(lab, f"who-{n}", temperature=0, stop=["."]) for n in range(5)]
    scope = lab.client.get_experiment(lab.experiment).name
    fleet = cli.json("audit", scope, "--require", "30", code=1)
    assert (fleet["decisions"], fleet["run_count"], cli.audit(first)["decisions"]) == (6, 2, 1)

    assert cli.json("seal", first)["decisions"] == 1
    assert [cli.json("seal", scope)["decisions"] for _ in range(2)] == [5, 0]
    lab.client.delete_traces(lab.experiment, trace_ids=[first, *others])
    shutil.rmtree(home() / "store")

    [shown] = cli.json("show", others[0])["decisions"]
    assert [(each["kind"], each["parent"], each["output"]) for each in shown["steps"]] == [
        ("span", None, "Yes."),
        ("retrieval", 1, [{"page_content": "Floods are covered."}]),
        ("tool", 1, {"excess": 250}),
        ("model", 1, "Yes."),
    ]
    assert shown["steps"][3]["settings"] == {"model": "gpt-4o-2024-08-06", "temperature": 0, "stop": ["."]}
    assert shown["session"] == "talk-1" and cli.json("audit", scope)["decisions"] == 6
    assert states(cli.audit(first))["prompt"] == "preserved"


def test_erasing_a_traces_user_erases_its_spans_and_they_are_not_sealed_again(lab, cli):
    kept, _ = support(lab, "ann-81"), support(lab, "bob-82")
    cli.json("seal", f"mlflow:{lab.experiment}")
    assert files_holding(lab.files, b"bob-82") and cli.json("erase", "--subject", "bob-82")
    assert cli.json("seal", f"mlflow:{lab.experiment}")["decisions"] == 0
    ours = [each for each in files_holding(lab.files, b"bob-82") if each.name != "traces.json"]
    assert not ours and not files_holding(home(), b"bob-82")
    assert cli.json("show", kept)["verdict"] == "verified"


def test_traces_are_grouped_by_model_and_day(lab, cli):
    old = [lab.trace() for _ in range(2)]
    model = lab.mlflow.set_active_model(name="v2").model_id
    lab.trace(), lab.mlflow.flush_trace_async_logging()
    lab.sql("UPDATE trace_info SET timestamp_ms = 1772366400000 WHERE request_id = ?", old[0])
    rows = cli.json("audit", lab.experiment)["runs"]
    assert [each["audit"]["decisions"] for each in rows] == [1] * 3
    assert rows[0]["label"]["locator"].endswith("-20260301") and rows[2]["label"]["locator"].endswith(model)
    assert cli.audit(rows[0]["label"]["locator"])["decisions"] == 1


def test_opentelemetry_spans_under_an_http_root_are_sealed_and_shown(lab, cli):
    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.request.top_p": 0.5,
        "gen_ai.input.messages": [{"role": "user", "parts": [{"content": "Why?"}]}],
        "gen_ai.output.messages": [{"role": "assistant", "parts": [{"content": "So."}]}],
    }
    with (
        lab.mlflow.start_span("POST /chat", attributes={"http.route": "/chat"}) as root,
        lab.mlflow.start_span("chat", attributes=call),
    ):
        pass
    lab.mlflow.flush_trace_async_logging()
    cli("show", root.trace_id).refused(2, f"tracebench seal {root.trace_id}")
    cli.json("seal", root.trace_id)
    [shown] = cli.json("show", root.trace_id)["decisions"]
    assert shown["request"]["value"] == call["gen_ai.input.messages"]
    assert shown["output"]["value"] == call["gen_ai.output.messages"]
    assert shown["steps"][1]["settings"] == {"top_p": 0.5}


def test_a_calls_own_settings_are_its_config(lab, cli):
    given = {"model_name": "gpt-4o-2024-08-06", "temperature": 0, "seed": 7}
    with lab.run({"team": "claims"}) as run:
        trace = lab.trace(spans=[("CHAT_MODEL", {"invocation_params": given})])
    assert [states(cli.audit(run))[each] for each in ("model", "random_seed")] == ["pinned", "stored"]
    cli.json("seal", run)
    [shown] = cli.json("show", trace)["decisions"]
    assert json.loads(shown["components"]["config"][-1]["text"]) == given


def test_old_traces_that_are_linked_to_a_watched_run_do_not_get_its_runtime(lab, cli, watched):
    old = lab.trace()
    lab.mlflow.flush_trace_async_logging()
    with watched() as run:
        lab.client.link_traces_to_run([old], run)
    [shown] = cli.json("show", run)["decisions"]
    assert shown["proof"]["sealed"] == "after_the_fact"
    assert states(cli.audit(run))["runtime_digest"] == "missing"
    assert cli.json("audit", lab.experiment)["decisions"] == 1


@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_burst_that_overflows_the_export_queue_is_counted_in_full(ran, cli, empty_database, in_a_run):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{shutil.copy(empty_database, Path('t.db').absolute())}"
    ran(
        f"""
        import contextlib, os, mlflow
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("e", os.environ["WORLD"] + "/artifacts"))
        with mlflow.start_run() if {in_a_run} else contextlib.nullcontext():
            for number in range(150):
                with mlflow.start_span("answer") as span:
                    span.set_inputs(number), span.set_outputs("Yes.")
        """,
        environment={
            "MLFLOW_ASYNC_TRACE_LOGGING_MAX_QUEUE_SIZE": "5",
            "MLFLOW_ASYNC_TRACE_LOGGING_MAX_WORKERS": "1",
            "MLFLOW_ENABLE_ASYNC_TRACE_LOGGING": "true",
            "TRACEBENCH_RAISE_ERRORS": "0",
            "TRACEBENCH_EXPERIMENT": "e",
        },
    )
    import mlflow

    assert len(mlflow.MlflowClient().search_traces(["1"], max_results=500, include_spans=False)) < 150
    [row] = cli.json("audit", "e")["runs"]
    assert row["audit"]["decisions"] == 150
    request = row["audit"]["components"]["request_input"]
    assert request["state"] == ("lost" if in_a_run else "preserved")
    assert (shares(row["audit"], "payload_complete_pct") == [100] * 3) == (not in_a_run)
