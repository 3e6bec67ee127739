"""Artifacts in the Registry, in projects that the key cannot see, and on older servers; and who used them."""

from pathlib import Path

import pytest

from tests.support.cli import states
from tracebench.evidence.names import Names
from tracebench.evidence.record import State, User
from tracebench.trackers.interface import AccessOptions, open_run
from tracebench_wandb.server.api import Server

WEIGHTS = {"model.safetensors": b"weights"}
REGISTRY = "wandb-registry-model"


def model_named(server, cli, name):
    server.add_run("lab", "user", config={"model": {"value": name}})
    return cli.audit("team/lab/user")["components"]["model"]


@pytest.fixture
def linked(wandb_server):
    """The second version of research/net, which is v0 of the Registry's credit."""
    maker = wandb_server.add_run("research", "maker")
    versions = [wandb_server.add_artifact(maker, "net", "model", WEIGHTS) for _ in range(2)]
    wandb_server.links[REGISTRY, "credit"] = [(versions[1], ["production"])]
    return versions[1]


@pytest.mark.parametrize(
    ("name", "state"),
    [
        (f"{REGISTRY}/credit:v0", "preserved"),
        (f"acme-org/{REGISTRY}/credit:v0", "preserved"),
        (f"{REGISTRY}/credit:production", "reference"),
        (f"{REGISTRY}/credit:v1", "lost"),
        (f"other-org/{REGISTRY}/credit:v0", "unknown"),
        ("wandb-registry-private/credit:production", "unknown"),
        ("private/net:v0", "unknown"),
        ("research/net:v7", "lost"),
        ("library/llama3:8b", "reference"),
    ],
)
def test_a_name_is_lost_only_if_its_project_can_be_seen(wandb_server, linked, cli, name, state):
    assert model_named(wandb_server, cli, name)["state"] == state


def test_a_registry_path_resolves_as_in_the_sdk(wandb_server, linked, cli):
    import wandb

    wandb_server.organizations = {"Acme": "acme-org", "Other": "other-org"}
    name = f"Acme/{REGISTRY}/credit:v0"
    assert wandb.Api().artifact(name).id == linked.id
    assert model_named(wandb_server, cli, name)["state"] == "preserved"
    ambiguous = model_named(wandb_server, cli, f"{REGISTRY}/credit:v0")
    assert ambiguous["state"] == "unknown" and "ORGANISATION/" in ambiguous["source"]


def test_a_linked_model_is_read_through_the_registry_if_its_source_is_hidden(wandb_server, linked):
    wandb_server.hidden.add("research")
    artifacts = Server(None).artifacts
    with artifacts.file_of(
        artifacts.find(f"acme-org/{REGISTRY}/credit:v0"), "model.safetensors"
    ).open() as stream:
        assert stream.read() == b"weights"


def test_an_older_server_whose_helper_run_was_deleted_still_seals_and_verifies(wandb_server, cli):
    wandb_server.features.clear()
    wandb_server.deleted_runs.add(("lab", "tracebench-store"))
    wandb_server.add_artifact(run := wandb_server.add_run("lab", "one"), "net", "model", WEIGHTS)
    assert cli("seal", "team/lab/one").code == 0
    assert [each.name for each in wandb_server.runs.values()] == ["one", "tracebench-store"]
    assert cli("verify", "team/lab/one").code == 0
    assert cli.json("audit", "team/lab")["run_count"] == 1

    # The run moves to another project, and its blobs stay where the key cannot see them.
    wandb_server.add_run("moved", "one", files=run.files, summary=run.summary)
    wandb_server.hidden.add("lab")
    assert states(cli.audit("team/moved/one"))["model"] == "unknown"


def test_a_run_reports_its_activity_and_who_used_its_model(wandb_server):
    import wandb

    Path("weights.bin").write_text("weights")
    Path("train.py").write_text("print()")
    settings = wandb.Settings(program="jobs/train.py")
    with wandb.init(project="lab", id="maker", name="first", job_type="train", settings=settings) as maker:
        maker.log({"loss": 1, "eval": {"auc": 0.5}, "note": "text"})
        maker.log_artifact("weights.bin", "net", type="model")
        maker.log_artifact("train.py", "rows", type="dataset")
        maker.log_code(".")
    for project, artifact in (("prod", "net"), ("lab", "rows")):
        wandb_server.add_run(project, "user", name="scoring", used=[wandb_server.artifact("lab", artifact)])

    run = open_run("team/lab/maker", AccessOptions())
    assert run.users().found == [User("team/prod/user", "scoring")]
    did = run.evidence(Names()).activity
    assert (did.logged_model, did.used_model, did.metrics) == (True, False, ["eval.auc", "loss"])
    assert (did.labels, did.code.state) == (["first", "train", "train.py"], State.PRESERVED)
    assert {"requirements.txt", "net/weights.bin"} <= set(did.files)
    did = open_run("team/prod/user", AccessOptions()).evidence(Names()).activity
    assert (did.logged_model, did.used_model, did.code.state) == (False, True, State.MISSING)
