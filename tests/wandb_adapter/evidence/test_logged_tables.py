"""Each row that a job logged is one decision: in a folder, on a server, and in the job's own audit."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.cli import shares, states
from tests.support.sites import folder_of
from tracebench_wandb.autolog.hooks import watch_run

COLUMNS = ["request", "output"]


def increments_that_repeat(wandb, run):
    table = wandb.Table(COLUMNS, log_mode="INCREMENTAL")
    for _ in range(3):
        table.add_data("a", "b")
        run.log({"increments": table})
    return 3


def a_new_mutable_table_each_epoch(wandb, run):
    for epoch in "ab":
        table = wandb.Table([*COLUMNS], log_mode="MUTABLE")
        for number in range(2):
            table.add_data(f"{epoch}{number}", "b")
            run.log({"mutable": table})
        table.add_column("score", [1, 0])
        run.log({"mutable": table})
    return 4


def one_table_under_two_keys(wandb, run):
    run.log({"last": (table := wandb.Table(COLUMNS, [["c", "d"]]))})
    run.summary["best"] = table
    return 1


def tables_in_a_list(wandb, run):
    run.log({"list": [wandb.Table(COLUMNS, [[request, "b"]]) for request in "ef"]})
    return 2


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_each_row_counts_once_however_its_table_was_logged(wandb_server, wandb, cli, mode):
    ways = [
        increments_that_repeat,
        a_new_mutable_table_each_epoch,
        one_table_under_two_keys,
        tables_in_a_list,
    ]
    with wandb.init(project="lab", mode=mode) as run:
        rows = sum(way(wandb, run) for way in ways)
    audit = cli.audit(folder_of(run) if mode == "offline" else f"team/lab/{run.id}")
    assert (audit["decisions"], shares(audit, "payload_complete_pct")[0]) == (rows, 100)


def test_rows_cut_from_an_increment_stay_in_the_denominator(wandb, cli, tmp_path):
    with wandb.init() as run:
        run.log({"t": (table := wandb.Table(COLUMNS, [[0, 0]], log_mode="INCREMENTAL"))})
        for number in range(10_003):
            table.add_data(number, number)
        run.log({"t": table})
    shutil.rmtree(tmp_path / "data")
    audit = cli.audit(folder_of(run))
    assert (audit["decisions"], states(audit)["request_input"]) == (10_004, "unknown")


def test_the_word_that_stands_for_a_media_cell_is_not_taken_for_the_request(wandb, cli):
    with wandb.init() as run:
        run.log({"t": wandb.Table(COLUMNS, [[wandb.Html("<p>"), label] for label in ("Image", "Text")])})
    assert [states(cli.audit(folder_of(run)))[part] for part in ("request_input", "reference_output")] == [
        "unknown",
        "stored",
    ]
    assert cli("seal", folder_of(run)).code == 0
    audit = cli.audit(folder_of(run))
    assert (audit["decisions"], shares(audit, "payload_coverage_pct")[0]) == (2, 50)


def test_a_declared_table_counts_in_every_version_of_its_artifact(wandb, cli):
    Path("tracebench.toml").write_text('tables = ["answers/*.csv"]')
    with wandb.init() as run:
        for request in "abb":
            Path("rows.csv").write_text(f"request,output\n{request},yes\n")
            run.log_artifact("rows.csv", "answers", type="evaluation")
    assert cli.audit(folder_of(run))["decisions"] == 2


def test_a_table_in_the_last_open_step_is_sealed_and_the_history_gains_no_row(wandb_server, wandb, cli):
    for name, step in (("open", 5), ("committed", None)):
        with wandb.init(project="lab", id=name, mode="online") as run:
            watch_run(run)
            run.log({"t": wandb.Table(COLUMNS, [["a", "b"]])}, step=step)
        assert states(cli.audit(f"team/lab/{name}"))["request_input"] == "preserved"
        assert [row["_step"] for row in wandb_server.runs["lab", name].history] == [step or 0]


def test_a_resumed_offline_job_seals_each_row_once_and_audits_every_attempt(wandb, cli):
    for year in (2020, 2021):
        with wandb.init(id="job") as run:
            watch_run(run)
            run.log({"t": wandb.Table(COLUMNS, [[year, "b"]])})
        wandb.teardown()
        folder = folder_of(run).rename(folder_of(run).with_name(f"offline-run-{year}0101_000000-job"))
    in_job, later = json.loads((folder / "files/tracebench/audit.json").read_text()), cli.audit(folder)
    assert (in_job["decisions"], later["decisions"], cli.json("verify", folder)["decisions"]) == (2, 2, 2)
    assert states(in_job) == states(later)


def test_a_resumed_online_job_seals_each_row_once_and_scores_no_single_attempt(
    wandb_server, wandb, cli, caplog
):
    for year in (2020, 2021):
        with wandb.init(project="lab", id="job", resume="allow", mode="online") as run:
            watch_run(run)
            run.log({"t": wandb.Table(COLUMNS, [[year, "b"]])})
        folder_of(run).rename(folder_of(run).with_name(f"run-{year}0101_000000-job"))
    assert (cli.audit("team/lab/job")["decisions"], cli.json("verify", "team/lab/job")["decisions"]) == (2, 2)
    assert "tracebench audit-run team/lab/job --attach" in caplog.text


def test_a_joined_table_is_an_unknown_number(wandb, cli):
    with wandb.init(project="lab", mode="offline") as run:
        halves = [wandb.Table(["id", column], [[1, "a"]]) for column in COLUMNS]
        run.log({"plain": wandb.Table(COLUMNS, [["c", "d"]]), "joined": wandb.JoinedTable(*halves, "id")})
    audit = cli.audit(folder_of(run))
    assert (audit["decisions"], len(audit["uncounted"]), shares(audit)) == (1, 1, [0] * 3)


@pytest.mark.parametrize("site", ["wandb-folder", "wandb-server"], indirect=True)
def test_a_file_of_predictions_is_found_once_and_a_dataset_is_not(site, cli):
    import wandb

    Path("answers.csv").write_text("question,answer,town\nWhy?,So.,Leeds\nHow?,Thus.,York\n")
    Path("qa.csv").write_text("question,answer\nWho?,She.\n")
    with site.job() as job:
        wandb.run.log_artifact("answers.csv", "nightly", type="results")
        wandb.run.log_artifact("qa.csv", "qa", type="dataset")
        wandb.run.save("answers.csv", policy="now")
    assert cli.audit(job.run)["decisions"] == cli.json("seal", job.run)["decisions"] == 2
    assert [each["columns"] for each in cli.json("show", job.run)["decisions"]] == [
        {"town": "Leeds"},
        {"town": "York"},
    ]
