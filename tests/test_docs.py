"""The links in the Markdown files lead somewhere, and so do the paths that they and the scripts name."""

import re

import pytest
from driving import ROOT
from markdown_it import MarkdownIt

FOLDERS = ("benchmarks", "docs", "skills", "tests")
PAGES = [*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))]
SCRIPTS = [*(ROOT / "scripts").iterdir(), ROOT / ".ci" / "run"]
SOURCE_PATH = re.compile(r"(?<![\w/])(?:benchmarks|evaluator|evolve|seeds|tests)/[a-z0-9_/]+\.py\b")


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    headings = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    for link in filter(None, (each.attrGet("href") or each.attrGet("src") for each in inline)):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert not list(broken_links(page))


def test_every_source_file_that_is_named_exists():
    named = {path for file in PAGES + SCRIPTS for path in SOURCE_PATH.findall(file.read_text())}
    assert "tests/main_job.py" in named
    assert not [path for path in named if not (ROOT / path).exists()]


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("# A `b`, c\n[1](#a-b-c) [2](a.md#d) ![3](e.png) `[4](code.md)`\n")
    assert list(broken_links(page)) == ["a.md#d", "e.png"]
