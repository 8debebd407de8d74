"""[outputs], and vectors and tensors in results."""

import csv
import io
import json

import meshio
import numpy as np
import pytest
from helpers import CONFIGS, manufactured, poisson

import gpmpi
from gpmpi.results.export import export

TRUTH = "sin(3*x)*exp(y)"
MEAN = (1 - np.cos(3)) / 3 * (np.e - 1)
OUTPUTS = {
    "total": ("integral(u)", MEAN),
    "average": ("mean(u, y_max)", (1 - np.cos(3)) / 3 * np.e),
    "peak": ("maximum(u)", np.e),
    "steepest": ("minimum(diff(u, x), x_max)", 3 * np.cos(3) * np.e),
    "probe": ("at(u^2, [0.2, 0.5])", np.sin(0.6) ** 2 * np.e),
    "flux": ("integral(dn(u), x_min)", -3 * (np.e - 1)),
    "ratio": ("peak/total", np.e / MEAN),
    "slope": ("mean(grad(u))", [np.sin(3) * (np.e - 1), MEAN]),
    "spread": ("mean(abs(x - mean(x)))", 0.25),
}


def stated(**tables):
    outputs = {name: text for name, (text, _) in OUTPUTS.items()}
    return manufactured("-lap(u)", truth=TRUTH, points=900, outputs=outputs, **tables)


@pytest.mark.parametrize("solver", [{}, {"method": "dense"}])
def test_each_kind_has_its_value_within_its_error(comm, solver):
    outputs = gpmpi.solve(stated(solver=solver), comm).outputs
    for name, (_, truth) in OUTPUTS.items():
        value, error = map(np.array, outputs[name])
        assert (np.abs(value - truth) < 3 * error).all() and (error < 0.02).all(), name


def test_a_stored_result_gives_the_same_outputs_and_new_ones(comm, folder):
    solved = gpmpi.solve(stated(), comm, out=folder / "r.h5")
    loaded = gpmpi.load(folder / "r.h5", comm)
    assert loaded.outputs == solved.outputs
    assert loaded.output("integral(u)") == pytest.approx(solved.outputs["total"], rel=1e-6)
    assert loaded.output("2*peak").value == pytest.approx(2 * np.e, rel=1e-5)


def test_the_commands_print_them(gpmpi_command, tmp_path):
    _, printed, _ = gpmpi_command("run", CONFIGS / "fin.toml", "--json")
    peak = json.loads(printed)["outputs"]["peak"]
    _, printed, _ = gpmpi_command("eval", "fin.h5")
    rows = {row["output"]: row for row in csv.DictReader(io.StringIO(printed))}
    assert {key: float(rows["peak"][key]) for key in peak} == peak
    _, printed, _ = gpmpi_command("eval", "fin.h5", "--of", "mean(-k*grad(T), edge_1)")
    across, up = (float(row["value"]) for row in csv.DictReader(io.StringIO(printed)))
    assert up == pytest.approx(12500, rel=1e-4) and across < 0


def test_the_reactions_at_a_clamp_balance_the_load(comm):
    """The stress is singular at the clamp's ends, and its integral alone is off by per cents."""
    problem = gpmpi.Problem(
        unknowns=["u", "v"],
        equations=["div(sigma) = [0, 3]"],
        define={
            "strain": "(grad([u, v]) + transpose(grad([u, v])))/2",
            "sigma": "2*strain + trace(strain)*[[1, 0], [0, 1]]",
        },
        domain=gpmpi.Box(x=(0, 4), y=(0, 1)),
        boundary={"x_min": "[u, v] = [0, 0]", "default": "dot(sigma, normal) = [0, 0]"},
        points={"count": 1000, "layout": "even"},
        outputs={
            "force": "integral(dot(sigma, normal), x_min)",
            "moment": "integral(y*dot(sigma, normal)[x], x_min)",
        },
    )
    outputs = gpmpi.solve(problem, comm).outputs
    np.testing.assert_allclose(outputs["force"].value, [0, 12], atol=1e-9)
    assert abs(outputs["moment"].value + 24) < 3 * outputs["moment"].error < 0.24


def test_a_stepped_run_has_them_at_its_end():
    problem = poisson(
        "diff(u, t) = lap(u)",
        domain=gpmpi.Box(x=(0, 1)),
        time={"end": 0.1, "initial": ["u = sin(pi*x)"]},
        outputs={"heat": "integral(u)"},
        points=100,
    )
    heat = gpmpi.solve(problem).outputs["heat"]
    assert abs(heat.value - 2 / np.pi * np.exp(-0.1 * np.pi**2)) < 3 * heat.error < 1e-3


def test_a_fit_gives_them_posterior_deviations():
    problem = gpmpi.read_problem(CONFIGS / "diffusivity.toml").updated(outputs={"twice": "2*D"})
    solution = gpmpi.solve(problem)
    fitted = solution.summary["parameters"]["D"]
    assert solution.outputs["twice"].value == pytest.approx(2 * fitted["value"])
    assert solution.outputs["twice"].error == pytest.approx(2 * fitted["std"], rel=0.4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u", "varies from place to place"),
        ("integral(u, x_mx)", "x_max"),
        ("integral(dn(u))", "only on a part"),
        ("at(u, [2, 0])", "outside the domain"),
        ("max(u)", "is maximum"),
        ("average(u)", "is mean"),
        ("at(u, 0.1, 0.2)", "as a list"),
        ("maximum(diff(u, x, 7))", "nu"),
    ],
)
def test_a_bad_output_is_refused_before_solving(text, message):
    with pytest.raises(gpmpi.InputError, match=message):
        gpmpi.solve(poisson(outputs={"bad": text}))


def test_one_that_is_not_finite_loses_no_solution():
    solution = gpmpi.solve(poisson(outputs={"bad": "mean(log(-1 - u))", "good": "maximum(u)"}))
    assert solution.outputs["bad"].value is None
    assert solution.outputs["good"].value == pytest.approx(0.07367, abs=1e-4)


def test_a_users_own_name_outranks_a_reduction():
    problem = poisson("-lap(u) = mean", define={"mean": 2}, outputs={"top": "maximum(u)/mean"})
    assert gpmpi.solve(problem).outputs["top"].value == pytest.approx(0.07367, abs=1e-4)


def test_vectors_and_tensors_are_evaluated_and_exported(tmp_path):
    solution = gpmpi.solve(manufactured(truth="x^2*y", points=600))
    np.testing.assert_allclose(solution.evaluate([0.5, 0.2], "grad(u)"), [[0.2, 0.25]], atol=1e-5)
    curvature = solution.evaluate([0.5, 0.2], "hess(u)")
    np.testing.assert_allclose(curvature, [[[0.4, 1], [1, 0]]], atol=1e-4)
    assert solution.evaluate([0.5, 0.2], "hess(u)[x, y]") == pytest.approx(curvature[0, 0, 1])
    mesh = meshio.read(export(solution, tmp_path / "r.vtu", ["grad(u)", "hess(u)"]))
    x, y, zero = mesh.points.T
    gradient = np.column_stack([2 * x * y, x**2, zero])
    np.testing.assert_allclose(mesh.point_data["grad(u)"], gradient, atol=1e-4)
    assert mesh.point_data["hess(u)"].shape == (len(x), 9)
