"""Interpolation of tables and arrays."""

import numpy as np
import pytest
from helpers import poisson, rms, scattered, slope

import gpmpi
from gpmpi.model.gridded import on_grid
from gpmpi.model.scattered import on_points

ROUGH = {
    "step": lambda x: np.where(x < 0.47, 1.0, 100.0),
    "spike": lambda x: 1 + 50.0 * (np.abs(x - 0.5) < 0.03),
    "ramp": lambda x: np.clip(20 * (x - 0.4), 0, 1),
    "decades": lambda x: 10 ** (-12 * x),
}


@pytest.mark.parametrize("shape", ROUGH)
@pytest.mark.parametrize("even", [True, False])
def test_a_line_stays_between_the_rows_on_either_side(shape, even):
    line = np.linspace(0, 1, 21) if even else np.sort([0, *scattered(19, 1)[:, 0], 1])
    values = ROUGH[shape](line)
    x = np.linspace(0, 1, 2001)[1:-1]
    found = on_grid([line], values, np.zeros(1), np.ones(1))(x[:, None], (0,))
    after = np.searchsorted(line, x)
    around = np.sort([values[after - 1], values[after]], axis=0)
    assert (found >= around[0] * (1 - 1e-9) - 1e-14).all() and (
        found <= around[1] * (1 + 1e-9) + 1e-14
    ).all()


def test_an_inclusion_stays_in_range_on_a_grid_and_at_scattered_points():
    def inclusion(points):
        return np.where(np.hypot(*(points - 0.5).T) < 0.3, 100.0, 1.0)

    line = np.linspace(0, 1, 15)
    nodes = np.stack(np.meshgrid(line, line, indexing="ij"), axis=-1).reshape(-1, 2)
    box = np.zeros(2), np.ones(2)
    for at in (
        on_grid([line, line], inclusion(nodes).reshape(15, 15), *box),
        on_points(scattered(300), inclusion(scattered(300)), *box),
    ):
        found = at(scattered(5000, seed=1), (0, 0))
        assert found.min() == pytest.approx(1, abs=1e-9) and found.max() == pytest.approx(
            100, abs=1e-9
        )


def test_smooth_values_keep_a_high_order():
    x = scattered(500, 1)
    counts = [20, 40, 80]
    misses = []
    for line in (np.linspace(0, 1, count) for count in counts):
        at = on_grid([line], 2 + np.sin(7 * line), np.zeros(1), np.ones(1))
        misses.append(np.abs(at(x, (0,)) - 2 - np.sin(7 * x[:, 0])).max())
    assert slope(counts, misses) > 5 and misses[-1] < 1e-7


def wall(folder, x, k, points):
    np.savetxt(folder / "k.csv", np.column_stack([x, k]), delimiter=",", header="x,k", comments="")
    return poisson(
        "div(k*grad(u)) = 0",
        define={"k": {"file": str(folder / "k.csv"), "column": "k"}},
        domain=gpmpi.Box(x=(0, 1)),
        boundary={"x_min": "u = 0", "x_max": "u = 1"},
        points=points,
    )


def test_a_step_that_the_points_resolve_is_solved(tmp_path):
    x = np.linspace(0, 1, 22)
    solution = gpmpi.solve(wall(tmp_path, x, np.where(x < 0.5, 1, 10), 1500))
    fine = np.linspace(0, 1, 100_001)
    resistance = np.cumsum(1 / solution.evaluate((fine[1:] + fine[:-1]) / 2, "k"))
    np.testing.assert_allclose(
        solution.evaluate(fine[1::5000]), resistance[::5000] / resistance[-1], atol=1e-5
    )
    assert solution.evaluate([0.6])[0] == pytest.approx(0.51 / 0.55, abs=3e-3)


def test_the_points_find_a_narrow_step_by_default(tmp_path):
    rows = [0, 0.2, 0.5, 0.501, 0.8, 1]
    solution = gpmpi.solve(wall(tmp_path, rows, [1, 1, 1, 10, 10, 10], {}))
    resistance = solution.output("integral(1/k)").value
    assert resistance == pytest.approx(0.55, abs=1e-3)
    assert solution.evaluate([0.25])[0] == pytest.approx(0.25 / resistance, abs=1e-6)


@pytest.mark.parametrize("width", [1e-9, 1e-3])
def test_a_step_that_they_do_not_is_refused(tmp_path, width):
    with pytest.raises(gpmpi.InputError, match=r"jumps near x = 0\.[45]"):
        gpmpi.solve(wall(tmp_path, [0, 0.2, 0.5, 0.5 + width, 0.8, 1], [1, 1, 1, 10, 10, 10], 200))


@pytest.mark.parametrize("rise", [0.04, 1e-4])
@pytest.mark.parametrize("where", [0.47, 0.99])
def test_the_estimate_counts_a_small_step(comm, folder, rise, where):
    x = [0, where, where + 1e-9, 1]
    resistance = np.cumsum([0, where, 0, (1 - where) / (1 + rise)])
    (own := folder / str(comm.rank)).mkdir()
    solution = gpmpi.solve(wall(own, x, [1, 1, 1 + rise, 1 + rise], 200), comm)
    at = np.linspace(0, 1, 101)
    miss = rms(solution.evaluate(at) - np.interp(at, x, resistance / resistance[-1]))
    assert 1e-3 * rise < miss < solution.summary["error_estimate"]["u"] < rise


@pytest.mark.parametrize("kind", ["array", "grid", "scattered"])
def test_a_peak_between_the_points_is_refused(comm, folder, kind):
    line = np.linspace(0, 1, 101)
    places = np.stack(np.meshgrid(line, line, indexing="ij"), axis=-1).reshape(-1, 2)
    values = np.where((np.abs(places - [0.37, 0.61]) < 1e-9).all(axis=1), 1e4, 1.0)
    rows = np.column_stack([places, values])[kind == "scattered" :]
    np.savetxt(
        file := folder / f"{comm.rank}.csv", rows, delimiter=",", header="x,y,f", comments=""
    )
    source = values.reshape(101, 101) if kind == "array" else {"file": str(file), "column": "f"}
    with pytest.raises(gpmpi.InputError, match=r"peak near x = 0\.37, y = 0\.61"):
        gpmpi.solve(poisson("-lap(u) = f", define={"f": source}), comm)


def test_a_small_peak_is_counted_and_one_outside_the_domain_is_not():
    values = np.ones(10_001)
    values[3712] += 100
    keys = {"define": {"f": values}, "points": 50}
    solution = gpmpi.solve(poisson("-lap(u) = f", domain=gpmpi.Box(x=(0, 1)), **keys))
    x = solution.points[:, 0]
    exact = x * (1 - x) / 2 + 0.01 * np.minimum(x * (1 - 0.3712), 0.3712 * (1 - x))
    assert 1 / 5 < solution.summary["error_estimate"]["u"] / rms(solution.values["u"] - exact) < 5
    holed = gpmpi.Box(x=(0, 1), holes={"gap": {"box": {"x": (0.3, 0.4)}}})
    assert (
        gpmpi.solve(poisson("-lap(u) = f", domain=holed, **keys)).summary["error_estimate"]["u"]
        < 1e-5
    )
