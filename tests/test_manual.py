"""The commands, links and variables in the README and the manual are real."""

import re

import pytest
import typer

from tests.support.cli import ROOT
from tests.support.command_lines import PROGRAM, parse

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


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
    ("line", "error", "phrase"),
    [
        ("audti RUN", AssertionError, "audti"),
        ("keys drop", AssertionError, "drop"),
        ("verify RUN --keys a", AssertionError, "--keys"),
        ("export RUN", typer.BadParameter, "output"),
        ("show a --limit x", typer.BadParameter, "int"),
    ],
)
def test_a_wrong_command_line_would_be_noticed(line, error, phrase):
    with pytest.raises(error, match=phrase):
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
