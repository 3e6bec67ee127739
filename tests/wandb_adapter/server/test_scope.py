"""Fleet audits of a project on a server."""

import json

import pytest

from tests.support.cli import states

WEIGHTS = {"model.safetensors": b"weights"}
ROWS = json.dumps({"columns": ["request", "output"], "data": [["a", "b"]]}).encode()


def add_scoring_run(server, id):
    table = {"_type": "table-file", "path": "media/table/t.table.json"}
    run = server.add_run(
        "lab",
        id,
        config={"seed": {"value": 1}, "prompt": {"value": "shared/wording:live"}},
        files={"requirements.txt": b"torch==2.0.0\n", table["path"]: ROWS},
        history=[{"_step": 0, "_timestamp": 1, "t": table}],
        summary={"_step": 0, "_runtime": 1},
    )
    server.add_artifact(run, f"net-{id}", "model", WEIGHTS)
    return run


@pytest.fixture
def run(wandb_server):
    maker = wandb_server.add_run("shared", "maker")
    wandb_server.add_artifact(maker, "wording", "prompt", {"prompt.txt": b"Hi"}, ["live"])
    return add_scoring_run(wandb_server, "one")


def audited(cli, *flags):
    """The number of runs that were reused, and the first run's audit without its date."""
    fleet = cli.json("audit", "team/lab", *flags)
    return fleet["unchanged_runs"], fleet["runs"][0]["audit"] | {"as_of": None}


def test_a_second_pass_asks_twice_for_each_run_and_fetches_a_byte_of_each_object(wandb_server, run, cli):
    add_scoring_run(wandb_server, "two")
    _, first = audited(cli)
    wandb_server.requests.clear()
    wandb_server.bytes_sent = 0
    assert audited(cli) == (2, first)
    assert {name for name, count in wandb_server.requests.items() if count > 1} == {
        "RunFiles",
        "RunLineage",
        "download",
    }
    assert wandb_server.bytes_sent == wandb_server.requests["download"]


CHANGES = {
    "config": lambda server, run: run.config.pop("seed"),
    "history": lambda server, run: run.history.append({"_step": 1, "_timestamp": 2}),
    "new file": lambda server, run: run.files.update({"config.json": b"{}"}),
    "overwrite of one size": lambda server, run: run.files.update({"requirements.txt": b"torch>=2.0.0\n"}),
    "ttl": lambda server, run: setattr(run.logged[0], "ttl", 86400 * 40),
    "manifest in the bucket": lambda server, run: setattr(run.logged[0], "manifest", b'{"contents": {}}'),
    "deleted version": lambda server, run: server.delete_artifact(run.logged[0]),
    "later version": lambda server, run: server.add_artifact(
        server.runs["shared", "maker"], "wording", "prompt", {"prompt.txt": b"Ho"}
    ),
    "lost access": lambda server, run: server.hidden.add("shared"),
    "regained access": lambda server, run: server.hidden.clear(),
}


def test_every_change_to_what_was_read_is_seen(wandb_server, run, cli):
    audited(cli)
    for name, change in CHANGES.items():
        assert audited(cli)[0] == 1, f"before: {name}"
        change(wandb_server, run)
        assert audited(cli)[0] == 0, name


@pytest.mark.parametrize("why", ["running", "no etag", "failed request"])
def test_a_result_that_cannot_be_checked_is_not_reused(wandb_server, run, cli, why):
    run.state = "running" if why == "running" else run.state
    wandb_server.sends_etags = why != "no etag"
    if why == "failed request":
        wandb_server.fail("RunSampledHistory", 403, times=1)
    assert [audited(cli)[0] for _ in range(2)] == [0, 0]


def test_a_run_is_sealed_once_and_a_blob_lost_behind_the_server_is_seen(wandb_server, run, cli):
    def capsules():
        return {name: data for name, data in run.files.items() if name.startswith("tracebench/capsules/")}

    audited(cli, "--seal")
    sealed = capsules()
    wandb_server.requests.clear()
    audited(cli, "--seal")
    assert sealed and capsules() == sealed and not wandb_server.requests["CreateArtifact"]
    (_, audit), (reused, _) = audited(cli), audited(cli)
    assert (reused, audit["decisions"], states(audit)["model"]) == (1, 1, "preserved")
    blobs = wandb_server.artifact("lab", "tracebench-blobs")
    blobs.files = {name: data.replace(b"weights", b"damaged") for name, data in blobs.files.items()}
    reused, audit = audited(cli)
    assert (reused, states(audit)["model"]) == (0, "lost")
