"""The user's own modules are sealed as they were imported, or the audit shows a gap."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import estimator
from tests.support.recordings import files_holding, home
from tracebench.source.masking import mask_source
from tracebench.source.model_code import ModelCode

RULE = "import shared\nLABEL = 'low'\ndef rule(x):\n    import late\n    return x\n"


def test_only_what_the_model_needs_is_sealed_with_its_late_imports(checkout):
    checkout(unrelated="")
    code = ModelCode([checkout(rules=RULE, shared="import json", late="").rule, os.path.join])
    assert (sorted(code.modules), code.blockers) == (["late", "rules", "shared"], [])


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (
            lambda module: Path(module.__file__).write_text(RULE.replace("return x", "return -x")),
            "whose rule differs",
        ),
        (lambda module: setattr(module, "LABEL", "high"), "whose LABEL differs"),
        (lambda module: Path(module.__file__).unlink(), "cannot be read"),
    ],
)
def test_a_module_that_is_not_what_its_file_says_is_a_blocker(checkout, change, phrase):
    change(module := checkout(rules=RULE, shared="", late=""))
    [blocker] = ModelCode(module.rule).blockers
    assert phrase in blocker


def test_code_that_cannot_be_sealed_fails_the_gate_and_never_replays(cli, watched, checkout, tmp_path):
    model = estimator(checkout, "return rows")
    (tmp_path / "checkout/rules.py").unlink()
    with watched() as run:
        model.predict([1])
    assert "module rules" in str(cli.audit(run, "--require", "30", code=1)["gaps"])
    assert cli.json("replay", run, "--trust-code", code=1)["findings"][0]["code"] == "not_captured"


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = "%s"',
        'api_key: str = "%s"',
        'f(password="%s")',
        '{"secret": "%s"}',
        'os.getenv("DB_PASSWORD", "%s")',
        'URL = "postgresql://u:%s@db/x"',
        "# password: %s",
    ],
)
def test_a_secret_in_source_is_masked_and_the_source_still_compiles(line):
    masked = mask_source(f"é = 1\n{line % 'hunter2'}\npassword = os.environ['PASSWORD']\n".encode())
    assert b"hunter2" not in masked and masked.endswith(b"os.environ['PASSWORD']\n")
    compile(masked, "masked", "exec")


@given(
    st.text(st.characters(codec="utf-8"), max_size=30),
    st.sampled_from(["password", "password=", "api_key: ", "x"]),
)
def test_masking_never_breaks_a_string(text, start):
    compile(mask_source(f"value = [{start + text!r}, {start!r}]\n".encode()), "masked", "exec")


def test_a_secret_that_a_model_holds_is_not_stored(cli, watched, checkout):
    model = estimator(checkout, "return rows")
    model.api_key = "hunter2"
    with watched() as run:
        model.predict([1])
    assert (
        not files_holding(home(), b"hunter2") and "secret" in cli.audit(run)["components"]["model"]["source"]
    )


def test_a_module_edited_after_its_import_is_stored_as_imported(watched, checkout):
    with watched():
        module = checkout(rules=RULE, shared="", late="")
        Path(module.__file__).write_text(RULE.replace("return x", "return -x"))
        code = ModelCode(module.rule)
    assert (code.files["rules.py"], code.blockers) == (RULE.encode(), [])
