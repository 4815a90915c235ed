"""Every example in the manual runs, or is an excerpt of a file that other tests run."""

import json
import re
from pathlib import Path

import pytest

from samestep.config.model import Config, parse_config

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(?:<!-- from (\S+) -->\n+)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_work(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for source, language, code in BLOCK.findall(page.read_text()):
        if source:
            lines = {line.strip() for line in (ROOT / source).read_text().splitlines()}
            assert {line.strip() for line in code.splitlines()} - {"", "..."} - lines == set(), source
        elif language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "json" and '"samestep"' in code:
            parse_config(json.loads(code if code.startswith("{") else f"{{{code}}}")["samestep"])


@pages
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pages
def test_the_linked_headings_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", BLOCK.sub("", page.read_text())):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_config_reference_has_every_key():
    reference = (ROOT / "docs/config.md").read_text()
    assert [name for name in Config.model_fields if f"| `{name}` |" not in reference] == []
