"""One functional for each equation: against closed forms, the dense method, and other ranks."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from helpers import error, gathered, manufactured, rms, scattered, slope
from mpi4py import MPI

import gpmpi
from gpmpi.progress import QUIET
from gpmpi.solver import sparse
from gpmpi.solver.dense import DenseMethod
from gpmpi.solver.discretise import discretise, prepare
from gpmpi.solver.method import Constraints, Linearisation

SQUARE = gpmpi.Box(x=(0, 1), y=(0, 1))
ROUGH = {"nu": 3.5, "lengthscale": 0.5, "amplitude": 1.0, "nugget": 0}  # Float64 can hold its Θ.
FULL = {"neighbours": 100}


def flow(**tables):
    """Return Kovasznay's flow, at a Reynolds number of 20."""
    keys = {
        "unknowns": ["u", "v", "p"],
        "equations": ["dot(grad([u, v]), [u, v]) + grad(p) = lap([u, v])/20", "div([u, v]) = 0"],
        "define": {
            "k": "10 - sqrt(100 + 4*pi^2)",
            "along": "1 - exp(k*x)*cos(2*pi*y)",
            "across": "k/(2*pi)*exp(k*x)*sin(2*pi*y)",
        },
        "domain": SQUARE,
        "boundary": {"default": "[u, v] = [along, across]"},
        "exact": {"u": "along", "v": "across", "p": "-exp(2*k*x)/2"},
        "points": 1000,
    }
    return gpmpi.Problem(**keys | tables)


def elastic(**tables):
    """Return a body whose stiffness varies, with tractions on one side."""
    keys = {
        "unknowns": ["u", "v"],
        "equations": "div(stress) = div(right)",
        "define": {
            "U": "[u, v]",
            "truth": "[sin(x + 2*y), x*cos(y)]",
            "stress": "(1 + x*y)*(grad(U) + transpose(grad(U)))",
            "right": "(1 + x*y)*(grad(truth) + transpose(grad(truth)))",
        },
        "domain": SQUARE,
        "boundary": {"x_max": "dot(stress - right, normal) = [0, 0]", "default": "U = truth"},
        "exact": {"u": "sin(x + 2*y)"},
        "points": 64,
    }
    return gpmpi.Problem(**keys | tables)


def discretised(comm, problem):
    model, plan, samples = prepare(comm, problem)
    return discretise(comm, model, plan, samples), plan


def test_a_flow_is_right_and_the_same_on_any_ranks(comm):
    solution = gpmpi.solve(flow(), comm)
    for name in "uvp":
        assert error(solution, name) < 5e-6
        assert 1 / 3 < solution.summary["error_estimate"][name] / error(solution, name) < 100
    at = scattered(30)
    assert rms(solution.evaluate(at, "div([u, v])")) < 1e-4
    if comm.size > 1:
        alone = gpmpi.solve(flow(), MPI.COMM_SELF)
        np.testing.assert_allclose(solution.evaluate(at), alone.evaluate(at), atol=1e-9)


def test_the_error_of_a_flow_falls_quickly():
    counts = np.array([300, 1200])
    errors = [error(gpmpi.solve(flow(points=int(count)))) for count in counts]
    assert slope(np.sqrt(counts), errors) > 5


def test_a_point_has_one_free_unknown_for_each_field():
    level, plan = discretised(MPI.COMM_SELF, flow(points=200))
    state = level.state(1.0)
    with closing(sparse.SparseMethod(level, plan.kernels, plan, QUIET)) as method:
        free = method.step(Linearisation(state, level.tangents(state))).elimination.free
    assert level.indices[0].shape[1] == 11
    inside = free[level.indices[0]].sum(axis=1)
    assert sorted(inside)[:2] == [2, 3] and inside.max() == 3  # One pressure is pinned.


def test_the_factor_is_rebuilt_only_while_the_linearisation_moves(monkeypatch):
    built = []

    class Counted(sparse.Prior):
        def __init__(self, level, *arguments):
            built.append(level.cloud.count)
            super().__init__(level, *arguments)

    monkeypatch.setattr(sparse, "Prior", Counted)
    summary = gpmpi.solve(flow()).summary
    assert built.count(summary["points"]) == 1 < summary["newton_steps"]
    assert built.count(min(built)) > 1


@pytest.mark.parametrize("ordering", ["interleaved", "values-first"])
def test_a_full_pattern_gives_the_dense_solution(comm, ordering):
    problem = elastic(kernel=ROUGH, solver={"steps": 1})
    folded = gpmpi.solve(problem, comm, solver=FULL | {"ordering": ordering})
    dense = gpmpi.solve(problem, comm, solver={"method": "dense"})
    for name in "uv":
        # The weights that cap the columns of close points are all that sets them apart.
        gap = gathered(comm, folded.values[name]) - gathered(comm, dense.values[name])
        assert rms(gap) < 0.05 * error(dense)


@pytest.mark.parametrize(
    ("operator", "dimension", "points", "bound"),
    [
        ("-div((1 + u^2)*grad(u))", 2, 600, 1e-6),
        ("-div((2 + x*z)*grad(u))", 3, 800, 1e-4),
        ("u + (1 + y)*diff(u, x) + (x - 0.5)^2*diff(u, y) - lap(u)/1000", 2, 600, 1e-6),
        ("u + (x - 0.5)*diff(u, x) + (y - 0.5)*diff(u, y)", 2, 441, 1e-5),
    ],
    ids=["nonlinear", "solid", "advection", "derivatives that vanish at a point"],
)
def test_coefficients_that_vary(operator, dimension, points, bound):
    layout = {"count": points, "layout": "grid" if points == 441 else "even"}
    assert error(gpmpi.solve(manufactured(operator, dimension, points=layout))) < bound


