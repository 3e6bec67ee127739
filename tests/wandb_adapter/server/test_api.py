import json
import math
import os
import time
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.wandb_server import API_KEY, WandbServer
from tracebench.errors import BadInput, NoSuchRun, Unreachable
from tracebench_wandb.locators import RunPath
from tracebench_wandb.server.api import Server

wandb = pytest.importorskip("wandb")

RUN = RunPath("team", "lab", "one")


@pytest.fixture
def stored(wandb_server):
    config = {"optimizer": {"value": {"lr": 0.1}}, "_wandb": {"value": {}}}
    return wandb_server.add_run("lab", "one", config=config, files={"notes.txt": b"hello"})


@pytest.fixture
def api(wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "5")
    return Server(None)


@pytest.fixture
def hasty(wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    return Server(None)


def dataset(name, text, **fields):
    artifact = wandb.Artifact(name, "dataset")
    with artifact.new_file("rows.txt") as file:
        file.write(text)
    for field, value in fields.items():
        setattr(artifact, field, value)
    return artifact


@pytest.mark.parametrize("as_object", [False, True])
def test_config_is_plain_whether_sent_as_text_or_object(wandb_server, stored, api, as_object):
    wandb_server.config_as_object = as_object
    run = api.run(RUN)
    assert run.config == {"optimizer": {"lr": 0.1}}
    assert run.started == int(stored.created.timestamp()) * 10**6
    assert list(api.runs("team", "lab")) == [run]


def test_runs_stream_by_page_with_no_request_per_run(wandb_server, api, capfd):
    wandb_server.page_size = 2
    for number in range(5):
        wandb_server.add_run("lab", f"r{number}", tags=["odd"] * (number % 2))
    runs = api.runs("team", "lab")
    assert next(runs).path.id == "r0"
    assert wandb_server.requests == {"Runs": 1}
    assert [run.path.id for run in runs] == ["r1", "r2", "r3", "r4"]
    assert wandb_server.requests == {"Runs": 3}
    assert [run.path.id for run in api.runs("team", "lab", {"tags": "odd"})] == ["r1", "r3"]
    assert capfd.readouterr() == ("", "")
    assert os.listdir() == []


def test_what_is_not_there_is_not_a_failure(stored, api):
    absent = RUN._replace(id="other")
    assert api.run(absent) is None
    assert api.artifacts.find("team/lab/data:v0") is None
    assert api.artifacts.versions("team/lab/data", "dataset") == []
    with pytest.raises(FileNotFoundError):
        api.files(RUN).open("other.txt")
    with pytest.raises(NoSuchRun):
        api.update_summary(absent, {"a": 1})
    with pytest.raises(BadInput, match="no project team/other"):
        list(api.runs("team", "other"))


@pytest.mark.parametrize("fault", [401, 403, 404, 429, 500, "empty", "hang"])
def test_failure_to_look_is_unreachable_and_names_its_cause(wandb_server, stored, hasty, fault):
    cause = {"empty": "empty|nothing", "hang": "in time"}.get(fault, str(fault))
    files = hasty.files(RUN)
    wandb_server.faults = {"Run": fault, "/storage/": fault}
    with pytest.raises(Unreachable, match=cause):
        hasty.run(RUN)
    with pytest.raises(FileNotFoundError if fault == 404 else Unreachable) as caught:
        files.open("notes.txt")
    assert "secret" not in str(caught.value)


def test_empty_reply_is_not_an_empty_list(wandb_server, stored, api):
    api.artifacts.lineage(RUN)
    wandb_server.faults = {"/graphql": "empty"}
    for look in (
        lambda: list(api.runs("team", "lab")),
        lambda: list(api.files(RUN).walk()),
        lambda: api.artifacts.lineage(RUN).logged,
        lambda: api.artifacts.find("team/lab/data:v0"),
        lambda: api.artifacts.versions("team/lab/data", "dataset"),
    ):
        with pytest.raises(Unreachable, match="empty"):
            look()


def test_brief_rate_limit_is_waited_out(wandb_server, stored, api):
    wandb_server.fail("RunFiles", 429, times=3)
    wandb_server.fail("download", 500, times=2)
    assert api.files(RUN).read("notes.txt", 100) == b"hello"


def test_closed_port_fails_quickly(wandb_server, monkeypatch):
    with WandbServer() as closed:
        monkeypatch.setenv("WANDB_BASE_URL", closed.url)
    started = time.monotonic()
    with pytest.raises(Unreachable, match="refused"):
        Server(None).run(RUN)
    assert time.monotonic() - started < 8


def test_no_key_is_reported_without_a_prompt(wandb_server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(Unreachable, match="set WANDB_API_KEY or run `wandb login`"):
        Server(None).run(RUN)


def test_another_host_needs_its_own_key(wandb_server):
    with WandbServer() as other:
        with pytest.raises(BadInput, match="set WANDB_BASE_URL"):
            Server(other.url)
        host = other.url.removeprefix("http://")
        Path(os.environ["NETRC"]).write_text(f"machine {host} login user password {'b' * 40}\n")
        api = Server(f"http://user:password@{host}/")
        assert (api.address, api.run(RUN)) == (other.url, None)
        assert other.keys == {"b" * 40}
    Server(wandb_server.url).run(RUN)
    assert wandb_server.keys == {API_KEY}


def test_listing_of_files_stays_right_after_own_writes(wandb_server, stored, api):
    wandb_server.page_size = 2
    stored.files |= {f"a/{number}": b"x" for number in range(3)} | {"ab": b""}
    files = api.files(RUN)
    assert list(files.walk("a")) == [("a/0", 1), ("a/1", 1), ("a/2", 1)]
    files.put("a/0", b"longer")
    files.put("a/new one", b"")
    files.delete("a/1")
    files.delete("a/never")
    assert list(files.walk("a")) == [("a/0", 6), ("a/2", 1), ("a/new one", 0)]
    assert list(files.walk()) == list(api.files(RUN).walk())
    assert files.read("a/0", 100) == b"longer"


def test_every_logged_table_is_found_among_many_rows(stored, api):
    stored.history = [{"_step": step, "_timestamp": step, "loss": 1} for step in range(2000)]
    for row in stored.history[::3]:
        row["eval"] = {"rows": {"_type": "table-file", "path": str(row["_step"])}}
    found = [(key, table["path"], at) for key, table, at in api.tables_logged(api.run(RUN))]
    assert found == [("eval.rows", str(step), step * 10**6) for step in range(0, 2000, 3)]


def test_artifacts_report_ttl_aliases_lineage_and_deletion(wandb_server, api):
    wandb_server.page_size, wandb_server.default_ttl = 2, 3600
    Path("outside.txt").write_text("outside")
    with wandb.init(project="lab", id="one") as run:
        first = dataset("data", "0", ttl=timedelta(days=1))
        first.add_reference(Path("outside.txt").absolute().as_uri())
        for artifact in (first, dataset("data", "1"), dataset("data", "2", ttl=None)):
            run.log_artifact(artifact, aliases=["best"]).wait()
        run.use_artifact("data:v0")
    versions = api.artifacts.versions("team/lab/data", "dataset")
    assert [(each.ttl_seconds, each.ttl_is_inherited) for each in versions] == [
        (86400, False),
        (3600, True),
        (None, False),
    ]
    assert api.artifacts.lineage(RUN).logged == versions
    assert api.artifacts.lineage(RUN).used == versions[:1]
    assert api.artifacts.find("team/lab/data:best") == versions[2]
    assert set(versions[2].aliases) == {"best", "latest"}
    entries = [
        (each.path, each.size, bool(each.ref), each.is_versioned)
        for each in api.artifacts.entries(versions[0])
    ]
    assert entries == [("outside.txt", 7, True, False), ("rows.txt", 1, False, False)]

    wandb_server.artifact("lab", "data:v0").files["rows.txt"] = b"changed"
    with api.artifacts.file_of(versions[0], "rows.txt").open() as stream:
        assert stream.read() == b"changed"

    wandb.Api().artifact("team/lab/data:v0").delete()
    assert api.artifacts.find("team/lab/data:v0") is None
    assert api.artifacts.lineage(RUN).used[0].state == "DELETED"
    with pytest.raises(FileNotFoundError):
        api.artifacts.file_of(versions[0], "rows.txt").open()
    with pytest.raises(FileNotFoundError):
        api.artifacts.entries(versions[0])


def test_summary_write_that_loses_a_race_is_repeated(wandb_server, stored, api):
    def overwrite():
        stored.summary = {"theirs": 1}
        wandb_server.after.clear()

    wandb_server.after["UpsertBucket"] = overwrite
    api.update_summary(RUN, {"ours": 2})
    assert stored.summary == {"theirs": 1, "ours": 2}


def test_failed_run_keeps_its_state_summary_and_history(wandb_server, api, monkeypatch):
    run = wandb.init(project="lab", id="one", config={"seed": 1})
    run.log({"loss": math.nan, "top": math.inf, "old": 1, "rows": wandb.Table(columns=["a"], data=[[1]])})
    run.finish(exit_code=1)
    stored = wandb_server.runs["lab", "one"]
    kept = {key: value for key, value in stored.summary.items() if key != "old"}
    before = json.dumps([stored.config, stored.history, kept | {"score": 1}])
    assert [key for key, _, _ in api.tables_logged(api.run(RUN))] == ["rows"]

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_RUN_ID", "users-own")
    wandb.teardown()
    Path("capsule.json").write_text("{}")
    with wandb.init(project="lab") as active:
        api.update_summary(RUN, {"score": 1, "old": None})
        wandb_server.default_ttl = 60
        first, again = (
            api.log_artifact(RUN, "capsule", "evidence", {"a/capsule.json": Path("capsule.json")}, "")
            for _ in range(2)
        )
        assert wandb.run is active

    assert first == again
    assert (first.version, first.ttl_seconds) == (0, None)
    assert api.artifacts.lineage(RUN).logged.count(first) == 1
    assert stored.logged[-1].files == {"a/capsule.json": b"{}"}
    assert stored.state == "failed"
    assert json.dumps([stored.config, stored.history, stored.summary]) == before
    assert [run.name for run in wandb_server.runs.values()][1:] == ["tracebench-store"]


def test_refused_artifact_is_unreachable_even_when_wandb_is_disabled(wandb_server, stored, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    wandb_server.faults = {"CreateArtifact": 403}
    Path("capsule.json").write_text("{}")
    with pytest.raises(Unreachable, match="was not stored.*403"):
        Server(None).log_artifact(RUN, "capsule", "evidence", {"capsule.json": Path("capsule.json")}, "")


TABLE = {"_type": "table-file", "path": "t"}


@pytest.mark.parametrize(
    "index",
    [
        None,
        {"lastStep": 1},
        {"lastStep": 1, "keys": {}},
        {"lastStep": 1, "keys": {"rows": {"types": ["table-file"]}}},
        {"lastStep": 0, "keys": {"rows": {"typeCounts": [{"type": "table-file", "count": 1}]}}},
        {"lastStep": 1, "keys": {"rows": {"typeCounts": [{"type": "table-file", "count": 3}]}}},
    ],
)
def test_an_index_that_does_not_match_the_history_is_not_fewer_tables(stored, api, monkeypatch, index):
    stored.history = [{"_step": step, "_timestamp": step, "rows": TABLE} for step in range(2)]
    stored.summary = {"_step": 1}
    monkeypatch.setattr("tests.support.wandb_schema._history_keys", lambda run: index)
    with pytest.raises(Unreachable):
        list(api.tables_logged(api.run(RUN)))


def test_tables_in_lists_are_found_at_every_step(stored, api):
    stored.history = [{"_step": step, "_timestamp": step, "rows": [{"a": TABLE}]} for step in range(2)]
    assert [key for key, _, _ in api.tables_logged(api.run(RUN))] == ["rows.0.a"] * 2
