"""What the README, the manual and `--help` tell a new user is true."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer.main

from tests.support.cli import ROOT
from tests.support.recordings import home, recorded
from tracebench.cli.main import _join_horizons, app
from tracebench.errors import BadInput, import_extra

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAM = typer.main.get_command(app)
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def parse(line, is_whole=True):
    """Raises what the program would, and runs nothing. A mention in a sentence may leave out arguments."""
    line = re.sub(r"\[(--[^\]]*)\]", r"\1", re.split(r" (?:[|>&]|2>)", line)[0])
    command, words = PROGRAM, _join_horizons(shlex.split(line, comments=True)[1:])
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, line
        command = command.commands[words.pop(0)]
    flags = {"--help"}.union(*({*each.opts, *each.secondary_opts} for each in command.params))
    assert {word.split("=")[0] for word in words if word.startswith("--")} <= flags, line
    if is_whole and "--help" not in words:
        command.make_context("tracebench", words)


def command_paths(command=PROGRAM, path=()):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_paths(inner, (*path, name))


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_command_line_parses(page):
    for language, block in FENCE.findall(page.read_text()):
        if language == "sh":
            for line in re.findall(
                r"^ *(?:\w+=\S+ )*(tracebench .*)", block.replace("\\\n", ""), re.MULTILINE
            ):
                parse(line)
    for span in re.findall(r"`+([^`]+)`+", prose(page)):
        if span.startswith("tracebench "):
            parse(span, is_whole=False)
        elif span.split(" ")[0] in PROGRAM.commands and " --" in span.replace("[", ""):
            parse(f"tracebench {span}", is_whole=False)


@pytest.mark.parametrize(
    "line", ["audti RUN", "keys drop", "verify RUN --keys a", "export RUN", "show a --limit x"]
)
def test_a_wrong_command_line_would_be_noticed(line):
    with pytest.raises(Exception, match=r"tracebench|output|integer"):
        parse(f"tracebench {line}")


@each_page
def test_every_link_and_anchor_resolves(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_configuration_page_names_every_variable():
    sources = (file for top in ("core", "integrations", "gpu") for file in (ROOT / top).rglob("*.py"))
    read = {name for file in sources for name in re.findall(r'"(TRACEBENCH_[A-Z_]+)"', file.read_text())}
    assert read <= set(re.findall(r"TRACEBENCH_\w+", (ROOT / "docs/configuration.md").read_text()))


@pytest.mark.parametrize("path", list(command_paths()), ids=" ".join)
def test_each_help_has_an_example_that_can_be_pasted(cli, path):
    printed = cli(*path, "--help").out
    [example] = re.findall(r"Example: (.*)\n\n", printed)
    assert example.startswith(" ".join(["tracebench", *path])) and "...\n" not in printed.partition("\n")[2]
    parse(example)


@pytest.mark.parametrize("path", [(), ("keys",), ("store",)])
def test_a_group_on_its_own_prints_its_help(cli, path):
    assert cli(*path) == cli(*path, "--help")


def test_a_usage_error_names_the_help_to_read(cli):
    cli("store", "hold").refused(2, "--reason", "`tracebench store hold --help`")


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        ({"url": "file:///clone", "dir_info": {}}, "pip install '.[s3]'"),
        ({}, "pip install '.[s3]'"),
        ({"url": "file:///t.whl", "archive_info": {}}, "pip install 'tracebench[s3] @ file:///t.whl'"),
        (
            {"url": "https://example.org/t", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "pip install 'tracebench[s3] @ git+https://example.org/t@abc'",
        ),
    ],
)
def test_a_missing_extra_is_installed_from_where_tracebench_came(monkeypatch, origin, command):
    (info := Path("tracebench-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: tracebench\nVersion: 1\n")
    (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(sys, "path", [str(Path.cwd())])
    with pytest.raises(BadInput, match=re.escape(command)):
        import_extra("no_such_library", "s3", "this")


def test_a_broken_library_is_not_only_called_missing(monkeypatch):
    Path("broken_library.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(BadInput, match="undefined symbol"):
        import_extra("broken_library", "s3", "this")


def test_an_auditor_with_no_keys_is_told_what_to_ask_for(cli, monkeypatch):
    capsule, ids = recorded()
    cli("export", capsule.path, "--decision", ids[1], "--output", "one.tar")
    cli("keys", "export", "--output", "team.pem")
    monkeypatch.setenv("TRACEBENCH_HOME", str(home().with_name("auditor")))
    refused = cli("verify", "one.tar")
    assert refused.code == 1 and "--key FILE" in refused.err
    shown = cli("show", "one.tar", "--key", "team.pem")
    assert shown.code == 0 and "answer-1" in shown.out


def test_an_erasure_that_matched_nothing_says_so(cli):
    recorded()
    assert "nothing matched" in cli("erase", "--subject", "Person 1").err
    assert "nothing matched" not in cli("erase", "--subject", "person-1").err


def test_lifting_the_stores_hold_does_not_claim_to_lift_a_runs(cli):
    capsule, _ = recorded()
    cli("store", "hold", capsule.path, "--reason", "case 114")
    assert cli.json("store", "release")["released"] == []
    assert cli.json("store", "release", capsule.path)["released"]


def test_a_reports_format_follows_its_suffix_in_either_case(cli):
    assert "At 365 days" in cli("audit-run", recorded()[0].path, "--output", "AUDIT.JSON").err
    assert json.loads(Path("AUDIT.JSON").read_text())["decisions"] == 3
