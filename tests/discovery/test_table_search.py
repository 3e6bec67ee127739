import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.discovery import table_search, tables
from tracebench.discovery.table_search import Candidate, TableSearch
from tracebench.errors import Unreachable
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import Decision, RunEvidence

ROWS = pd.DataFrame({"question": ["Why?", "How?"], "answer": ["So.", "Thus."], "region": ["N", "S"]})


def saved(name, frame=ROWS):
    if name.endswith("parquet"):
        return frame.to_parquet()
    if name.endswith("jsonl"):
        return frame.to_json(orient="records", lines=True).encode()
    return frame.to_csv(index=False, sep="\t" if name.endswith("tsv") else ",").encode()


def search(files, earlier=(), captured=(), fetched=None, **names):
    def candidate(name, data):
        def part(start, length):
            if isinstance(data, Exception):
                raise data
            (fetched if fetched is not None else []).append(len(data[start : start + length]))
            return data[start : start + length]

        return Candidate(name, 1 if isinstance(data, Exception) else len(data), part, lambda: data)

    run, known = RunEvidence(0, {}, (), captured=lambda: captured), Names(**names)
    found = TableSearch([candidate(*each) for each in files.items()], known, run)
    list(found.remember(earlier))
    decisions = []
    for file in found.tables:

        def read(data, name=file.name):
            rows = tables.read_rows(name, data, known)
            return tables.table_decisions(name, rows, 0, Findings(), known, lambda *_: None)

        decisions += found.decisions(file, read)
    return decisions, found.gaps, run.notes


@pytest.mark.parametrize("name", ["out/p.csv", "P.CSV", "p.tsv", "p.jsonl", "p.parquet"])
def test_a_table_is_found_by_its_columns_and_keeps_its_other_cells(name):
    decisions, gaps, _ = search({name: saved(name)}, subject_column="region")
    assert [(each.request, each.output, each.columns, each.subject) for each in decisions] == [
        ("Why?", "So.", {"region": "N"}, "N"),
        ("How?", "Thus.", {"region": "S"}, "S"),
    ]
    assert not gaps


@pytest.mark.parametrize("name", ["big.csv", "big.jsonl", "big.parquet"])
def test_only_the_head_of_another_file_is_read(name):
    frame, fetched = pd.DataFrame({"question": [f"{n * 7919:x}" for n in range(200_000)], "n": 1}), []
    assert search({name: saved(name, frame)}, fetched=fetched) == ([], [], [])
    assert sum(fetched) == 64 << 10


@given(
    st.lists(st.text('aé€ ,;"\n', min_size=1).map("q{}".format), min_size=1, max_size=20),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 200),
)
def test_the_head_may_end_anywhere(questions, encoding, ending, head):
    text = io.StringIO()
    csv.writer(text, lineterminator=ending).writerows(
        [("question", "answer"), *((each, 1) for each in questions)]
    )
    data = ("\ufeff" * (encoding == "utf-16-be") + text.getvalue()).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_search, "_HEAD_SIZES", (head, 1 << 20))
        assert len(search({"p.csv": data})[0]) == len(questions)


def test_a_copy_or_a_part_of_a_table_is_not_counted_again_but_a_repeated_question_is():
    later = pd.concat([ROWS[:1], ROWS[:1].assign(question="When?")])
    files = {"a.csv": saved("csv"), "a.jsonl": saved("jsonl"), "errors.csv": saved("csv", ROWS[:1])}
    assert len(search(files)[0]) == 2
    assert len(search({**files, "later.csv": saved("csv", later)})[0]) == 4


def test_a_row_that_was_traced_or_captured_is_not_counted_again():
    trace = Decision(0, {}, "tr-1", {"question": "Why?"}, "So.", spans=list)
    assert [each.request for each in search({"p.csv": saved("csv")}, [trace])[0]] == ["How?"]
    assert search({"p.csv": saved("csv")}, captured={2})[0] == []
    assert len(search({"p.csv": saved("csv")}, captured={3})[0]) == 2


def test_a_dataset_is_named_in_a_note_and_not_counted():
    decisions, _, [note] = search({"data/train.csv": saved("csv"), "train_predictions.jsonl": saved("jsonl")})
    assert len(decisions) == 2 and "data/train.csv is taken for a dataset" in note


def test_a_file_that_cannot_be_looked_at_is_a_gap_and_one_that_is_no_table_is_not():
    long = json.dumps({"question": "x" * (2 << 20), "answer": 1}).encode()
    files = {"a.csv": Unreachable("refused"), "b.jsonl": long, "c.parquet": b"text", "d.jsonl": b"[1]"}
    assert [(each.state, each.source[0]) for each in search(files)[1]] == [("unknown", "a"), ("unknown", "b")]
    [gap] = search({f"{n}.csv": b"loss\n1" for n in range(1001)})[1]
    assert "first 1,000 of 1,001" in gap.source


@pytest.mark.parametrize("column", ["subject", "customer_id"])
def test_other_people_who_were_asked_and_told_the_same_are_no_copy(column):
    files = {f"{each}.csv": saved("csv", ROWS.assign(**{column: list(each)})) for each in ("eu", "na")}
    assert len(search(files)[0]) == 4


def test_an_evaluation_set_is_a_dataset_unless_it_has_predictions():
    files = {"eval.jsonl": saved("jsonl"), "test.csv": saved("csv", ROWS.assign(prediction=1))}
    assert len(search(files)[0]) == 2


def test_predictions_with_no_known_request_are_named_in_a_note():
    [], [], [note] = search({"p.csv": b"income,prediction\n1,0\n"})
    assert "p.csv" in note and "names.request_input" in note


def test_a_table_whose_first_line_is_broken_is_not_passed_over():
    with pytest.raises(tables.Malformed):
        search({"p.jsonl": b"// Nightly\n" + saved("jsonl")})


def test_a_table_in_an_unknown_encoding_is_a_gap_that_names_the_cause():
    decisions, gaps, _ = search({"t.csv": "question,answer\n、,。\n".encode("shift_jis")})
    assert not decisions and "save it as UTF-8" in str(gaps)
