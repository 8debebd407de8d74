"""Every snippet in the manual runs, and every link leads somewhere."""

import re
import subprocess

import pytest
from helpers import ENVIRONMENT, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language):
    found = [
        (page.stem, code)
        for page in PAGES
        for code in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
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


def test_the_tutorials_commands(tmp_path):
    script = "\n".join(
        re.findall("```sh\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S)
    )
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True, env=ENVIRONMENT
    )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"^0\.8,0\.5,([^,]+),-", done.stdout, re.M)[1]) == pytest.approx(
        1, abs=1e-5
    )  # On the pipe.
    assert {path.name for path in tmp_path.glob("p*.*")} >= {
        "points.png",
        "plate.png",
        "profile.png",
        "plate.vtu",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in [
                h.lower().replace(" ", "-")
                for h in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]
