"""Every snippet in the manual runs, and every link leads somewhere."""

import re

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language):
    found = [
        (page.stem, code) for page in PAGES for code in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
    ]
    return [pytest.param(code, id=name) for name, code in found]


@pytest.mark.parametrize("text", snippets("toml"))
def test_problem_files(gpmpi_command, tmp_path, text):
    (tmp_path / "p.toml").write_text(text)
    status, output, _ = gpmpi_command("run", "p.toml")
    assert status == 0 and float(re.search(r"estimated RMS error ([-+.e\d]+)", output)[1]) < 0.01


@pytest.mark.parametrize("code", snippets("python"))
def test_python(monkeypatch, tmp_path, code):
    assert "assert" in code
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in [h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", target.read_text(), re.M)]
