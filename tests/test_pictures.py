"""Pictures and exports."""

from xml.etree import ElementTree

import meshio
import numpy as np
import pytest
from helpers import CONFIGS, manufactured, poisson
from matplotlib.figure import Figure

import gpmpi
from gpmpi.pictures.curves import draw_sweep
from gpmpi.results.export import export

HOLED = gpmpi.Box(
    x=(0, 1), y=(0, 1), holes={"hole": {"ball": {"center": [0.5, 0.5], "radius": 0.25}}}
)


@pytest.fixture
def figures(monkeypatch):
    """The figures that were saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, *a, **k: (save(figure, *a, **k), saved.append(figure))
    )
    return saved


@pytest.fixture
def plot(gpmpi_command, tmp_path, figures):
    def draw(problem, *words):
        gpmpi.solve(problem, out=tmp_path / "r.h5")
        status, _, errors = gpmpi_command("plot", "r.h5", *words)
        assert status == 0 and (tmp_path / "r.png").stat().st_size > 5000, errors
        return figures[-1].axes

    return draw


def titles(panels):
    return [axes.get_title() for axes in panels]


def heat(dimension=1, **tables):
    time = {"end": 0.04, "save_every": 0.01, "step": 0.01, "initial": "u = sin(pi*x)"}
    keys = {
        "domain": gpmpi.Box(**dict.fromkeys("xy"[:dimension], (0, 1))),
        "points": 30 * dimension**3,
    }
    return poisson(
        "diff(u, t) = lap(u)",
        time=time,
        boundary={"default": "u = exp(-pi^2*t)*sin(pi*x)"},
        **keys | tables,
    )


def test_a_map_leaves_holes_empty_and_shows_the_error(plot):
    value, error = panels = plot(manufactured(domain=HOLED, points=500))
    drawn, (x, y) = value.collections[0].get_array(), np.meshgrid(*[np.linspace(0, 1, 320)] * 2)
    assert (
        titles(panels) == ["u", "error(u)"]
        and (drawn.mask == (np.hypot(x - 0.5, y - 0.5) < 0.25)).all()
    )
    assert np.abs(drawn - np.sin(3 * x + 1) * np.cos(2 * y)).max() == pytest.approx(
        error.collections[0].norm.vmax, rel=1e-6
    )


def test_steps_in_one_dimension_give_curves_and_a_map(plot):
    curves, both = plot(heat())
    assert [line.get_ydata().max() for line in curves.lines] == pytest.approx(
        np.exp(-(np.pi**2) * np.arange(5) / 100), abs=1e-4
    )
    assert both.get_ylabel() == "t" and both.collections[0].get_array().shape == (5, 400)


def test_steps_in_two_dimensions_give_frames(plot):
    assert titles(plot(heat(2))) == [f"u at t = {t}" for t in (0, 0.01, 0.03, 0.04)]
    (profile,) = plot(heat(2), "--at", "t=0.02", "--at", "x=0.5", "--of", "2*u")
    assert profile.get_xlabel() == "y" and profile.lines[0].get_ydata() == pytest.approx(
        2 * np.exp(-0.02 * np.pi**2), abs=1e-3
    )


def test_three_dimensions_give_slices(plot):
    panels = plot(manufactured(dimension=3, points=400, exact={}))
    assert titles(panels) == ["u at z = 0.5", "u at y = 0.5", "u at x = 0.5"]
    assert panels[1].collections[0].get_array()[-1, 0] == pytest.approx(
        np.sin(1) * np.cos(1) * np.e, abs=1e-4
    )


def test_observations_and_uncertainty_are_shown(plot):
    curves, value, _, spread, beside, misses = panels = plot(
        gpmpi.read_problem(CONFIGS / "diffusivity.toml")
    )
    assert (
        titles(panels)[:5] == ["u", "u", "std(u)", "std(u)", "u in diffusivity.csv"]
        and "D = 0.19" in value.figure.get_suptitle()
    )
    assert len(value.collections[1].get_offsets()) == 60 and len(curves.collections) == len(
        curves.lines
    )
    assert 1e-4 < spread.collections[0].get_array().max() < 1e-2
    fitted, seen = beside.lines[0].get_data()
    assert np.array_equal(value.collections[1].get_array(), seen)
    assert misses.lines[0].get_ydata() == pytest.approx((seen - fitted) / 2e-3)


def test_each_sensor_is_drawn_in_time_with_its_fit(plot):
    *_, beside, _ = plot(gpmpi.read_problem(CONFIGS / "sensors.toml"))
    assert [text.get_text() for text in beside.get_legend().get_texts()] == ["at 0.004", "at 0.012"]
    (times, seen), curve = (line.get_data() for line in beside.lines[2:])
    assert np.interp(times, *curve) == pytest.approx(seen, abs=0.7)


def test_a_sweep_has_readable_axes_and_plain_labels(figures, tmp_path):
    rows = [
        {"n": n, "f": "$\\x$", "status": "solved", "error(u)": 1 / int(n), "seconds": 1}
        for n in ("10", "1000")
    ]
    draw_sweep(str(tmp_path / "s.png"), ["n", "f"], rows)
    errors, seconds = figures[0].axes
    assert (
        "0.01" in [label.get_text() for label in errors.get_yticklabels()]
        and seconds.get_xscale() == "log"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plot", "--at", "q=1"], "not a coordinate"),
        (["plot", "--at", "x=7"], "between 0 and 1"),
        (["plot", "--at", "t=7"], "outside the run"),
        (["plot", "--out", "r.h5"], "End its name with .png"),
        (["export", "r.h5"], "End its name with .vtu"),
        (["export", "no/r.vtu"], "Cannot write"),
    ],
)
def test_bad_arguments(gpmpi_command, tmp_path, words, message):
    gpmpi.solve(heat(), out=tmp_path / "r.h5")
    status, _, errors = gpmpi_command(words[0], "r.h5", *words[1:])
    assert status == 2 and message in errors


def pieces(path):
    if path.suffix == ".vtu":
        return [meshio.read(path)]
    return [
        meshio.read(path.with_name(each.get("Source")))
        for each in ElementTree.parse(path).iter("Piece")
    ]


@pytest.mark.parametrize(
    ("tables", "volume", "tolerance"),
    [
        ({"dimension": 1, "points": 30}, 1, 1e-12),
        ({"domain": HOLED, "points": 600}, 1 - np.pi / 16, 2e-3),
        ({"points": {"count": 400, "layout": "grid"}}, 1, 1e-12),
        ({"dimension": 3, "points": 700}, 1, 1e-9),
    ],
)
def test_exported_cells_fill_the_domain(comm, folder, tables, volume, tolerance):
    solution, awkward = gpmpi.solve(manufactured(**tables), comm), "where(x < 2, 3*u, 0)"
    meshes, d = pieces(export(solution, folder / "r.vtu", ["u", awkward])), solution.model.dimension
    corners = np.concatenate([mesh.points[mesh.cells[0].data][..., :d] for mesh in meshes])
    sizes = np.linalg.det(corners[:, 1:] - corners[:, :1]) / [1, 2, 6][d - 1]
    assert sizes.min() > 0 and sizes.sum() == pytest.approx(volume, abs=tolerance)
    for mesh in meshes:
        truth = solution.evaluate(mesh.points[:, :d], "truth")
        np.testing.assert_allclose(
            mesh.point_data["u"] - mesh.point_data["error(u)"], truth, atol=1e-12
        )
        np.testing.assert_allclose(mesh.point_data[awkward], 3 * truth, atol=1e-3)


def test_a_time_series_is_exported(gpmpi_command, tmp_path):
    gpmpi.solve(heat(2), out=tmp_path / "r.h5")
    assert gpmpi_command("export", "r.h5", "a & b.vtu")[:2] == (0, "Wrote a & b.pvd\n")
    listed = list(ElementTree.parse(tmp_path / "a & b.pvd").iter("DataSet"))
    assert [float(each.get("timestep")) for each in listed] == pytest.approx(
        [0, 0.01, 0.02, 0.03, 0.04]
    )
    for each in listed:
        mesh, time = meshio.read(tmp_path / each.get("file")), float(each.get("timestep"))
        np.testing.assert_allclose(
            mesh.point_data["u"],
            np.exp(-(np.pi**2) * time) * np.sin(np.pi * mesh.points[:, 0]),
            atol=1e-4,
        )
