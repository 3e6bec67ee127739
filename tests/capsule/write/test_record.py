import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import tracebench
from tests.support.cli import shares, states
from tests.support.recordings import bind_all, die, files_holding, flip, fork, home, recorded, seal_late, wait


def requests(target):
    return [decision.request for decision in tracebench.read_decisions(target)]


def only_run():
    [folder] = home().glob("store/runs/*")
    return folder


def test_threads_tasks_and_forks_each_record_once(cli):
    async def tasks():
        await asyncio.gather(*(asyncio.to_thread(rec.decision, n, n) for n in range(200, 300)))

    def worker(start):
        for number in range(start, start + 100):
            assert rec.decision(number, number)

    with tracebench.record(raise_errors=True, segment_seconds=0.01) as rec:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(worker, (0, 100)))
        asyncio.run(tasks())
        workers = [fork(lambda start=start: worker(start) or rec.close()) for start in (300, 400)]
        worker(500)
        assert [wait(each) for each in workers] == [0, 0]
    assert sorted(requests(rec.capsule)) == list(range(600))
    assert cli.json("verify", rec.capsule)["complete"]


def test_a_worker_that_outlives_the_recording_is_sealed_with_it_and_then_after_it(cli):
    ours, theirs = multiprocessing.Pipe()

    def worker():
        for number in range(3):
            theirs.send(rec.decision(f"secret-{number}", number))
            theirs.recv()

    with tracebench.record() as rec:
        child = fork(worker)
        assert ours.recv()
        rec.seal()
        assert [path.name for path in files_holding(home(), b"secret-0")] == ["payloads.bin"]
        ours.send("go on")
        assert ours.recv()
    ours.send("go on")
    assert ours.recv()
    ours.send("end")
    assert wait(child) == 0 and not cli.json("verify", rec.capsule)["complete"]  # It left by `os._exit`.
    cli("seal", rec.capsule)
    assert sorted(requests(rec.capsule)) == ["secret-0", "secret-1", "secret-2"]
    assert cli.json("verify", rec.capsule)["complete"]


def test_each_decision_binds_the_versions_in_force(cli):
    with tracebench.record() as rec:
        rec.artifact("prompt", text="first prompt")
        early = rec.decision("a", "b")
        assert rec.seal().decisions == 1
        assert not cli.json("verify", rec.capsule)["complete"]
        assert states(cli.audit(rec.capsule))["request_input"] == "unknown"
        rec.artifact("prompt", text="second prompt")
        late = rec.decision("a", "b")
    shown = [cli.json("show", rec.capsule, "--decision", each)["decisions"][0] for each in (early, late)]
    assert [each["components"]["prompt"][0]["text"] for each in shown] == ["first prompt", "second prompt"]


def test_order_comes_from_the_ledger_when_the_clock_goes_back(monkeypatch):
    times = iter(range(10**15, 0, -1000))
    monkeypatch.setattr("tracebench.store.instants.now", lambda: next(times))
    with tracebench.record() as rec:
        for number in range(4):
            rec.decision(number, number)
    assert requests(rec.capsule) == [0, 1, 2, 3]


def test_a_batch_may_be_a_data_frame():
    frame = pd.DataFrame({"age": [30, 40], "town": ["a", "b"]})
    with tracebench.record(raise_errors=True) as rec:
        rec.decisions(frame, frame["age"].to_numpy() > 35)
    pd.testing.assert_frame_equal(pd.concat(requests(rec.capsule)), frame)


def test_what_is_not_given_is_missing(cli):
    with tracebench.record() as rec:
        rec.artifact("model", text="gpt-4o")
        rec.decision("a", "b")
    audit = cli.audit(rec.capsule)
    assert {name for name, state in states(audit).items() if state == "preserved"} == {
        "request_input",
        "reference_output",
    }
    assert states(audit)["model"] == "reference" and "rec." in audit["components"]["prompt"]["fix"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda rec: rec.artifact("weights", text="x"),
        lambda rec: rec.artifact("model", "no/such/folder"),
        lambda rec: rec.artifact("model"),
        lambda rec: rec.absent("model"),
        lambda rec: rec.decisions([1, 2], [1]),
        lambda rec: rec.decision(1, 2, seed=object()),
    ],
)
def test_a_mistake_raises_and_loses_nothing(mistake):
    with pytest.raises(tracebench.TraceBenchError), tracebench.record() as rec:
        rec.decision("kept", "kept")
        mistake(rec)
    assert requests(rec.capsule) == ["kept"]


