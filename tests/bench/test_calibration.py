import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.shared import PUBLISHED, needs_shared
from tracebench.bench.calibration import SOURCES, derive, nearest_rank
from tracebench.bench.traces import read_trace
from tracebench.errors import BadInput

HEADER = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"]


def read(text, encoding="utf-8", order=None):
    Path("trace.csv").write_bytes(text.encode(encoding))
    trace = read_trace(Path("trace.csv"), SOURCES["azure_code"].columns, False, order)
    return trace.times, trace.inputs, trace.outputs


@needs_shared
def test_the_azure_traces_give_their_published_statistics(cli):
    code, conversation = (
        PUBLISHED.parent / f"traces/AzureLLMInferenceTrace_{name}.csv" for name in ("code", "conv")
    )
    assert (
        cli(
            "calibrate", "--azure-code", code, "--azure-conversation", conversation, "--output", "c.json"
        ).code
        == 0
    )
    published = json.loads((PUBLISHED / "trace-calibration.json").read_text())
    assert json.loads(Path("c.json").read_text())["sources"] == published["sources"][1:]
    assert derive(published["sources"], published["burst_state"]) == published["derived_demo_parameters"]


def test_a_burstgpt_trace_gives_its_bursts_and_a_config(cli):
    per_bin = [1, 0, 0, 9, 9, 0, 1, 9, *[0] * 31, 1]
    rows = [
        f"{10 * at + n / 2},GPT-4,{n * 100},8,Chat" for at, count in enumerate(per_bin) for n in range(count)
    ]
    Path("b.csv").write_text("\n".join(["Timestamp,Model,Request tokens,Response tokens,Log Type", *rows]))
    assert cli("calibrate", "--burstgpt", "b.csv", "--output", "c.json").code == 0
    result = json.loads(Path("c.json").read_text())
    [source], state = result["sources"], result["burst_state"]
    assert (source["url"], source["duration_s"], source["input_tokens"]["zero_count"]) == (None, 390, 6)
    assert [state[name] for name in ("threshold_count", "high_runs", "high_p75_s", "quiet_runs")] == [
        9,
        2,
        20,
        3,
    ]
    assert list(result["derived_demo_parameters"].values()) == [0.1, 12, 10, 320, 512, 8, 0.25]
    assert cli("benchmark", "--config", "c.json", "--output", "out").code == 0
    assert json.loads(Path("out/manifest.json").read_text())["config"]["burst_multiplier"] == 12
    cli("calibrate", "--burstgpt", "b.csv", "--output", "b.csv").refused(2, "one of the traces")
    cli("calibrate", "--output", "c.json").refused(2, "give a trace")


@settings(max_examples=80)
@given(
    rows=st.lists(
        st.tuples(st.integers(1, 10**7), st.integers(1, 10**7), st.integers(1, 999)), min_size=1, max_size=6
    ),
    spelling=st.sampled_from(
        [
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y/%m/%d %H:%M:%S",
            "%d.%m.%Y %H:%M:%S",
            "%m/%d/%Y %I:%M:%S %p",
            "%d %b %Y %H:%M:%S",
        ]
    ),
    separator=st.sampled_from(",;\t|"),
    order=st.permutations(range(3)),
    title=st.sampled_from(["", "Requests, by time\n\n"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    grouping=st.sampled_from(["", ","]),
)
def test_a_trace_reads_the_same_however_it_was_saved(
    rows, spelling, separator, order, title, ending, encoding, grouping
):
    start = datetime.fromisoformat("2023-11-16")
    rows = [(start + timedelta(seconds=at), asked, answered) for at, asked, answered in [*rows, (0, 5, 5)]]
    plain = "\n".join(",".join(map(str, row)) for row in [HEADER, *rows])
    cells = [
        HEADER,
        *(
            [time.strftime(spelling), f'"{asked:{grouping}}"', str(answered)]
            for time, asked, answered in rows
        ),
    ]
    saved = title + "".join(separator.join(row[at] for at in order) + "\n" for row in cells)
    assert read(saved.replace("\n", ending), encoding) == read(plain)


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ("2023-11-16 10:00:01,-4,1", "line 4: ContextTokens '-4'"),
        ("2023-11-16 10:00:01,4.5,1", "whole number"),
        ("2023-11-16 10:00:01,4", "line 4: it has 2 cells"),
        ("2023-11-16 10:00:01,4,808,1", "line 4: it has 4 cells"),
        ("17:04.0,4,1", "line 4: TIMESTAMP '17:04.0' lacks part"),
        ("01/02/2024 10:00,4,1", "--date-order"),
        ("16 Nov 2023 10:00 CST,4,1", "not a date"),
        ("Total,4,1", "line 4"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, phrase):
    with pytest.raises(BadInput, match=phrase):
        read(f"A title\n{','.join(HEADER)}\n2023-11-16 10:00:00,1,1\n{row}\n")


def test_the_date_order_can_be_given():
    text = f"{','.join(HEADER)}\n01/02/2024 10:00,4,1\n01/03/2024 10:00,4,1\n"
    spans = [read(text, order=order)[0] for order in ("dmy", "mdy")]
    assert [(last - first) // 86_400_000_000 for first, last in spans] == [29, 1]


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 100))
def test_a_percentile_is_the_least_value_with_that_share_at_or_below_it(values, percentile):
    found = nearest_rank({value: values.count(value) for value in values}, percentile)
    assert found == min(
        each for each in values if 100 * sum(other <= each for other in values) >= percentile * len(values)
    )


@pytest.mark.parametrize("count", ["4808", "4808.0", "4.808", "4 808", "4.808E+03"])
def test_a_count_may_be_spelled_as_a_spreadsheet_does(count):
    assert read(f"{';'.join(HEADER)}\n45246.5;{count};1\n1700136001;{count};1\n")[:2] == (
        [1_700_136_000_000_000, 1_700_136_001_000_000],
        {4808: 2},
    )
