"""Runs each page's code: its Python blocks as one script, then its bash blocks.

A Python block that begins with `# NAME.py` is saved as that file. Console blocks are not run.
"""

import re
import subprocess

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


RUNNABLE = [
    pytest.param(page, marks=[pytest.mark.cold] if page.name == "README.md" else [])
    for page in PAGES
    if blocks(page, "(?:python|bash)")
]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, run_python, shell_variables):
    script = ""
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / name[1]).write_text(block)
        else:
            script += block
    assert "Traceback" not in run_python("-c", script)
    for block in blocks(page, "bash"):
        subprocess.run(["bash", "-ec", block], cwd=tmp_path, env=shell_variables, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
