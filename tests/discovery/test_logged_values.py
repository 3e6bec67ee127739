import codecs
import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.discovery import tables
from tracebench.discovery.logged_values import classify
from tracebench.discovery.requirements import read_environment
from tracebench.errors import BadInput
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, State


@pytest.mark.parametrize(
    ("component", "value", "state"),
    [
        ("model", "gpt-4o", "reference"),
        ("model", "gpt-4-0613", "pinned"),
        ("model", "claude-3-5-sonnet-20241022", "pinned"),
        ("model", "my-model-2024-01-01", "reference"),
        ("model", "org/name@main", "reference"),
        ("model", f"org/name@{'a' * 40}", "pinned"),
        ("random_seed", "0", "preserved"),
        ("random_seed", "None", "missing"),
        ("random_seed", "-1", "missing"),
        ("random_seed", "RandomState(MT19937)", "missing"),
        ("prompt", "Answer the question briefly.", "preserved"),
        ("prompt", "my prompts/v2.txt", "reference"),
        ("prompt", "support-v2", "reference"),
        ("prompt", "s3://b/my prompts/v1", "reference"),
        ("config", "conf/{env}.yaml", "reference"),
        ("config", "<object object at 0x7f00>", "lost"),
        ("batch_fingerprint", "[0 1 2 ... 4999]", "lost"),
        ("batch_fingerprint", "fill in later", "missing"),
        ("batch_fingerprint", "['a', 'b']", "preserved"),
        ("config", '{"a": 1}', "preserved"),
        ("runtime_digest", "image:latest", "reference"),
        ("runtime_digest", f"image@sha256:{'0' * 64}", "pinned"),
    ],
)
def test_a_value_is_the_thing_or_only_its_name(component, value, state):
    assert classify(Component(component), value, "param", State.PRESERVED).state == state


@pytest.mark.parametrize(
    ("name", "component"),
    [
        ("clf__random_state", "random_seed"),
        ("train.randomSeed", "random_seed"),
        ("data_seed", None),
        ("seeds", None),
    ],
)
def test_only_whole_names_are_inferred(name, component):
    match = Names().key("params", name)
    assert (match and match.component) == component


@pytest.mark.parametrize(
    ("name", "text", "state"),
    [
        (
            "requirements.txt",
            "\ufeffa==1.0 \\\r\n --hash=sha256:00\r\n# note\r\n--index-url x\r\nb[c]==2; os_name=='nt'",
            "stored",
        ),
        ("requirements.txt", f"a @ git+https://example.org/a@{'f' * 40}", "stored"),
        ("requirements.txt", "a @ git+https://example.org/a@main", "reference"),
        ("requirements.txt", "a==1.*", "reference"),
        ("requirements.txt", "a==1\n-r other.txt", "reference"),
        ("requirements.txt", "# nothing", "missing"),
        ("conda.yaml", "dependencies: [python=3.11.7, pip<=23, {pip: [a==1]}]", "stored"),
        ("conda.yaml", "dependencies: [numpy=1.26]", "reference"),
        ("conda.yaml", "[", "lost"),
        ("uv.lock", '[[package]]\nname = "a"\nversion = "1"', "stored"),
    ],
)
def test_only_exact_pins_fix_a_runtime(name, text, state):
    assert read_environment(name, text.encode(), name).state == state


@given(
    st.sampled_from(["requirements.txt", "conda.yaml", "uv.lock"]), st.binary() | st.text().map(str.encode)
)
def test_noise_never_fixes_a_runtime(name, data):
    assert read_environment(name, b"?" + data, name).state is not State.STORED


cells = st.text("ab,;\t\"'\né 1", min_size=1).map(lambda text: f"x{text}")


@given(
    st.lists(st.tuples(cells, cells), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "March decisions\r\n\r\n"]),
)
def test_a_table_reads_the_same_however_it_was_saved(rows, separator, encoding, title):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("Request", "Output"), *rows, ("", "")])
    read = tables.read_rows("t.csv", codecs.encode(title + text.getvalue(), encoding), Names())
    assert [(row["Request"], row["Output"]) for row in read] == rows


@given(st.sampled_from(["t.json", "t.jsonl", "t.csv", "t.parquet"]), st.binary() | st.just(b"[" * 100_000))
def test_a_damaged_table_is_called_malformed(name, data):
    try:
        rows = list(tables.read_rows(name, data, Names()))
    except BadInput as error:
        causes = "malformed" if isinstance(error, tables.Malformed) else "compressed|save it as UTF-8"
        assert re.search(causes, str(error))
    else:
        assert all(isinstance(row, dict) for row in rows)
