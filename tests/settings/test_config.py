import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import ROOT
from tracebench.settings.config import SIZE_LIMIT, Settings, load_settings, parse_days


def test_flags_beat_the_environment_which_beats_the_file():
    Path("pyproject.toml").write_text('[tool.tracebench]\nhorizons = [1]\nprofile = "rag"\nstrict = true')
    os.environ.update(TRACEBENCH_HORIZONS="2", TRACEBENCH_PROFILE="llm")
    settings = load_settings(horizons="6m,10y")
    assert (settings.horizons, settings.profile, settings.strict) == ((180, 3650), "llm", True)


@pytest.mark.parametrize("text", ['[tool."tracebench"]\nrequire = 9', "[tool]\ntracebench.require = 9"])
def test_a_gate_is_found_however_its_table_is_spelt(text):
    Path("pyproject.toml").write_text(text)
    assert load_settings().require == 9


def test_a_comment_that_names_the_table_does_not_hide_a_config_above(monkeypatch):
    Path("tracebench.toml").write_text("require = 9")
    Path("inner").mkdir()
    Path("inner/pyproject.toml").write_text("# There is no [tool.tracebench] here.")
    monkeypatch.chdir("inner")
    assert load_settings().require == 9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_is_read(encoding):
    Path("tracebench.toml").write_bytes('# café\r\nhorizons = ["1y"]\r\n'.encode(encoding))
    assert load_settings().horizons == (365,)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("horizons = [", "not valid TOML"),
        ("horizon = [30]", "did you mean horizons?"),
        ("horizons = []", "at least one"),
        ("horizons = [-1]", "'-1' is not a number of days"),
        ("horizons = [true]", "not a number of days"),
        ('absent = ["model"]', "cannot be declared absent"),
        ("[drift]\nmodel_days = nan", "drift.model_days"),
        ('[names.seed]\nparams = ["s"]', "'random_seed'"),
        ("require = 365\n[tool.other]", "tool is not a setting"),
        ("version = 2", "version"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (SIZE_LIMIT + 1), "over the limit", id="large"),
    ],
)
def test_a_malformed_config_names_its_fault(cli, text, phrase):
    Path("tracebench.toml").write_text(text)
    cli("audit-run", "abcd").refused(2, "tracebench.toml", phrase)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--horizons", "soon"], "--horizons: 'soon'"),
        (["--profile", "vision"], "--profile"),
        (["--as-of", "01/02/2027"], "2027-03-25"),
        (["--format", "pdf"], "--format"),
        (["--config", "absent.toml"], "cannot read the config"),
    ],
)
def test_a_bad_flag_is_named(cli, flags, phrase):
    cli("audit-run", "abcd", *flags).refused(2, phrase)


@given(st.integers(0, 1000), st.sampled_from([("", 1), ("d", 1), ("W", 7), ("m", 30), (" y", 365)]))
def test_units_multiply(number, unit):
    assert parse_days(f"{number}{unit[0]}") == number * unit[1]


def test_the_manuals_config_is_valid_and_shows_every_setting():
    example = (ROOT / "docs/configuration.md").read_text().split("```toml")[1].split("```")[0]
    Path("tracebench.toml").write_text(example)
    assert load_settings().model_fields_set == set(Settings.model_fields)
