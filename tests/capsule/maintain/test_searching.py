"""Which decisions an erasure matches."""

import mlflow
import pytest

import tracebench
from tests.support.recordings import files_holding, home, recorded
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.writer import RunWriter
from tracebench.settings.config import load_settings
from tracebench.trackers.interface import active_run


def record_rows(rows, within=None):
    writer = RunWriter(load_settings(None), Faults(raise_errors=True), active_run())
    ids = writer.add_batch(writer.context_id, rows, None, within=within)
    writer.close()
    return ids


def traced_request(user):
    with mlflow.start_span("root") as root:
        mlflow.update_current_trace(metadata={"mlflow.trace.user": user})
        root.set_inputs("question")
        root.set_outputs("answer")
        [call] = record_rows([(f"tokens of {user}", "more tokens", None)], root.trace_id)
    return root.trace_id, call


def test_it_always_says_how_many_decisions_have_no_subject(cli):
    _, ids = recorded()
    with tracebench.record() as rec:
        rec.decisions(["a", "b"], ["c", "d"])
    for arguments in (["--subject", "nobody"], ["--subject", "person-1"], ["--decision", ids[0]]):
        assert cli.json("erase", *arguments, "--dry-run")["decisions_without_subject"] == 2
        assert "2 decisions with no subject" in cli("erase", *arguments).out


def test_a_decision_about_several_people_is_erased_whole_and_says_so(cli):
    [both] = record_rows([("ann and bob", "yes", ("ann", "bob"))])
    assert cli.json("erase", "--subject", "bob", "--dry-run")["runs"][0]["about_several"] == [both]
    assert "erased for all of them" in cli("erase", "--subject", "bob").out
    assert not files_holding(home(), b"ann and bob")


@pytest.mark.slow
@pytest.mark.parametrize("by", ["subject", "trace id"])
def test_a_model_call_is_erased_with_the_unsealed_trace_around_it(lab, cli, by):
    with lab.run():
        (trace, call), _ = traced_request("ann"), traced_request("bob")
    result = cli.json("erase", *(["--subject", "ann"] if by == "subject" else ["--decision", trace]))
    assert result["runs"][0]["decisions"] == result["runs"][0]["within_requests"] == [call]
    assert trace in result["other_copies"][0] and result["decisions_without_subject"] == 0
    for place in (home(), lab.files):
        assert not files_holding(place, b"tokens of ann") and files_holding(place, b"tokens of bob")


@pytest.mark.slow
@pytest.mark.parametrize("by", ["--subject", "--decision"])
def test_a_model_call_is_erased_with_a_sealed_trace_that_the_tracker_has_lost(lab, cli, by):
    with lab.run() as run:
        trace, call = traced_request("ann")
    cli.json("seal", run)
    lab.client.delete_traces(lab.experiment, trace_ids=[trace])
    [sealed] = [each["id"] for each in cli.json("show", run)["decisions"] if each["origin"]]
    result = cli.json("erase", by, "ann" if by == "--subject" else sealed)
    assert result["runs"][0]["decisions"] == sorted([sealed, call])
    assert not files_holding(lab.files, b"tokens of ann")


@pytest.mark.parametrize("lab", ["server"], indirect=True)
def test_model_calls_whose_traces_cannot_be_listed_are_not_reached(lab, cli, faulty_proxy):
    lab.mlflow.set_tracking_uri(faulty_proxy.uri)
    with lab.run() as run:
        traced_request("ann")
    faulty_proxy.faults["traces"] = 500
    [problem] = cli.json("erase", run, "--subject", "ann", code=3)["problems"]
    assert "subject is unknown" in problem["message"]
