import logging

import numpy as np
import pytest
from helpers import error, gathered, manufactured, poisson, rms, scattered, slope
from mpi4py import MPI

import gpmpi


@pytest.mark.parametrize(
    ("dimension", "nu", "sides", "order", "finest"),
    [
        (1, 3.5, [20, 40, 80], 3.5, 1e-7),
        (2, 3.5, [15, 25, 45], 3.0, 3e-6),
        (2, 5.5, [15, 25, 45], 5.0, 2e-8),
        (3, 5.5, [7, 10, 14], 4.5, 2e-5),
    ],
)
def test_convergence_rate(dimension, nu, sides, order, finest):
    """Balance rows would lower the errors on the fewest points, and so the fitted rate."""
    problem = manufactured(dimension=dimension, kernel={"nu": nu}, solver={"balance": False})
    errors = [error(gpmpi.solve(problem, points=side**dimension)) for side in sides]
    assert slope(sides, errors) > order and errors[-1] < finest, errors


@pytest.mark.parametrize("ordering", ["interleaved", "values-first"])
def test_sparse_equals_dense_on_a_full_pattern(comm, ordering):
    problem = manufactured(points=100, kernel={"nu": 3.5, "lengthscale": 0.4, "nugget": 0})
    dense = gpmpi.solve(problem, comm, solver={"method": "dense", "tolerance": 1e-10})
    sparse = gpmpi.solve(
        problem,
        comm,
        solver={"neighbours": 100, "ordering": ordering, "tolerance": 1e-10, "balance": False},
    )
    assert error(dense) > 1e-4  # So they agree far better than either does with the truth.
    for of in ("u", "diff(u, x, y)"):
        np.testing.assert_allclose(
            sparse.evaluate(scattered(50), of), dense.evaluate(scattered(50), of), atol=1e-6
        )


def test_sparse_approaches_dense_with_rho():
    kernel = {"nu": 3.5, "lengthscale": 0.3, "nugget": 0}
    problem = manufactured(points=500, kernel=kernel, solver={"balance": False})
    dense = gpmpi.solve(problem, solver={"method": "dense"}).values["u"]
    gaps = [
        rms(gpmpi.solve(problem, solver={"rho": rho, "supernode": 1}).values["u"] - dense)
        for rho in (3, 5, 8)
    ]
    assert np.all(np.diff(gaps) < 0) and gaps[-1] < gaps[0] / 8, gaps


@pytest.mark.mpi
@pytest.mark.parametrize(
    "tables",
    [
        {"points": 1500},
        {
            "points": {"count": 1200, "layout": "random"},
            "solver": {"rho": 4, "ordering": "values-first"},
        },
        {"points": 5000, "solver": {"linear": "multigrid"}},
        {"points": 300, "kernel": {"family": "gaussian", "nugget": 1e-10}},
    ],
)
def test_same_answer_on_any_ranks(tables):
    problem = manufactured(**tables).updated(solver={"tolerance": 1e-9})
    shared, alone = gpmpi.solve(problem, MPI.COMM_WORLD), gpmpi.solve(problem, MPI.COMM_SELF)
    assert np.array_equal(gathered(MPI.COMM_WORLD, shared.points), alone.points)
    assert sum(shared.summary["nonzeros"]) == sum(alone.summary["nonzeros"])
    assert rms(gathered(MPI.COMM_WORLD, shared.values["u"]) - alone.values["u"]) < 1e-9


@pytest.mark.mpi
@pytest.mark.parametrize("linear", ["direct", "multigrid"])
def test_a_rank_may_own_no_points(monkeypatch, linear):
    from gpmpi.solver import discretise as driver

    comm, partition = MPI.COMM_WORLD, driver.Partition
    monkeypatch.setattr(
        driver, "Partition", lambda *arguments: partition(*arguments[:4], comm.size - 1)
    )
    solution = gpmpi.solve(manufactured(points=1500, solver={"linear": linear}))
    assert comm.allgather(len(solution.points))[-1] == 0
    assert rms(solution.evaluate(scattered(40), "u - truth")) < 1e-7


