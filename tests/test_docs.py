"""The manual's links, and the names that its reference must list."""

import re
from pathlib import Path

import pytest
import tomli

import lpm_nerfstudio

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_reference_lists_every_method_and_exported_name():
    project = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    names = *project["entry-points"]["nerfstudio.method_configs"], *lpm_nerfstudio.__all__
    assert [name for name in names if f"`{name}`" not in prose_of(ROOT / "docs/reference.md")] == []
