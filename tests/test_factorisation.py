"""Sparse factorisations under signals and a lack of memory, and the user's solver tolerances."""

import json

import numpy as np
import pytest
from helpers import error, launch, manufactured
from mpi4py import MPI
from scipy.sparse import block_array, diags_array, eye_array, kron

import gpmpi
from gpmpi.linear import least_squares
from gpmpi.linear.krylov import Augmented, Cholesky
from gpmpi.parallel import mumps
from gpmpi.parallel.cholesky import as_cholesky
from gpmpi.parallel.collective import share
from gpmpi.parallel.matrices import PETSc, from_rows, temporary

UNDER_FIRE = """
import json, os, signal, subprocess, gpmpi
received = []
signal.signal(signal.SIGTERM, lambda *_: received.append(1))
solve = gpmpi.solve
sender = subprocess.Popen(["sh", "-c", f"while kill -TERM {os.getpid()}; do sleep 0.002; done"])
try:
    while not received:
        pass
    problem = gpmpi.Problem(
        unknowns=["u"], equations=["-lap(u) = 2*sin(x + y)"], domain=gpmpi.Box(x=(0, 1), y=(0, 1)),
        boundary={"default": "u = sin(x + y)"}, exact={"u": "sin(x + y)"}, points=3000,
    )
    solution = solve(problem, solver={"linear": "direct"})
finally:
    sender.kill()
    sender.wait()
if solution.comm.rank == 0:
    print(json.dumps(solution.summary["errors"]))
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_during_a_factorisation_reaches_the_programs_handler(ranks):
    done = launch(ranks, "-c", UNDER_FIRE)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["u"]["rms"] < 1e-7


def test_a_band_is_factored_without_fill():
    size = 5000
    offsets = range(-8, 9)
    band = diags_array(
        [-1.0 if offset else 17.0 for offset in offsets], offsets=offsets, shape=(size, size)
    ).tocsr()
    with temporary(from_rows(MPI.COMM_SELF, band, size), PETSc.PC().create(MPI.COMM_SELF)) as (
        operator,
        pc,
    ):
        operator.setOption(PETSc.Mat.Option.SPD, True)
        with temporary(as_cholesky(pc, operator, dimension=1).getFactorMatrix()) as factor:
            assert factor.getInfo()["nz_used"] <= 1.1 * (band.nnz + size) / 2


def saddle_point(side):
    """Return a symmetric matrix with a zero diagonal, so that MUMPS must put off pivots."""
    line = diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    laplacian = kron(line, eye_array(side)) + kron(eye_array(side), line)
    return block_array([[None, laplacian], [laplacian, None]], format="csr")


def test_too_small_a_workspace_is_enlarged(comm):
    whole = saddle_point(40)
    rows = whole[share(comm, whole.shape[0])]
    with temporary(from_rows(comm, rows, rows.shape[0]), PETSc.PC().create(comm)) as (operator, pc):
        operator.setOption(PETSc.Mat.Option.SYMMETRIC, True)
        pc.setOperators(operator)
        pc.setOptionsPrefix("cramped_")
        mumps.with_mumps(pc, {mumps.WORKSPACE: 0, mumps.MATCHING: 0, mumps.SYMMETRIC_ORDERING: 1})
        mumps.set_up(pc)
        with temporary(pc.getFactorMatrix(), *operator.createVecs()) as (factor, solution, right):
            assert factor.getMumpsIcntl(mumps.WORKSPACE) > 0
            right.array[:] = rows.sum(axis=1)
            pc.apply(right, solution)
            np.testing.assert_allclose(solution.array, 1.0)


@pytest.mark.parametrize("solver", [Cholesky, Augmented])
def test_a_lack_of_memory_is_not_called_singular(comm, monkeypatch, solver):
    monkeypatch.setitem(least_squares._SOLVERS, "direct", solver)
    monkeypatch.setattr("gpmpi.parallel.cholesky._MOST_REPLICATED", 0)
    monkeypatch.setattr("gpmpi.parallel.cholesky._HAS_CHOLMOD", False)
    one_megabyte = "-mat_mumps_icntl_23 1"
    with pytest.raises(
        gpmpi.InputError, match=r"MUMPS ran out of memory.*Use fewer points or more nodes"
    ):
        gpmpi.solve(
            manufactured(
                "-lap(u)", points=1500, solver={"linear": "direct", "petsc": one_megabyte}
            ),
            comm,
        )


def solved_with(options, comm, linear="multigrid"):
    solver = {"linear": linear, "steps": 1, "petsc": options}
    return gpmpi.solve(manufactured("-lap(u)", points=1200, solver=solver), comm)


def test_the_users_tolerances_tighten_a_solve_and_never_loosen_it(comm, caplog):
    usual = solved_with("", comm).summary["krylov_iterations"]
    assert solved_with("-ksp_rtol 1e-13", comm).summary["krylov_iterations"][0] > usual[0]
    assert "note:" not in caplog.text
    assert solved_with("-ksp_rtol 0.5", comm).summary["krylov_iterations"] == usual
    assert comm.rank or "looser than some linear solves need" in caplog.text
    assert solved_with("-ksp_atol 1e-11", comm).summary["krylov_iterations"][0] > usual[0]


@pytest.mark.parametrize("options", ["-ksp_type preonly", "-ksp_norm_type none -ksp_max_it 1"])
def test_a_method_that_does_not_measure_its_residual_is_checked(options):
    assert error(solved_with(options, None, "direct")) < 1e-6
    with pytest.raises(gpmpi.ConvergenceError, match="multigrid stalled"):
        solved_with(options, None)
