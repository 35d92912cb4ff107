"""Every example in the README and the docs runs, page by page, in an empty folder."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tabpg.cli.main import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"((?:^<!--.*-->\n)*)^```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


def run_page(page, peers):
    namespace = {"__name__": "example"}
    for marks, language, code in BLOCK.findall(page.read_text("utf-8")):
        if "<!-- peers -->" in marks and not peers:
            continue
        if name := re.search(r"<!-- file: (\S+) -->", marks):
            Path(name[1]).write_text(code, "utf-8")
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "console":
            for line in re.findall(r"^\$ tabpg (.*)", code, re.MULTILINE):
                status = re.search(r"# exits? (?:with )?(\d)", line)
                arguments = shlex.split(line, comments=True)
                assert run(arguments) == (int(status[1]) if status else 0), line
    plt.close("all")


@pytest.mark.parametrize(
    ("page", "peers"),
    [
        pytest.param(page, True, marks=pytest.mark.peers, id=f"{page.name} with peers")
        for page in PAGES
        if "<!-- peers -->" in page.read_text("utf-8")
    ]
    + [pytest.param(page, False, id=page.name) for page in PAGES],
)
def test_examples_run(page, peers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, peers)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for target in re.findall(r"\]\((?!http)([^)#\s]+\.\w+)", prose):
        assert (page.parent / target).exists(), target
