"""A multigrid cycle on the max-min hierarchy, as a PETSc preconditioner for H. All is collective."""

from typing import Any

from scipy.sparse import csr_array

from gpmpi.linear.hierarchy import Unknowns, interpolation
from gpmpi.linear.schwarz import Schwarz
from gpmpi.parallel.matrices import PETSc, factorisation, from_rows, local_rows, temporary

_COARSEST = 4000  # Points on the level that is solved directly.


class Cycle:
    """Q + (I - Q H) S (I - H Q), with S the smoother and Q = P (PᵀHP)⁻¹ Pᵀ applied by the next cycle.

    This balancing form is positive definite whatever the scale of S, and it needs H only through H P.
    Patches are wide enough for each level to have a sixteenth of the points of the last.
    """

    def __init__(self, unknowns: Unknowns, rows: csr_array) -> None:
        comm = unknowns.cloud.comm
        self._smoother = Schwarz(unknowns.cloud, unknowns.counts, rows)
        coarse = unknowns.coarsened(4 if unknowns.cloud.points.shape[1] == 1 else 16)
        self._up = interpolation(coarse, unknowns)
        with temporary(from_rows(comm, rows, rows.shape[0])) as normal:
            self._product = normal.matMult(self._up)
        with temporary(self._up.transposeMatMult(self._product)) as smaller:
            if coarse.cloud.count > _COARSEST:
                self._next = PETSc.PC().createPython(Cycle(coarse, local_rows(smaller)), comm=comm)
            else:
                self._next = factorisation(PETSc.PC().create(comm), "cholesky")
            self._next.setOperators(smaller)
            self._next.setUp()
        self._vectors = (*self._up.createVecs(), self._up.createVecRight(), self._up.createVecRight())

    def apply(self, pc: Any, right: Any, result: Any) -> None:
        restricted, rest, coarse, work = self._vectors
        self._up.multTranspose(right, restricted)
        self._next.apply(restricted, coarse)
        self._product.mult(coarse, rest)
        rest.aypx(-1.0, right)
        result.zeroEntries()
        self._smoother.add(rest, result)
        self._product.multTranspose(result, work)
        restricted.axpy(-1.0, work)
        self._next.apply(restricted, coarse)
        self._up.multAdd(coarse, result, result)

    def destroy(self, pc: Any) -> None:
        for each in (self._smoother, self._up, self._product, self._next, *self._vectors):
            each.destroy()