@pytest.mark.parametrize(
    ("operator", "truth", "bound"),
    [
        ("-div((1 + u^2)*grad(u))", None, 1e-6),
        ("-div(grad(u)/sqrt(1 + dot(grad(u), grad(u))))", "x*sin(y)", 1e-7),
        ("-(2 + x)*diff(u, x, 2) - diff(u, x, y) - diff(u, y, 2) + y*diff(u, x)", None, 1e-6),
        ("-1e-3*lap(u) + dot([1, 0.5], grad(u))", None, 1e-6),
        ("-1e-8*lap(u) + u", None, 1e-10),
        ("lap(u) + 100*u", None, 1e-6),
        ("-lap(u) + exp(u)", "9*sin(pi*x)*sin(pi*y)", 1e-5),
        ("-lap(u) + u^3", "100*cos(x*y)", 1e-6),
        ("-lap(u) + log(u) - 1/u", "2 + x*y^2", 1e-8),
        ("-lap(u) + sqrt(u)", "16*x*(1 - x)*y*(1 - y)*exp(x)", 1e-5),
        ("-div(u*grad(u))", "2 + sin(3*x*y)", 1e-6),
        ("det(hess(u))", "exp((x^2 + y^2)/2)", 1e-6),
    ],
)
def test_any_equation_solves_with_no_guess(operator, truth, bound):
    assert error(gpmpi.solve(manufactured(operator, truth=truth), points=1200)) < bound


@pytest.mark.parametrize(
    "problem",
    [
        manufactured(points=400),
        manufactured(points=6000),
        manufactured(points={"count": 3000, "layout": "random"}),
        manufactured(points={"count": 2500, "layout": "grid"}, kernel={"nu": 3.5}),
        manufactured(truth="sin(pi*x)*sin(pi*y) + 4*sin(4*pi*x)*sin(4*pi*y)", points=1500),
        manufactured(truth="(x^2 + y^2 + 1e-4)^1.25", points=2500),
        manufactured(dimension=1, points=60),
        manufactured(dimension=1, points=10_000),
        manufactured(dimension=3, points=2500),
        manufactured(points=400, kernel={"family": "gaussian"}),
        manufactured(points=400, solver={"method": "dense"}),
        manufactured(points=900, solver={"steps": 2}),
    ],
)
def test_error_estimate_brackets_the_error(problem):
    solution = gpmpi.solve(problem)
    assert 1 / 3 < solution.summary["error_estimate"]["u"] / error(solution) < 100


@pytest.mark.parametrize("truth", ["300 + sin(3*x)", "sin(20*x)"])
@pytest.mark.parametrize("points", [4000, 9000])
def test_error_estimate_counts_rounding(truth, points):
    solution = gpmpi.solve(manufactured("-lap(u)", dimension=1, truth=truth, points=points))
    estimate = solution.summary["error_estimate"]["u"]
    assert error(solution) < 5 * estimate and 1e-11 < estimate / rms(solution.values["u"]) < 1e-8


def test_evaluation_is_as_good_between_the_points(comm):
    solution = gpmpi.solve(manufactured(points=2500), comm)
    points = np.vstack([scattered(300, seed=comm.rank), [[0, 0], [1, 0.5]]])
    values, slopes, curvatures = solution.evaluate(
        points, ["u - truth", "diff(u - truth, x)", "lap(u - truth)"]
    ).T
    assert rms(values) < 2 * error(solution) and rms(slopes) < 1e-6 and rms(curvatures) < 1e-4
    np.testing.assert_allclose(solution.evaluate(solution.points), solution.values["u"], atol=1e-12)
    assert solution.evaluate({"x": 0.5, "y": [0.0, 1.0]}) == pytest.approx(
        np.sin(2.5) * np.cos([0, 2])
    )
    with pytest.raises(gpmpi.InputError, match=r"x = 1\.01, y = 0\.5 is outside"):
        solution.evaluate([[1.01, 0.5]] if comm.rank == 0 else np.empty((0, 2)))


def test_a_lengthscale_for_each_coordinate_equals_a_change_of_units():
    keys = {"points": {"count": 30, "layout": "grid"}, "dimension": 1}
    plain = gpmpi.solve(manufactured(**keys, kernel={"lengthscale": 0.3}))
    scaled = manufactured(
        "-100*lap(u) + u^3", truth="sin(0.3*x + 1)", **keys, domain=gpmpi.Box(x=(0, 10))
    )
    assert error(gpmpi.solve(scaled, kernel={"lengthscale": {"x": 3}})) == pytest.approx(
        error(plain), rel=0.3
    )
    stripes = manufactured(truth="sin(20*x)*exp(y)", points=400, kernel={"family": "gaussian"})
    suited, unsuited = (
        gpmpi.solve(stripes, kernel={"lengthscale": {"x": 0.15, "y": y}}) for y in (0.8, 0.15)
    )
    assert error(suited) < error(unsuited) / 10


def test_exactly_so_many_steps():
    runs = [gpmpi.solve(manufactured(points=400, solver={"steps": steps})) for steps in (1, 2, 7)]
    assert [run.summary["newton_steps"] for run in runs] == [1, 2, 7]
    assert error(runs[0]) > 30 * error(runs[1])


