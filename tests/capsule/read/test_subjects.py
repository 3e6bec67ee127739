"""One person's decisions: found, handed over, and checked by an outsider."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tracebench
from tests.support.lab import classifier
from tests.support.recordings import files_holding, home, recorded

pytestmark = pytest.mark.slow


def become(who):
    """Someone on another machine, who has only the team's public key."""
    os.environ["TRACEBENCH_HOME"] = str(home().with_name(who))
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(Path("team.pem").absolute())


@pytest.fixture(params=["plain", "encrypted"])
def runs(request, cli, watched, tmp_path):
    """Three runs of ten rows. Ann is in the first and the last."""
    if request.param == "encrypted":
        os.environ["TRACEBENCH_KEY_STORE"] = str(tmp_path / "keys")
    made = []
    for number in range(3):
        people = ["ann" if row == 4 and number != 1 else f"other-{row}" for row in range(10)]
        with watched() as run, tracebench.subjects(people):
            classifier().predict_proba(np.arange(10.0)[:, None] + 100 * number)
        made.append(run)
    cli("keys", "export", "--output", "team.pem")
    return made


def test_a_colleague_finds_one_person_and_an_auditor_checks_the_file(cli, authority, runs, lab):
    is_encrypted = "TRACEBENCH_KEY_STORE" in os.environ
    assert cli.json("replay", "--subject", "ann", "--attach")["counts"] == {"exact": 2}
    become("colleague")
    for scope in ([], [f"mlflow:{lab.experiment}"], ["all"]):
        shown = cli.json("show", "--subject", "ann", *scope)
        assert [
            (each["run"]["id"], each["request"]["value"], each["replay"]) for each in shown["decisions"]
        ] == [
            (runs[0], [4], "passed"),
            (runs[2], [204], "passed"),
        ]
        assert (shown["runs_searched"], shown["run"], shown["decisions_without_subject"]) == (3, None, 0)
    exported = cli("export", "--subject", "ann", "--output", "ann.tar")
    assert exported.code == 0 and "may mention other people" in exported.err
    assert ("auditor must trust too" in exported.err) != is_encrypted
    cli("keys", "export", "--output", "colleague.pem")

    become("auditor")
    os.environ.pop("TRACEBENCH_KEY_STORE", None), shutil.rmtree(lab.files)
    flags = ["--timestamp-root", authority.root]
    if not is_encrypted:
        assert cli.json("verify", "ann.tar", code=1)["verdict"] == "untrusted"
        flags += ["--key", "colleague.pem"]
    result = cli.json("verify", "ann.tar", *flags)
    assert (result["decisions"], result["runs"], result["timestamped"], result["index_signed"]) == (
        2,
        2,
        True,
        True,
    )
    assert cli.json("replay", "ann.tar", *flags)["counts"] == {"exact": 2}
    assert cli.json("show", "ann.tar", *flags)["matches"] == 2
    cli("show", "ann.tar", "--subject", "other-1", *flags).refused(2, "no sealed decision matches")


def test_dates_narrow_a_search_and_a_copy_in_two_places_counts_once(cli, runs):
    first, last = (each["time"] for each in cli.json("show", "--subject", "ann")["decisions"])
    for flags, found in (
        (["--since", last], [last]),
        (["--until", last], [first]),
        (["--since", first], [first, last]),
    ):
        assert [each["time"] for each in cli.json("show", "--subject", "ann", *flags)["decisions"]] == found
    assert cli.json("export", "--subject", "ann", "--until", last, "--output", "a.tar")["decisions"] == 1
    assert cli.json("replay", runs[2], "--subject", "ann")["covered"] == 1
    cli("show", "--subject", "ann", "--since", last, "--until", first).refused(2, "--until must be later")
    cli("show").refused(2, "name a run")


def test_a_place_that_cannot_be_searched_is_named_and_the_rest_is_shown(cli, runs):
    os.environ["TRACEBENCH_STORE"] = str(Path("unmounted").absolute())
    shown = cli.json("show", "--subject", "ann", code=3)
    assert shown["matches"] == 2 and "unmounted" in shown["problems"][0]["message"]
    assert cli("export", "--subject", "ann", "--output", "a.tar").code == 3
    assert "could not read 1 place" in str(cli.json("verify", "a.tar")["notes"])
    cli("show", "--subject", "nobody").refused(3, "nothing matched, but", "unmounted")


def test_runs_from_before_the_key_store_are_searched_too(cli, tmp_path):
    recorded()
    os.environ["TRACEBENCH_KEY_STORE"] = str(tmp_path / "keys")
    recorded()
    with tracebench.record() as rec:
        rec.decision("about nobody", 1)
    shown = cli.json("show", "--subject", "person-1")
    assert (shown["matches"], shown["runs_searched"], shown["decisions_without_subject"]) == (2, 3, 1)
    assert len(cli.json("erase", "--subject", "person-1")["runs"]) == 2 and not files_holding(
        home(), b"question-1"
    )


def test_a_decision_about_several_people_is_withheld_and_named(cli, checkout, watched):
    app = checkout(
        app="import tracebench\n@tracebench.decision(subject='who')\ndef decide(who, text):\n    return 1"
    )
    with watched():
        (
            app.decide("ann", "only hers"),
            app.decide(["ann", "bob"], "a joint account"),
            app.decide("bob", "only his"),
        )
    [withheld] = cli.json("export", "--subject", "ann", "--output", "ann.tar")["withheld"]
    cli.json("show", "--subject", "ann", "--output", "ann.html")
    assert withheld["decision"] in str(cli.json("verify", "ann.tar")["notes"]) and withheld["subjects"] == 2
    for file in ("ann.tar", "ann.html"):
        data = Path(file).read_bytes()
        assert b"only hers" in data and b"joint" not in data and b"only his" not in data
    assert withheld["decision"] in Path("ann.html").read_text()
    assert "ann.html" in json.dumps(cli.json("erase", "--subject", "ann")["other_copies"])


@pytest.mark.parametrize("who", ["ann", "o'neil \\"])
def test_traces_of_theirs_that_are_not_sealed_are_named(cli, lab, who):
    with tracebench.record() as rec:
        rec.decision("asked", "answered", subject=who)
    with lab.mlflow.start_span("answer") as span:
        span.set_inputs("Why?"), span.set_outputs("So.")
        lab.mlflow.update_current_trace(metadata={"mlflow.trace.user": who})
    lab.mlflow.flush_trace_async_logging()
    assert span.trace_id in cli.json("show", "--subject", who, "--output", "page.html")["incomplete"][0]
    assert "There may be more decisions" in Path("page.html").read_text()
    assert span.trace_id in str(cli.json("erase", "--subject", who, "--dry-run")["other_copies"])
    cli.json("seal", span.trace_id)
    shown = cli.json("show", "--subject", who)
    assert (shown["matches"], shown["incomplete"]) == (2, [])
