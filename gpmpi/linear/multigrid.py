"""A multigrid cycle on the max-min hierarchy, as a PETSc preconditioner for H. Collective."""

from contextlib import ExitStack
from typing import Any

from scipy.sparse import csr_array

from gpmpi.linear.hierarchy import Unknowns, interpolation
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.normal import NormalRows, normal_rows
from gpmpi.linear.schwarz import Schwarz
from gpmpi.parallel.cholesky import as_cholesky
from gpmpi.parallel.matrices import Mat, PETSc, from_rows, local_rows, temporary

_COARSEST = 4000  # Points on the level that is solved directly.
_COARSENING = 16  # The smoother's patches are wide enough for this,
_COARSENING_IN_1D = 4  # which is the same along each axis as in 2-D.
_COARSENING_OF_A_SYSTEM = 8  # Its patches have fewer points.


def _coarsening(unknowns: Unknowns) -> int:
    if unknowns.dimension == 1:
        return _COARSENING_IN_1D
    return _COARSENING if len(unknowns.number) == 1 else _COARSENING_OF_A_SYSTEM


def _rows_of(source: Jacobian | Mat) -> NormalRows:
    if isinstance(source, Jacobian):
        return normal_rows(source)
    own = local_rows(source)
    return NormalRows(own, csr_array(own.shape))


class Cycle:
    """Q + (I - Q H) S (I - H Q), with S the smoother and Q = P (PᵀHP)⁻¹ Pᵀ by the next cycle.

    This balancing form is positive definite whatever the scale of S. H is given as J, or on coarse
    levels assembled. Raises LinAlgError if the smoother cannot be built.
    """

    def __init__(self, unknowns: Unknowns, source: Jacobian | Mat) -> None:
        comm = unknowns.cloud.comm
        self._smoother = Schwarz(unknowns.cloud, unknowns.counts, _rows_of(source))
        coarse = unknowns.coarsened(_coarsening(unknowns))
        up = interpolation(coarse, unknowns)
        width = len(coarse.scale)
        with ExitStack() as stack:

            def keep(made: Any) -> Any:
                return stack.enter_context(temporary(made))

            self._up = keep(from_rows(comm, up, width))
            if isinstance(source, Jacobian):
                rows = normal_rows(source.times(up, width)).summed()
                smaller = keep(from_rows(comm, rows, width))
            else:
                smaller = keep(source.ptap(self._up))
            if coarse.cloud.count > _COARSEST:
                self._next = keep(PETSc.PC().createPython(Cycle(coarse, smaller), comm=comm))
                self._next.setOperators(smaller)
                self._next.setUp()
            else:
                smaller.setOption(PETSc.Mat.Option.SPD, True)
                self._next = as_cholesky(keep(PETSc.PC().create(comm)), smaller, coarse.dimension)
            self._work = keep(self._up.createVecLeft())
            self._restricted = keep(self._up.createVecRight())
            self._coarse = keep(self._up.createVecRight())
            self._owned = stack.pop_all()

    def _solve_coarsely(self, residual: Any) -> Any:
        self._up.multTranspose(residual, self._restricted)
        self._next.apply(self._restricted, self._coarse)
        return self._coarse

    def apply(self, pc: Any, right: Any, result: Any) -> None:
        normal = pc.getOperators()[0]
        work = self._work
        self._up.mult(self._solve_coarsely(right), result)
        normal.mult(result, work)
        result.array_w[:] = self._smoother(right.array_r - work.array_r)
        normal.mult(result, work)
        work.aypx(-1.0, right)
        self._up.multAdd(self._solve_coarsely(work), result, result)

    def destroy(self, pc: Any) -> None:
        self._owned.close()
        del self._smoother