def test_a_payload_that_cannot_be_kept_warns_once_and_is_missing(cli, caplog):
    with tracebench.record() as rec:
        assert rec.decision(object(), "b") and rec.decision(object(), "b")
    assert len(caplog.records) == 1
    assert states(cli.audit(rec.capsule))["request_input"] == "missing"


def test_a_home_that_cannot_be_written_does_not_fail_the_job(caplog):
    home().write_text("a file")
    with tracebench.record() as rec:
        rec.artifact("prompt", text="a prompt")
        assert rec.decision("a", "b") is None
    assert rec.capsule is None and "could not start recording" in caplog.text
    with pytest.raises(OSError):
        tracebench.record(raise_errors=True)


def test_redacted_and_digested_payloads_are_scored_for_what_they_are(cli):
    def redact(value):
        if isinstance(value, dict):
            value["name"] = "removed"
        return value

    request = {"name": "Ada-Secret"}
    with tracebench.record(redact=redact) as redacted:
        redacted.decision(request, "yes")
    with tracebench.record(payloads="digests") as digested:
        digested.decision(request, "yes")
    assert request == {"name": "Ada-Secret"} and not files_holding(home(), b"Ada-Secret")
    assert requests(redacted.capsule) == [{"name": "removed"}]
    found = [states(cli.audit(each.capsule)) for each in (redacted, digested)]
    assert [(each["request_input"], each["reference_output"]) for each in found] == [
        ("missing", "preserved"),
        ("missing",) * 2,
    ]


def test_no_secret_subject_or_batch_member_is_stored():
    os.environ["OPENAI_API_KEY"] = "hunter2"
    Path("model").mkdir()
    Path("model/.env").write_text("KEY=hunter2")
    Path("settings.yaml").write_text("api_key: hunter2\ntop_k: 5")
    with tracebench.record() as rec:
        bind_all(rec)
        for how in ({"path": "settings.yaml"}, {"text": {"db": "pg://u:hunter2@h", "token": "hunter2"}}):
            rec.artifact("config", **how)
            rec.decision("a", "b", subject="hunter2", batch=["hunter2"])
    assert files_holding(home(), b"top_k: 5") and not files_holding(home(), b"hunter2")


