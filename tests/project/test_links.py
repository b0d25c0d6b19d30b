"""The manual's links, and the mentions of its pages elsewhere, lead somewhere."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from rich.markdown import Markdown

from support.servers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
NOT_OURS = {"build", "dist", "shared"}


def links_in(page):
    """The targets of the page's links and images, without those on the web."""
    tokens = [part for token in Markdown(page.read_text()).parsed for part in token.children or []]
    targets = [token.attrGet("href") or token.attrGet("src") for token in tokens]
    return [link for link in map(urlsplit, filter(None, targets)) if not link.scheme]


def anchors_in(page):
    """The anchors that GitHub gives to the page's headings."""
    tokens = Markdown(page.read_text()).parsed
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ("".join(part.content for part in heading.children) for heading in headings)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def target_of(link, page):
    return (page.parent / unquote(link.path)).resolve() if link.path else page.resolve()


def broken_links_in(page):
    def resolves(link):
        target = target_of(link, page)
        return target.exists() and (not link.fragment or link.fragment in anchors_in(target))

    return [link.geturl() for link in links_in(page) if not resolves(link)]


def project_files():
    folders = [path for path in ROOT.glob("[!.]*") if path.is_dir() and path.name not in NOT_OURS]
    paths = [path for folder in [*folders, ROOT / ".ci"] for path in folder.rglob("*")]
    return [path for path in [*ROOT.glob("*"), *paths] if path.is_file() and path.suffix != ".pyc"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    assert broken_links_in(page) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# ONNX's `ops`\n\n[a](#onnxs-ops) [b](#ops) ![c](gone.svg) `[d](code.md)`\n\n"
        "| x |\n| - |\n| [e](page.md#onnxs-ops), [wrapped f](gone.md) |\n"
    )
    assert broken_links_in(page) == ["#ops", "gone.svg", "gone.md"]


def test_the_readme_links_to_every_page_of_the_manual():
    readme = ROOT / "README.md"
    linked = {target_of(link, readme) for link in links_in(readme)}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} - linked == set()


def test_every_page_that_any_file_mentions_exists():
    mentions = {
        (path, name.decode())
        for path in project_files()
        for name in re.findall(rb"(?<![\w/])docs/[\w/-]+\.md\b", path.read_bytes())
    }
    assert any(path.suffix == ".py" for path, _ in mentions)
    assert {(path, name) for path, name in mentions if not (ROOT / name).exists()} == set()