def test_the_guess_picks_the_branch():
    """Bratu's problem in 1-D has u(1/2) = 2 log cosh(θ/4) for both roots θ = √(2λ) cosh(θ/4)."""
    problem = poisson("-lap(u) = 2*exp(u)", domain=gpmpi.Box(x=(0, 1)))
    for guess, theta in (("0", 2.357551053877402), ("12*x*(1 - x)", 8.507199570713027)):
        middle = gpmpi.solve(problem, guess={"u": guess}).evaluate([0.5])[0]
        assert middle == pytest.approx(2 * np.log(np.cosh(theta / 4)), abs=1e-7)


def test_python_functions_as_data(comm):
    problem = poisson(
        "-lap(u) = f",
        define={"f": lambda x, y: 2 * np.pi**2 * np.sin(np.pi * x) * np.sin(np.pi * y)},
    )
    assert gpmpi.solve(problem, comm).evaluate([0.5, 0.5])[0] == pytest.approx(1, abs=1e-5)


def test_zero_is_a_solution():
    solution = gpmpi.solve(poisson("-lap(u) + u^3 = 0"))
    assert not solution.values["u"].any() and solution.summary["error_estimate"]["u"] == 0


def test_disagreeing_corners_are_reported(caplog):
    with caplog.at_level(logging.WARNING):
        solution = gpmpi.solve(
            poisson("lap(u) = 0", boundary={"y_max": "u = 1", "default": "u = 0"}, points=2500)
        )
    assert "boundary.y_max disagrees with boundary.default, which was used" in caplog.text
    assert solution.evaluate([0.5, 0.5])[0] == pytest.approx(0.25, abs=1e-3)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (poisson("-lap(u) = 8*exp(u)"), "no solution"),
        (poisson("-lap(u) = 6.9*exp(u)", points=60), "no solution"),
        (poisson("-lap(u) = 3.6*exp(u)", domain=gpmpi.Box(x=(0, 1))), "no solution"),
        (poisson("lap(u) + 2*pi^2*u = 1", points=900), "settle|no solution"),
        (poisson("-lap(u) = sin(200*x*y)", points=100), "settle"),
        (poisson("-lap(u) = 6*exp(u)", solver={"max_steps": 1}), "did not converge.* in 1 steps"),
        (
            poisson(points=3000, solver={"linear": "multigrid", "petsc": "-ksp_max_it 2"}),
            "multigrid stalled",
        ),
    ],
)
def test_no_trustworthy_solution(comm, problem, message):
    with pytest.raises(gpmpi.ConvergenceError, match=message):
        gpmpi.solve(problem, comm)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (
            poisson("-lap(u) = sqrt(x - 0.02)", points=4000),
            r"equation 1 is not finite \(nan\) at x = 0\.01",
        ),
        (poisson(boundary={"default": "u = log(x)"}), r"boundary\.default is not finite"),
        (poisson(guess={"u": "1/x"}), r"guess\.u is not finite"),
        (poisson(exact={"u": "log(y)"}), r"exact\.u is not finite"),
        (poisson(kernel={"nu": 1.5}), r"too rough.*at least 2\.5"),
        (poisson(kernel={"family": "gaussian"}, solver={"method": "sparse"}), "does not screen"),
        (poisson(kernel={"lengthscale": {"x": 1}}), "no entry for y"),
        (poisson(points=10**9), "GB of memory"),
        (poisson(points=10**6, solver={"method": "dense"}), "GB of memory"),
        (poisson(boundary={"x_min": "u = 0", "y_min": "u = 0", "x_max": "u = 0"}), "covers y_max"),
        (poisson(boundary={"default": "u = 0", "xmin": "u = 1"}), "Did you mean 'x_min'"),
        (poisson("x = 1"), "does not involve an unknown"),
        (poisson("lap(u) = dn(u)"), r"only in \[boundary\]"),
        (poisson("div(k*grad(u)) = 1", define={"k": np.hypot}), "cannot be differentiated"),
        (poisson(solver={"petsc": "-ksp_type nonsense"}), "PETSc refused.*nonsense"),
    ],
)
def test_bad_input(comm, problem, message):
    with pytest.raises(gpmpi.InputError, match=message):
        gpmpi.solve(problem, comm)


def test_an_error_on_one_rank_is_raised_on_all(comm):
    def source(x, y):
        return 1 / (comm.rank != comm.size - 1)

    with pytest.raises(ZeroDivisionError):
        gpmpi.solve(poisson("-lap(u) = f", define={"f": source}), comm)


def test_a_solution_evaluates_any_number_of_expressions():
    solution = gpmpi.solve(manufactured(dimension=1, points=30))
    terms = " + ".join(f"diff(u*sin({k}*x + K), x)" for k in range(1, 20))
    for k in range(150):
        assert solution.evaluate([0.5], f"{k} + 0*({terms.replace('K', str(k))})")[0] == k
