"""PETSc matrices and vectors from local arrays. Importing this starts PETSc. All is collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.parallel.collective import Comm, anywhere, together
from gpmpi.parallel.mumps import set_up, with_mumps
from gpmpi.parallel.petsc import PETSc

type Mat = Any

# Entries. Up to here each rank factors the whole matrix, which repeats the work of factoring but
# makes each solve a single exchange.
_MOST_REPLICATED = 1_200_000
_HAS_AMD = PETSc.Sys.hasExternalPackage("amd")  # PETSc lists SuiteSparse by its parts.


def check_indices(comm: Comm, entries: int) -> None:
    """Raise InputError on all ranks if any has more ``entries`` than PETSc can index."""
    if anywhere(comm, entries > np.iinfo(np.int32).max):
        raise InputError(
            "One rank's part of a matrix is too large for 32-bit indices. Use more ranks."
        )


def matrix(
    comm: Comm,
    starts: NDArray[np.integer],
    columns: NDArray[np.integer],
    entries: Floats,
    width: int,
) -> Mat:
    """Return the matrix with these local CSR rows, whose columns are global and sorted.

    This rank owns ``width`` columns. On one rank the matrix shares the memory of ``entries``.
    The caller must destroy it.
    """
    rows = starts.astype(PETSc.IntType), columns.astype(PETSc.IntType, copy=False), entries
    sizes = (len(starts) - 1, None), (width, None)
    if comm.size == 1:
        return PETSc.Mat().createAIJWithArrays(sizes, rows, comm=comm)
    return PETSc.Mat().createAIJ(sizes, csr=rows, comm=comm)


def local_rows(operator: Mat) -> csr_array:
    """Return a copy of this rank's rows, with global columns. Not collective."""
    starts, columns, entries = operator.getValuesCSR()
    return csr_array((entries, columns, starts), (len(starts) - 1, operator.getSize()[1]))


def from_rows(comm: Comm, rows: csr_array, width: int) -> Mat:
    """Return ``matrix`` of these local rows."""
    return matrix(comm, rows.indptr, rows.indices, rows.data, width)


@contextmanager
def temporary(*objects: Any) -> Iterator[Any]:
    """Yield PETSc objects, and destroy them on leaving.

    That is collective, so it cannot wait for the garbage collector.
    """
    try:
        yield objects if len(objects) > 1 else objects[0]
    finally:
        for each in objects:
            each.destroy()


def apply(operator: Mat, x: Floats, transpose: bool = False) -> Floats:
    """Return this rank's part of the operator, or its transpose, times x."""
    with temporary(*operator.createVecs()) as (right, left):
        if transpose:
            left.array[:] = x
            operator.multTranspose(left, right)
            return right.array.copy()
        right.array[:] = x
        operator.mult(right, left)
        return left.array.copy()


class _Replicated:
    """A Cholesky factor of a small matrix that every rank holds whole: a PETSc preconditioner."""

    def __init__(self, operator: Mat, dimension: int) -> None:
        self._comm = operator.comm.tompi4py()
        self._bounds = operator.getOwnershipRanges()
        rows = vstack(self._comm.allgather(local_rows(operator)), format="csr")
        with (
            together(self._comm),
            temporary(from_rows(MPI.COMM_SELF, rows, rows.shape[0])) as whole,
        ):
            whole.setOption(PETSc.Mat.Option.SPD, True)
            self._pc = as_cholesky(PETSc.PC().create(PETSc.COMM_SELF), whole, dimension)
            self._vectors = whole.createVecs()

    def apply(self, pc: Any, right: Any, result: Any) -> None:
        x, b = self._vectors
        self._comm.Allgatherv(right.array_r, [b.array_w, np.diff(self._bounds)])
        self._pc.apply(b, x)
        own = x.array_r[self._bounds[self._comm.rank] : self._bounds[self._comm.rank + 1]]
        result.array_w[:] = np.nan if self._pc.getFailedReason() else own

    def destroy(self, pc: Any) -> None:
        for each in (self._pc, *self._vectors):
            each.destroy()


def choose_cholesky(pc: Any, operator: Mat, dimension: int) -> None:
    """Make ``pc`` the kind of sparse Cholesky factorisation that is quickest for ``operator``.

    ``dimension`` is that of the points behind it. This factors nothing; ``as_cholesky`` does.
    """
    alone = pc.comm.size == 1
    if not alone and operator.getInfo()["nz_used"] <= _MOST_REPLICATED:
        pc.setType("python")
        pc.setPythonContext(_Replicated(operator, dimension))
    elif alone and dimension == 1 and _HAS_AMD:  # Too thin for supernodes to pay.
        pc.setType("cholesky")
        # PETSc's own orderings give a long band several times the fill.
        pc.setFactorOrdering("amd")
    else:
        with_mumps(pc, {})


def as_cholesky(pc: Any, operator: Mat, dimension: int) -> Any:
    """Factor ``operator`` into ``pc``, and return that. Raise InputError if memory is lacking."""
    choose_cholesky(pc, operator, dimension)
    pc.setOperators(operator)
    set_up(pc)
    return pc
