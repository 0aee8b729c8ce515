import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ +(.*\S)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append(link)
    return broken_links


def test_missing_file_and_anchor_are_detected(tmp_path):
    page = tmp_path / "page.md"
    links = ["#use-twpatch", "page.md#use-twpatch", "page.md", "#comment", "page.md#missing", "missing.md"]
    page.write_text("## Use `tw.patch`\n```python\n# comment\n```\n" + " ".join(f"[text]({link})" for link in links))
    assert find_broken_links(page) == links[3:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    assert find_broken_links(page) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_snippets_run(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for snippet in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(snippet, namespace)


def test_own_kernel_example_runs():
    output = subprocess.check_output([sys.executable, "-m", "examples.own_kernel"], cwd=ROOT, text=True)
    assert "tensor([3., 3., 3.]" in output
