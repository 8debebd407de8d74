"""Sparse Cholesky factorisation, by whichever library is quickest. All is collective."""

from typing import Any

import numpy as np
from mpi4py import MPI
from scipy.sparse import vstack

from gpmpi.parallel import mumps
from gpmpi.parallel.collective import together
from gpmpi.parallel.matrices import Mat, from_rows, local_rows, refill
from gpmpi.parallel.petsc import PETSc

# Entries. Up to here each rank factors the whole matrix, which repeats the work of factoring but
# makes each solve a single exchange.
_MOST_REPLICATED = 1_200_000
# PETSc lists SuiteSparse by its parts.
_HAS_AMD = PETSc.Sys.hasExternalPackage("amd")
_HAS_CHOLMOD = PETSc.Sys.hasExternalPackage("cholmod")


class _Replicated:
    """A Cholesky factor of a small matrix that every rank holds whole: a PETSc preconditioner."""

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension
        self._whole: Mat = None
        self._pc: Any = None

    def setUp(self, pc: Any) -> None:
        """PETSc calls this at first, and whenever the matrix has changed."""
        operator = pc.getOperators()[1]
        self._comm = operator.comm.tompi4py()
        self._bounds = operator.getOwnershipRanges()
        self._counts = np.diff(self._bounds)
        rows = vstack(self._comm.allgather(local_rows(operator)), format="csr")
        with together(self._comm):
            # An entry that had cancelled may be new, and PETSc cannot grow arrays that it shares.
            if self._whole is not None and self._whole.getInfo()["nz_used"] == rows.nnz:
                refill(self._whole, rows)
                set_up(self._pc)
                return
            self.destroy(pc)
            self._whole = from_rows(MPI.COMM_SELF, rows, rows.shape[0])
            self._whole.setOption(PETSc.Mat.Option.SPD, True)
            self._vectors = self._whole.createVecs()
            self._pc = PETSc.PC().create(PETSc.COMM_SELF)
            as_cholesky(self._pc, self._whole, self._dimension)

    def apply(self, pc: Any, right: Any, result: Any) -> None:
        x, b = self._vectors
        self._comm.Allgatherv(right.array_r, [b.array_w, self._counts])
        self._pc.apply(b, x)
        own = x.array_r[self._bounds[self._comm.rank] : self._bounds[self._comm.rank + 1]]
        result.array_w[:] = np.nan if self._pc.getFailedReason() else own

    def destroy(self, pc: Any) -> None:
        for each in () if self._whole is None else (self._pc, self._whole, *self._vectors):
            each.destroy()


def choose_cholesky(pc: Any, operator: Mat, dimension: int) -> None:
    """Make ``pc`` the kind of sparse Cholesky factorisation that is quickest for ``operator``.

    ``dimension`` is that of the points behind it. This factors nothing; ``set_up`` does.
    """
    alone = pc.comm.size == 1
    if not alone and operator.getInfo()["nz_used"] <= _MOST_REPLICATED:
        pc.setType("python")
        pc.setPythonContext(_Replicated(dimension))
    elif alone and dimension == 1 and _HAS_AMD:  # Too thin for supernodes to pay.
        pc.setType("cholesky")
        # PETSc's own orderings give a long band several times the fill.
        pc.setFactorOrdering("amd")
    elif alone and _HAS_CHOLMOD:  # It solves with its factor in half the time that MUMPS takes.
        pc.setType("cholesky")
        pc.setFactorSolverType("cholmod")
        pc.setOptionsPrefix(pc.getOptionsPrefix() or "gpmpi_")
        PETSc.Options(pc.getOptionsPrefix()).setValue("mat_cholmod_print", 0)
    else:
        mumps.with_mumps(pc, {})


def set_up(pc: Any) -> None:
    """Set up any preconditioner. Raise InputError if memory is lacking for a factorisation.

    CHOLMOD stops at a pivot that rounding has made negative, and at a factor too large for 32-bit
    indices. MUMPS may get past either, and otherwise flags the one and names the other.
    """
    try:
        mumps.set_up(pc)
    except PETSc.Error:
        if pc.getFactorSolverType() != "cholmod":
            raise
        mumps.discard_factor(pc)
        mumps.with_mumps(pc, {})
        mumps.set_up(pc)


def as_cholesky(pc: Any, operator: Mat, dimension: int) -> Any:
    """Factor ``operator`` into ``pc``, and return that. Raise InputError if memory is lacking."""
    choose_cholesky(pc, operator, dimension)
    pc.setOperators(operator)
    set_up(pc)
    return pc