def test_fourth_order_with_a_varying_stiffness():
    boundary = {"default": ["u = truth", "dn(u) = dn(truth)"]}
    assert (
        error(gpmpi.solve(manufactured("lap((1 + x*y)*lap(u))", boundary=boundary, points=500)))
        < 1e-5
    )


def test_multigrid_serves_a_system(comm):
    problem = elastic(points=1500)
    iterative = gpmpi.solve(problem, comm, solver={"linear": "multigrid"})
    assert 3 < iterative.summary["krylov_iterations"][0] < 100
    assert error(iterative) < 2e-8


def test_a_system_has_error_bars():
    solution = gpmpi.solve(elastic(points=300, solver={"samples": 50}))
    at = scattered(40)
    for of in ("u - sin(x + 2*y)", "diff(v, x) - cos(y)"):
        miss, spread = (solution.evaluate(at, of, std=std) for std in (False, True))
        assert 0.01 < rms(miss) / rms(spread) < 2


def test_stepping_goes_on_from_a_checkpoint(comm, folder):
    truth = "1/(1 + exp((x + y - t)/0.4))"
    problem = manufactured(
        "diff(u, t) + u*(diff(u, x) + diff(u, y)) - 0.2*lap(u)",
        truth=truth,
        points=200,
        time={"end": 0.4, "step": 0.05, "initial": "u = truth"},
    )
    with pytest.raises(gpmpi.Paused):
        gpmpi.solve(problem, comm, out=folder / "r.h5", until=0.2)
    assert error(gpmpi.solve(problem, comm, out=folder / "r.h5", resume=True)) < 2e-6


def constrained_step(comm, problem, make):
    """Return the state after a step that must make u + ∂u/∂x average 3, and the constant."""
    level, plan = discretised(comm, problem)
    with closing(make(level, plan)) as method:
        state = level.state()
        functionals = level.layout.functionals[0]
        read = [f.terms[0][0] in [(0, 0), (1, 0)] for f in functionals]
        row = level.layout.entries([np.array(read) / level.cloud.count])
        constraints = Constraints(row[None], np.zeros((1, 1)), np.array([-3.0]))
        state += method.step(Linearisation(state, level.tangents(state), None, constraints)).change
    assert comm.allreduce(row @ state.entries) == pytest.approx(3, rel=1e-6)
    return gathered(comm, state.values), state.constants


@pytest.mark.parametrize("folds", [False, True])
def test_an_exact_row_fixes_a_constant_as_in_the_dense_method(comm, tmp_path, folds):
    (tmp_path / "o.csv").write_text("x,y,u\n0.5,0.5,1\n")  # It only admits the constant.
    problem = gpmpi.Problem(
        unknowns="u",
        equations="y*diff(u, x) - lap(u) = c",
        domain=SQUARE,
        boundary={"default": "u = 0"},
        parameters={"c": {"guess": 0.0}},
        observations=[{"file": tmp_path / "o.csv", "column": "u", "of": "u", "noise": 1}],
        kernel=ROUGH,
        solver=FULL,
        points=100,
    )

    def by_factor(level, plan):
        plan = replace(plan, study=replace(plan.study, folds=folds))
        level = replace(level, singular_distance=np.full(len(level.cloud), np.inf))
        return sparse.SparseMethod(level, plan.kernels, plan, QUIET)

    values, constant = constrained_step(comm, problem, by_factor)
    dense = problem.updated(solver={"method": "dense"})
    oracle = constrained_step(comm, dense, lambda level, plan: DenseMethod(level, plan.kernels))
    assert constant == pytest.approx(oracle[1], rel=0.01) and constant[0] > 50
    assert rms(values - oracle[0]) < 0.01 * rms(values)


@pytest.mark.parametrize("points", [800, 1500, 3000])
def test_the_estimate_holds_where_a_kink_takes_over(points):
    problem = manufactured(
        "-div((1 + x^2 + y/2)*grad(u))", truth="abs(x - 0.43)^3 + y", points=points
    )
    solution = gpmpi.solve(problem)
    assert 1 / 3 < solution.summary["error_estimate"]["u"] / error(solution) < 100


@pytest.mark.parametrize(
    "shear",
    [
        {"default": "dot(dot([[0, -1], [1, 0]], normal), traction) = 0"},
        {
            "x_min": "dot([0, 1], traction) = 0",
            "x_max": "dot([0, 1], traction) = 0",
            "default": "dot([1, 0], traction) = 0",
        },
    ],
    ids=["for any normal", "for these normals"],
)
def test_a_pressure_that_cancels_out_of_a_slip_condition_floats(comm, shear):
    problem = gpmpi.Problem(
        unknowns=["u", "v", "p"],
        equations=["div(stress) = lap(truth) - grad(pressure)", "div(U) = 0"],
        define={
            "U": "[u, v]",
            "truth": "[sin(pi*x)*cos(pi*y), -cos(pi*x)*sin(pi*y)]",
            "pressure": "cos(pi*x)*y",
            "stress": "grad(U) + transpose(grad(U)) - [[p, 0], [0, p]]",
            "traction": "dot(stress, normal)",
        },
        domain=SQUARE,
        boundary={part: ["dot(U, normal) = 0", text] for part, text in shear.items()},
        points=600,
    )
    assert rms(gpmpi.solve(problem, comm).evaluate(scattered(20), "p - pressure")) < 1e-4