def test_the_runtime_has_the_source_revision_and_whether_it_was_clean(cli, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", os.path.abspath("job.py"), raising=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    Path("job.py").write_text("one")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the job"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    Path("job.py").write_text("two")
    capsule, _ = recorded()
    runtime = json.loads(files_holding(home(), b"tracebench/runtime/v2")[0].read_text())
    assert runtime["source"] == {"commit": commit, "clean": False} and "pytest" in runtime["packages"]
    assert "uncommitted" in cli.audit(capsule)["components"]["runtime_digest"]["warning"]


def killed_job():
    rec = tracebench.record()
    bind_all(rec)
    for number in range(3):
        rec.decision(f"question-{number}", number, seed=1, batch=[number])
    die()


def test_a_torn_last_record_is_recovered_and_said(cli):
    wait(fork(killed_job))
    [journal] = home().rglob("*.journal")
    os.truncate(journal, journal.stat().st_size - 3)
    assert "torn record" in cli("seal", only_run()).out
    assert requests(only_run()) == ["question-0", "question-1"]


@pytest.mark.parametrize("number", [1, 2])
def test_a_damaged_record_stays_in_the_denominator(cli, number):
    wait(fork(killed_job))
    [journal] = home().rglob("*.journal")
    flip(journal, journal.read_bytes().index(b"question-%d" % number))
    cli("seal", only_run())
    assert len(requests(only_run())) == 2
    assert shares(cli.audit(only_run())) == [66.667] * 3


def test_sealing_from_outside_does_not_end_a_live_recording(cli):
    with tracebench.record(raise_errors=True) as rec:
        rec.decision(1, 1)
        assert "still open" in cli("seal", only_run()).out
        rec.decision(2, 2)
    assert requests(rec.capsule) == [1, 2] and cli.json("verify", rec.capsule)["complete"]


@pytest.mark.parametrize("subject", [81, 81.0, b"81", pd.DataFrame({"id": [81]}), pd.Series([81]).to_numpy()])
def test_a_subject_is_found_by_the_name_that_a_person_would_type(cli, subject):
    with tracebench.record() as rec:
        rec.decision("a", "b", subject=subject, batch={"a": 1}.keys())
        with pytest.raises(tracebench.TraceBenchError, match="a subject is"):
            rec.decision("a", "b", subject=object())
    assert cli.json("show", rec.capsule, "--subject", "81")["matches"] == 1


@pytest.mark.parametrize(
    "name",
    [
        "Claude Sonnet 4",
        b"gpt-4o",
        {"name": "gpt-4o"},
        '{"name": "gpt-4o"}',
        "gpt-4o (latest)",
        "LogisticRegression(C=0.5)",
        "Pipeline(steps=[\n" + "    ('scale', StandardScaler()),\n" * 20 + "])",
    ],
)
def test_a_name_is_not_the_bytes(cli, name):
    with tracebench.record() as rec:
        rec.artifact("model", text=name)
        rec.artifact("index", text=name)
    assert [states(cli.audit(rec.capsule))[part] for part in ("model", "index")] == ["reference"] * 2


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize(
    "files",
    [
        {"weights": ""},
        {"model.pkl": "", "config.json": "{}"},
        {"model.bin": POINTER},
        {"model-00001-of-00003.safetensors": "weights"},
        None,
    ],
)
def test_files_that_do_not_hold_the_bytes_are_lost(cli, caplog, files):
    Path("folder").mkdir()
    for name, text in (files or {}).items():
        Path("folder", name).write_text(text)
    with tracebench.record(raise_errors=True) as rec:
        for part in ("model", "index"):
            rec.artifact(part, **({"path": "folder"} if files else {"text": POINTER}))
    assert [states(cli.audit(rec.capsule))[part] for part in ("model", "index")] == ["lost"] * 2
    assert "the model is not kept" in caplog.text


@pytest.mark.parametrize(
    "text", [b"\x80\x04weights", "tree\nversion=v4\nleaf_value=1 2", "[0.5, 1.5]", {"w": [1]}]
)
def test_a_model_written_out_as_text_is_preserved(cli, text):
    with tracebench.record(raise_errors=True) as rec:
        rec.artifact("model", text=text)
    assert states(cli.audit(rec.capsule))["model"] == "preserved"


def test_a_prompt_is_kept_as_given_and_a_config_is_masked():
    with tracebench.record() as rec:
        rec.artifact("prompt", text={"system": "Reset the password: ask first"})
        for config in (b"password=hunter2", {"args": ["--api-key", "hunter2"], "out": Path("x")}):
            rec.artifact("config", text=config)
    assert files_holding(home(), b"password: ask first") and not files_holding(home(), b"hunter2")


def test_closing_from_a_signal_handler_in_mid_write_does_not_hang(monkeypatch):
    real = os.write
    with tracebench.record() as rec:
        assert rec.decision("before", 1)
        monkeypatch.setattr(os, "write", lambda *arguments: rec.close() or real(*arguments))
        assert rec.decision("interrupted", 2)
    seal_late()
    assert sorted(requests(rec.capsule)) == ["before", "interrupted"]


@pytest.mark.slow
def test_workers_that_outlive_the_script_are_waited_for():
    script = (
        "import multiprocessing as m, time, tracebench; m.Queue(); rec = tracebench.record(); "
        "m.Process(target=lambda: (time.sleep(0.5), rec.decision('late', 1))).start()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert requests(only_run()) == ["late"]


def test_a_new_segment_starts_before_the_manifest_is_too_large(cli, monkeypatch):
    monkeypatch.setattr("tracebench.store.strict_json.SIZE_LIMIT", 40_000)
    with tracebench.record(raise_errors=True) as rec:
        ids = []
        for number in range(60):
            rec.artifact("prompt", text=f"prompt {number}")
            ids.append(rec.decision(number, number, subject=number))
            if number == 35:
                rec.seal()
    assert len(list(only_run().rglob("capsule.json"))) > 3
    assert requests(rec.capsule) == list(range(60)) and cli.json("verify", rec.capsule)["complete"]
    [shown] = cli.json("show", rec.capsule, "--decision", ids[41])["decisions"]
    assert shown["components"]["prompt"][0]["text"] == "prompt 41"
    assert cli("erase", rec.capsule, "--subject", "41").code == 0
