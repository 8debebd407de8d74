"""Factorisation by MUMPS: its controls, and its failures for want of memory. All is collective."""

from typing import Any

from gpmpi.errors import InputError
from gpmpi.parallel.petsc import PETSc
from gpmpi.parallel.signals import sigterm_deferred

# Indices of MUMPS's ICNTL array.
MATCHING = 6
ORDERING = 7
SYMMETRIC_ORDERING = 12
WORKSPACE = 14
DETERMINANT = 33

_METIS = 5  # Left to choose an ordering, MUMPS fails on some matrices in 3-D.
# Per cent more than MUMPS's estimate, which cannot foresee the pivots that it will put off.
_WORKSPACES = (100, 400, 1600, 6400)

_STATUS = 1  # The index in INFOG.
_WORKSPACE_TOO_SMALL = (-8, -9, -11, -12, -14, -15, -17, -20)
_ALLOCATION_REFUSED = (-5, -7, -13, -19)


def _set_control(pc: Any, number: int, value: int) -> None:
    PETSc.Options(pc.getOptionsPrefix()).setValue(f"mat_mumps_icntl_{number}", value)


def with_mumps(pc: Any, controls: dict[int, int]) -> None:
    """Make ``pc`` MUMPS's Cholesky factorisation, with these ICNTL values."""
    pc.setType("cholesky")
    pc.setFactorSolverType("mumps")
    pc.setOptionsPrefix(pc.getOptionsPrefix() or "gpmpi_")
    defaults = {ORDERING: _METIS, WORKSPACE: _WORKSPACES[0]}
    for number, value in (defaults | controls).items():
        _set_control(pc, number, value)


def discard_factor(pc: Any) -> None:
    """Discard the factor, since PETSc does not try one again that has failed."""
    operators = pc.getOperators()
    pc.reset()
    pc.setFailedReason(PETSc.PC.FailedReason.NOERROR)
    pc.setOperators(*operators)
    for operator in operators:
        operator.destroy()  # Only this reference to it.


def set_up(pc: Any) -> None:
    """Set up any preconditioner. If it is MUMPS's, find a workspace that both suffices and fits.

    PETSc flags a lack of memory as it does a bad pivot. After this, a flag means that the matrix is
    at fault.

    Raises:
        InputError: There is no such workspace.
    """
    untried = list(_WORKSPACES)
    while True:
        with sigterm_deferred():
            pc.setUp()
        if pc.getFactorSolverType() != "mumps":
            return
        factor = pc.getFactorMatrix()
        status = factor.getMumpsInfog(_STATUS)
        workspace = factor.getMumpsIcntl(WORKSPACE)
        size = factor.getSize()[0]
        factor.destroy()
        if status in _WORKSPACE_TOO_SMALL:
            untried = [each for each in untried if each > workspace]
        elif status in _ALLOCATION_REFUSED:
            untried = [each for each in untried if each < workspace]
        else:
            return
        if not untried:
            raise InputError(
                f"MUMPS ran out of memory while factoring a matrix of {size:,} rows (its error "
                f"{status}). Use fewer points or more nodes, or raise the job's memory limit."
            )
        discard_factor(pc)
        _set_control(pc, WORKSPACE, untried[0])
