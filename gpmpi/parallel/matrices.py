"""PETSc matrices and vectors from local arrays. Importing this starts PETSc. All is collective."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from petsc4py import PETSc as PETSc
from scipy.sparse import csr_array

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.parallel.collective import Comm, anywhere

type Mat = Any

# PETSc answers SIGTERM and its like by aborting the job with a crash report.
PETSc.Sys.popSignalHandler()


def check_indices(comm: Comm, entries: int) -> None:
    if anywhere(comm, entries > np.iinfo(np.int32).max):
        raise InputError("One rank's part of a matrix is too large for 32-bit indices. Use more ranks.")


def matrix(comm: Comm, starts: NDArray[np.integer], columns: NDArray[np.integer], entries: Floats, width: int) -> Mat:
    """Return the matrix with these local CSR rows, sorted and with global columns; it owns ``width`` columns."""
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
    return matrix(comm, rows.indptr, rows.indices, rows.data, width)


@contextmanager
def temporary(*objects: Any) -> Iterator[Any]:
    """Destroy PETSc objects on leaving: that is collective, so it cannot wait for the garbage collector."""
    try:
        yield objects if len(objects) > 1 else objects[0]
    finally:
        for each in objects:
            each.destroy()


def apply(operator: Mat, x: Floats, transpose: bool = False) -> Floats:
    """Return this rank's part of the operator, or its transpose, times x."""
    with temporary(*operator.createVecs()) as (right, left):
        source, result = (left, right) if transpose else (right, left)
        source.array[:] = x
        (operator.multTranspose if transpose else operator.mult)(source, result)
        return result.array.copy()


def as_cholesky(pc: Any, dimension: int) -> Any:
    """Make ``pc`` a sparse Cholesky factorisation, by the package that is quickest for points in this dimension."""
    pc.setType("cholesky")
    if pc.comm.size == 1 and dimension == 1:  # Too thin for supernodes to pay.
        pc.setFactorOrdering("amd" if PETSc.Sys.hasExternalPackage("suitesparse") else "nd")
    else:
        pc.setFactorSolverType(
            "cholmod" if pc.comm.size == 1 and PETSc.Sys.hasExternalPackage("suitesparse") else "mumps"
        )
    return pc
