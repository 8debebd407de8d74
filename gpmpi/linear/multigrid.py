"""A multigrid cycle on the max-min hierarchy, as a PETSc preconditioner for H. All is collective."""

from contextlib import ExitStack
from typing import Any

from scipy.sparse import csr_array

from gpmpi.linear.hierarchy import Unknowns, interpolation
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.normal import NormalRows, normal_rows
from gpmpi.linear.schwarz import Schwarz
from gpmpi.parallel.matrices import Mat, PETSc, as_cholesky, from_rows, local_rows, temporary

_COARSEST = 4000  # Points on the level that is solved directly.


class Cycle:
    """Q + (I - Q H) S (I - H Q), with S the smoother and Q = P (PᵀHP)⁻¹ Pᵀ applied by the next cycle.

    This balancing form is positive definite whatever the scale of S. Patches are wide enough for each
    level to have a sixteenth of the points of the last. H is given as J, or on coarse levels assembled.
    """

    def __init__(self, unknowns: Unknowns, source: Jacobian | Mat) -> None:
        comm, finest = unknowns.cloud.comm, isinstance(source, Jacobian)
        rows = (
            normal_rows(source)
            if finest
            else NormalRows(own := local_rows(source), csr_array(own.shape))
        )
        self._smoother = Schwarz(unknowns.cloud, unknowns.counts, rows)
        del rows
        coarse = unknowns.coarsened(4 if unknowns.cloud.points.shape[1] == 1 else 16)
        up, width = interpolation(coarse, unknowns), len(coarse.scale)
        with ExitStack() as stack:

            def keep(made: Any) -> Any:
                return stack.enter_context(temporary(made))

            self._up = keep(from_rows(comm, up, width))
            if isinstance(source, Jacobian):
                smaller = keep(
                    from_rows(comm, normal_rows(source.times(up, width)).summed(), width)
                )
            else:
                smaller = keep(source.ptap(self._up))
            if coarse.cloud.count > _COARSEST:
                self._next = keep(PETSc.PC().createPython(Cycle(coarse, smaller), comm=comm))
                self._next.setOperators(smaller)
                self._next.setUp()
            else:
                self._next = as_cholesky(
                    keep(PETSc.PC().create(comm)), smaller, unknowns.cloud.points.shape[1]
                )
            self._vectors = [
                keep(vector) for vector in (*self._up.createVecs(), self._up.createVecRight())
            ]
            self._owned = stack.pop_all()

    def apply(self, pc: Any, right: Any, result: Any) -> None:
        (restricted, work, coarse), normal = self._vectors, pc.getOperators()[0]
        self._up.multTranspose(right, restricted)
        self._next.apply(restricted, coarse)
        self._up.mult(coarse, result)
        normal.mult(result, work)
        result.array_w[:] = self._smoother(right.array_r - work.array_r)
        normal.mult(result, work)
        work.aypx(-1.0, right)
        self._up.multTranspose(work, restricted)
        self._next.apply(restricted, coarse)
        self._up.multAdd(coarse, result, result)

    def destroy(self, pc: Any) -> None:
        self._owned.close()
        del self._smoother
