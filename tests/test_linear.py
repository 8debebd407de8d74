import logging

import numpy as np
import pytest
from helpers import error, gathered, manufactured, rms
from scipy.sparse import block_diag, random_array, vstack

import gpmpi
from gpmpi.arrays import SparseRows
from gpmpi.linear import multigrid
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.normal import normal_rows
from gpmpi.parallel.collective import share
from gpmpi.parallel.split import SplitMatrix
from gpmpi.solver.memory import Memory

MULTIGRID = {"linear": "multigrid", "steps": 1}


def test_block_products_match_scipy(comm):
    left, mine = random_array((90, 90), density=0.2, rng=0, format="csr"), share(comm, 90)
    left.sort_indices()
    rows = left[mine]
    copy = SparseRows(rows.indptr.astype(np.int64), rows.indices.copy(), rows.data.copy())
    split = SplitMatrix(comm, copy, rows.shape[0])
    right = random_array((rows.shape[0], 11), density=0.3, rng=comm.rank, format="csr")
    jacobian = Jacobian.of_local(split, np.arange(rows.shape[0]) // 11, right)
    whole = (left @ block_diag(comm.allgather(right))).toarray()
    x, r, own = (
        np.sin(np.arange(whole.shape[1])),
        np.cos(np.arange(90)),
        slice(11 * comm.rank, 11 * comm.rank + 11),
    )
    np.testing.assert_allclose(gathered(comm, jacobian.transposed(r[mine])), whole.T @ r)
    np.testing.assert_allclose(gathered(comm, jacobian.normal(x[own])), whole.T @ whole @ x)
    np.testing.assert_allclose(
        vstack(comm.allgather(normal_rows(jacobian).summed())).toarray(), whole.T @ whole
    )
    split.mat.destroy()


@pytest.mark.parametrize(
    ("operator", "dimension", "most"),
    [("-lap(u)", 2, 50), ("-lap(u) + y*diff(u, x) + x*diff(u, y)", 2, 90), ("-lap(u)", 3, 50)],
)
def test_multigrid_agrees_with_direct(comm, monkeypatch, operator, dimension, most):
    monkeypatch.setattr(multigrid, "_COARSEST", 100)  # Three levels.
    problem = manufactured(operator, dimension, points=3000)
    iterative, direct = gpmpi.solve(problem, comm, solver=MULTIGRID), gpmpi.solve(problem, comm)
    assert 3 < iterative.summary["krylov_iterations"][0] < most
    assert rms(gathered(comm, iterative.values["u"] - direct.values["u"])) < 1e-5


def test_multigrid_iterations_hardly_grow():
    small, large = (
        gpmpi.solve(manufactured("-lap(u)", points=n, solver=MULTIGRID)) for n in (4000, 32_000)
    )
    assert large.summary["krylov_iterations"][0] < 1.5 * small.summary["krylov_iterations"][0]


def test_the_coarse_start_leaves_few_steps():
    summary = gpmpi.solve(manufactured(truth="5*sin(3*x)*y", points=5000)).summary
    assert summary["newton_steps"] <= 2


def test_stalled_multigrid_changes_to_direct_if_that_fits(comm, monkeypatch, caplog):
    monkeypatch.setattr("gpmpi.solver.plan._MULTIGRID_FROM", {2: 2000})
    problem = manufactured(points=2500, solver={"petsc": "-ksp_max_it 4"})
    with caplog.at_level(logging.INFO):
        assert error(gpmpi.solve(problem, comm)) < 2e-8
    assert comm.rank or "changing to the direct solver" in caplog.text
    monkeypatch.setattr(Memory, "fits", lambda self, count, solver: solver == "multigrid")
    with pytest.raises(gpmpi.ConvergenceError, match="would not fit in memory"):
        gpmpi.solve(problem, comm)


def test_augmented_system_where_the_normal_equations_fail(comm, caplog):
    with caplog.at_level(logging.INFO):
        solution = gpmpi.solve(manufactured("-lap(u)", 1, points=40_000), comm)
    assert comm.rank or "changing to the augmented solver" in caplog.text
    assert error(solution) < 1e-7


@pytest.mark.mpi
def test_the_distributed_factor_serves_three_dimensions(caplog):
    with caplog.at_level(logging.INFO):
        assert error(gpmpi.solve(manufactured(dimension=3, points=10_000))) < 2e-6
    assert "changing to" not in caplog.text


def test_very_close_points_do_no_harm():
    assert (
        error(gpmpi.solve(manufactured(points={"count": 5000, "layout": "random", "seed": 3})))
        < 2e-8
    )


def test_a_misspelt_petsc_option_is_pointed_out(caplog):
    gpmpi.solve(manufactured(points=100, solver={"petsc": "-ksp_max_it 30 -ksp_max_itt 30"}))
    assert (
        "-ksp_max_itt in solver.petsc means nothing" in caplog.text
        and "-ksp_max_it " not in caplog.text
    )
