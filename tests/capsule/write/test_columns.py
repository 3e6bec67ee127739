"""A batch that is journalled by column is as safe as its rows would have been."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tracebench
from tests.support.batches import add_packed, columns, killed_after
from tests.support.recordings import files_holding, flip, home, seal_late
from tracebench.capsule.format import packed, payloads
from tracebench.capsule.format.entry import open_entry
from tracebench.capsule.format.ledger import Record, from_line
from tracebench.capsule.write import journal
from tracebench.capsule.write.recorder import open_writer

LIKE = Record("", 0, "context", "", ("full", 0), ("full", 0))


def unpacked(batch):
    [(lines, entries, _)] = packed.unpack(packed.pack(LIKE, batch), "journal", 5, batch.requests.size)
    return [
        open_entry(0, from_line(line), 0, entry, False, "")
        for line, entry in zip(lines, entries, strict=True)
    ]


NUMBERS = st.sampled_from(["?", "i1", "u2", ">i4", "i8", "u8", "f2", "f4", ">f8"])
CELLS = st.none() | st.text() | st.integers() | st.floats() | st.dates() | st.lists(st.integers(), max_size=2)


@given(
    arrays.arrays(NUMBERS, arrays.array_shapes(max_dims=3, max_side=3))
    | st.lists(CELLS, min_size=1, max_size=4)
    | st.dictionaries(
        st.text() | st.integers(),
        arrays.arrays(NUMBERS, 3) | st.lists(CELLS, min_size=3, max_size=3),
        min_size=1,
        max_size=4,
    )
)
def test_a_packed_row_has_the_value_that_it_would_have_had_alone(data):
    batch = columns(data)
    for at, (entry, row) in enumerate(zip(unpacked(batch), batch.requests.rows(), strict=True)):
        assert (entry.fault, entry.record.id, entry.record.row) == (None, f"journal-{5 + at}", at)
        assert payloads.encode(entry.values()) == payloads.encode([row, at])
        assert entry.detail() == ({"label": at} if at else batch.first_detail)


def test_each_row_has_a_salt_of_its_own():
    assert len({entry.data[:16] for entry in unpacked(columns([1] * 50))}) == 50


@pytest.mark.parametrize("cell", [b"bytes", object(), "\ud800"])
def test_a_cell_that_is_more_than_json_is_not_packed(cell):
    assert packed.pack(LIKE, columns(["text", cell])) is None


def test_a_batch_is_one_frame_that_survives_a_kill_and_whose_rows_are_proved_one_by_one(cli):
    def work(writer):
        writer.add_batch(writer.context_id, [("before", 0, None)], None)
        add_packed(writer, 2100)
        writer.add_batch(writer.context_id, [("after", 0, None)], None)

    run, file = killed_after(work)
    with file.open("rb") as stream:
        assert [each.rows for each in journal.JournalReader(stream, 0)] == [0, 2100, 0]
    assert cli("seal", run).code == 0 and cli.json("verify", run)["complete"]
    assert [each.output for each in tracebench.read_decisions(run)] == [0, *range(2100), 0]
    [found] = tracebench.read_decisions(run, subject="person-1500")
    assert found.request == {"income": 500.0, "note": "note-1500"}
    assert [each.output for each in tracebench.read_decisions(run, subject="another")] == [2099]
    assert cli("export", run, "--decision", found.id, "--output", "one.tar").code == 0
    assert cli.json("verify", "one.tar")["decisions"] == 1
    assert b"note-1501" not in Path("one.tar").read_bytes()


@pytest.mark.parametrize("is_killed", [True, False])
def test_one_row_is_erased_from_a_batch_that_is_still_in_the_journal(cli, is_killed):
    if is_killed:
        killed_after(add_packed)
    else:
        recorder = tracebench.record(raise_errors=True)
        add_packed(open_writer())
    assert files_holding(home(), b"note-0003") and cli("erase", "--subject", "person-3").code == 0
    assert not files_holding(home(), b"note-0003")
    if not is_killed:
        recorder.close()
    [run] = home().glob("store/runs/*")
    assert cli("seal", run).code == 0
    assert [cli.json("verify", run)[name] for name in ("decisions", "erased")] == [20, 1]


def test_a_damaged_batch_counts_all_its_rows(cli):
    run, file = killed_after(add_packed)
    flip(file, -1)
    cli("seal", run)
    assert [cli.json("verify", run)[name] for name in ("decisions", "dropped")] == [0, 20]


def test_with_digests_no_value_reaches_the_journal():
    with tracebench.record(payloads="digests", raise_errors=True) as rec:
        add_packed(open_writer())
        assert not files_holding(home(), b"note-")
    assert [each.request_form for each in tracebench.read_decisions(rec.capsule)] == ["digest"] * 20


@pytest.mark.parametrize("closes", ["before", "during"])
def test_a_batch_that_meets_the_close_is_sealed_once(monkeypatch, closes):
    rec, write = tracebench.record(raise_errors=True), os.write
    writer = open_writer()

    def closing(descriptor, data):
        monkeypatch.setattr(os, "write", write)
        rec.close()
        return len(data)

    if closes == "before":
        rec.close()
    else:
        monkeypatch.setattr(os, "write", closing)
    add_packed(writer)
    seal_late()
    assert [each.output for each in tracebench.read_decisions(rec.capsule)] == list(range(20))
