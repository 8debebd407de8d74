"""Problem files and tables, as people save them and as they mistype them."""

import numpy as np
import pytest
from helpers import CONFIGS

import gpmpi
from gpmpi.inputs.tables import Sheet

ELLIPTIC = (CONFIGS / "elliptic.toml").read_text()


def read(tmp_path, content, *settings):
    (file := tmp_path / "p.toml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return gpmpi.read_problem(file, settings)


def test_byte_order_mark_line_ends_and_accents(tmp_path):
    saved = ("# Température\n" + ELLIPTIC).replace("\n", "\r\n").encode("utf-8-sig")
    assert read(tmp_path, saved) == read(tmp_path, ELLIPTIC)


def test_settings_override_keys(tmp_path):
    settings = (
        "points.count=4e4",
        "solver.method=dense",
        "kernel.lengthscale={x=1, y=2}",
        "define.f=2*x",
    )
    problem = read(tmp_path, ELLIPTIC, *settings)
    assert (problem.points.count, problem.solver.method, problem.define["f"]) == (
        40000,
        "dense",
        "2*x",
    )
    assert problem.kernel.lengthscale == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("points.cuont=5", r"Unknown key 'points\.cuont'\. Did you mean 'count'"),
        ("solvr.rho=3", "Did you mean 'solver'"),
        ("solver.neighbors=3", "Did you mean 'neighbours'"),
        ("kernel.u.nuu=3", r"'kernel\.u\.nuu'\. Did you mean 'nu'"),
        ("points.count=-5", r"points\.count = -5: it must be greater than 0"),
        ("points.count=true", "valid integer"),
        ("points.boundary=20000", "below count"),
        ("kernel.nu=3", r"one of 1\.5, 2\.5"),
        ("kernel.lengthscale=nan", r"kernel\.lengthscale"),
        ("define.f=inf", "finite"),
        ("solver.method=fast", "'auto', 'sparse' or 'dense'"),
        ("solver={rho=3, neighbours=9}", "only one"),
        ("domain.box.x=[1, 0]", "low below high"),
        ("points.count.x=1", "not a table"),
        ("solver.petsc=-ksp_view ascii:stolen.txt", "not allowed"),
        ("solver.petsc=-pc_type python -pc_python_type os.abort", "not allowed"),
        ("solver.petsc=-options_file x", "not allowed"),
        ("points", "has no '='"),
    ],
)
def test_bad_keys(tmp_path, setting, message):
    with pytest.raises(gpmpi.InputError, match=message):
        read(tmp_path, ELLIPTIC, setting)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ELLIPTIC.encode("utf-16"), "not UTF-8"),
        (ELLIPTIC.replace('"u = 0"', "“u = 0”"), "not valid TOML.*line 13"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2_000_000, "limit of 1 MB"),
        ("", "'unknowns' is missing"),
        (ELLIPTIC.replace("count = 10000", 'equations = ["u = 1"]'), "above the first"),
    ],
    ids=range(6),
)
def test_bad_files(tmp_path, content, message):
    with pytest.raises(gpmpi.InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n0.5,1\n-2,0.25\n",
        "\ufeffx,y\r\n0.5,1\r\n-2,0.25",
        "x,y\r0.5,1\r-2,0.25\r",
        "Y\tnote\t X \n1\tété\t0.5\n0.25\t\t-2\n",
        'Run 5, "north\n\nx;y\n0,5;1\n;\n\n-2;2,5E-1\n',
        '"x","y",\n"0,5", "1",\n−2,"0,25",\n,,\n',
    ],
)
def test_tables_as_people_save_them(text):
    assert np.array_equal(Sheet("t.csv", text.encode(), "xy").numbers("xy"), [[0.5, 1], [-2, 0.25]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x,z\n1,2\n", "no column 'y'"),
        (b"", "no column"),
        (b"x,y\n", "no rows"),
        (b"title\nx,y\n1,2\n\n3,\n", "line 5: y is missing"),
        (b"x,y\n1,2\n3\n", "line 3: y is missing"),
        (b"x,y\n1,nan\n", "line 2: y is 'nan'"),
        (b"x,y\n0,5,1,5\n", "line 2.*decimal commas"),
        (b"x;y\n1.234,5;1\n", "line 2: x is '1.234,5'"),
        (b"x\ty\n1,234\t1\n", "line 2: x is '1,234'"),
        (b"x,y,y\n1,2,3\n", "ambiguous"),
        ("x,y,é\n1,2,3\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_bad_tables(content, message):
    with pytest.raises(gpmpi.InputError, match=f"t.csv.*{message}"):
        Sheet("t.csv", content, "xy").numbers("xy")
