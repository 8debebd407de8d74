"""PETSc matrices and vectors from local arrays. Importing this starts PETSc. All is collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, SparseRows
from gpmpi.errors import InputError
from gpmpi.parallel.collective import Comm, anywhere
from gpmpi.parallel.petsc import PETSc

type Mat = Any


def check_indices(comm: Comm, entries: int) -> None:
    """Raise InputError on all ranks if any has more ``entries`` than PETSc can index."""
    if anywhere(comm, entries > np.iinfo(np.int32).max):
        raise InputError(
            "One rank's part of a matrix is too large for 32-bit indices. Use more ranks."
        )


def matrix(comm: Comm, rows: SparseRows, width: int) -> Mat:
    """Return the matrix with these local rows, whose columns are global and sorted.

    This rank owns ``width`` columns. On one rank the matrix shares the memory of the entries.
    The caller must destroy it.
    """
    starts, columns, entries = rows
    csr = starts.astype(PETSc.IntType), columns.astype(PETSc.IntType, copy=False), entries
    sizes = (len(starts) - 1, None), (width, None)
    if comm.size == 1:
        return PETSc.Mat().createAIJWithArrays(sizes, csr, comm=comm)
    return PETSc.Mat().createAIJ(sizes, csr=csr, comm=comm)


def local_rows(operator: Mat) -> csr_array:
    """Return a copy of this rank's rows, with global columns. Not collective."""
    starts, columns, entries = operator.getValuesCSR()
    return csr_array((entries, columns, starts), (len(starts) - 1, operator.getSize()[1]))


def from_rows(comm: Comm, rows: csr_array, width: int) -> Mat:
    """Return ``matrix`` of these local rows."""
    return matrix(comm, SparseRows(rows.indptr, rows.indices, rows.data), width)


def refill(operator: Mat, rows: csr_array) -> None:
    """Give a matrix these local rows in place of its own, whose pattern should be the same."""
    operator.setOption(PETSc.Mat.Option.NEW_NONZERO_ALLOCATION_ERR, False)
    operator.zeroEntries()
    starts, columns = (
        each.astype(PETSc.IntType, copy=False) for each in (rows.indptr, rows.indices)
    )
    operator.setValuesCSR(starts, columns, rows.data)
    operator.assemble()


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


class Product:
    """Multiplies by a matrix again and again, with the same work vectors. Close it after use."""

    def __init__(self, operator: Mat) -> None:
        self._operator = operator
        self._right, self._left = operator.createVecs()

    def __call__(self, x: Floats) -> Floats:
        self._right.array_w[:] = x
        self._operator.mult(self._right, self._left)
        return self._left.array_r.copy()

    def close(self) -> None:
        self._right.destroy()
        self._left.destroy()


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
