"""An installed gpmpi works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import CONFIGS, ENVIRONMENT, ROOT

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}


def run(*words, **options):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(place, source):
    run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", place)
    pip = (
        place / "bin" / "python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    )
    run(*pip, "--ignore-installed", source)
    return next(place.glob("lib/*/site-packages/gpmpi"))


def sources(package):
    return {
        path.relative_to(package): path.read_bytes()
        for path in package.rglob("*")
        if path.suffix in (".py", ".toml")
    }


@pytest.fixture(scope="module")
def place():
    """A folder with a space in its name, which any user can enter, with a copy of the sources."""
    with tempfile.TemporaryDirectory(prefix="gpmpi here ") as name:
        (folder := Path(name)).chmod(0o755)
        shutil.copytree(
            ROOT / "gpmpi",
            folder / "source" / "gpmpi",
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        for file in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / file, folder / "source")
        yield folder


def test_a_git_url_installs_every_file(place):
    git = (
        "git",
        "-C",
        place / "source",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
    )
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]):
        run(*git, *words)
    assert sources(install(place / "from git", f"git+{(place / 'source').as_uri()}")) == sources(
        ROOT / "gpmpi"
    )
    assert run(place / "from git" / "bin" / "gpmpi", "--version", cwd=place).startswith("gpmpi 0.")


def test_a_read_only_wheel_runs_the_main_job_for_a_plain_user(place):
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        place,
        place / "source",
    )
    package, tools = (
        install(place / "from wheel", next(place.glob("gpmpi-*.whl"))),
        place / "from wheel" / "bin",
    )
    run("chmod", "-R", "a+rX,a-w", place / "from wheel")
    (home := place / "home").mkdir()
    home.chmod(0o777)
    # Root becomes nobody, unless the dependencies lie where only root can reach them.
    reachable = all(folder.stat().st_mode & 1 for folder in Path(sys.executable).resolve().parents)
    environment = {
        key: value for key, value in ENVIRONMENT.items() if not key.startswith(("XDG_", "NUMBA_"))
    }
    user = {"cwd": home, "env": environment | {"HOME": str(home)}} | (
        NOBODY if os.geteuid() == 0 and reachable else {}
    )
    shutil.copy(CONFIGS / "elliptic.toml", home)
    summary = json.loads(
        run("mpiexec", "-n", 2, tools / "gpmpi", "run", "elliptic.toml", "--json", **user)
    )
    assert summary["ranks"] == 2 and summary["errors"]["u"]["rms"] < 1e-6
    run(tools / "gpmpi", "init", "first", **user)
    script = (
        "import gpmpi; print(gpmpi.__file__); "
        "print(gpmpi.solve(gpmpi.read_problem('elliptic.toml'), points=900))"
    )
    said = run(tools / "python", "-c", script, **user)
    assert said.startswith(str(package)) and "1 rank" in said and (home / "first.toml").exists()
