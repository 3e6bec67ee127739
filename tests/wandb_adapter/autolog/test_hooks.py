"""Runs with more than one writer."""

import pytest

import tracebench
from tests.support.recordings import recorded
from tests.support.sites import folder_of


@pytest.mark.parametrize(
    "options",
    [
        {"resume_from": "first?_step=0"},
        {"id": "fork", "fork_from": "first?_step=0"},
    ],
    ids=["rewound", "forked"],
)
def test_a_job_that_sees_part_of_a_run_attaches_no_score(wandb_server, options):
    import wandb

    wandb_server.add_run("lab", "first", history=[{"_step": 0}])
    tracebench.autolog()
    with wandb.init(project="lab", **options) as run:
        run.log({"t": wandb.Table(["request", "output"], [["a", "b"]])})
    there = wandb_server.runs["lab", run.id]
    assert any(name.startswith("tracebench/capsules/") for name in there.files)
    assert not [key for key in there.summary if key.startswith("tracebench/score")]


def test_every_writer_of_a_shared_run_counts(wandb_server, cli):
    import wandb

    for count, is_primary in ((2, True), (3, False)):
        settings = wandb.Settings(mode="shared", x_primary=is_primary)
        with wandb.init(project="lab", id="job", settings=settings):
            recorded(count, weights=b"weights %d" % count)
    audit = cli.audit("team/lab/job")
    assert (audit["decisions"], audit["components"]["model"]["state"]) == (5, "preserved")


def test_what_a_forks_folder_lacks_is_unknown(wandb, cli):
    with wandb.init(fork_from="parent?_step=3") as run:
        pass
    wandb.teardown()  # wandb 0.28 can return from `finish` before it has written the run's log.
    seed = cli.audit(folder_of(run))["components"]["random_seed"]
    assert seed["state"] == "unknown" and "forked from run parent" in seed["source"]
