"""Dense rows and columns around a least-squares problem, by Schur complements. All is collective.

They would fill a sparse factorisation, so each gets one more solve with it instead.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.parallel.collective import Comm, total

_UNDETERMINED = 1e-10  # A combination of constants this much less precise than each is left alone.


class Response(NamedTuple):
    """This rank's part of the best ``move`` under some load, and of the residual that it leaves.

    Both are linear in the load. The objective is the squared norm of ``residual``.
    """

    move: Floats
    residual: Floats


class BorderRows:
    """Exact rows C x + gap = 0, given this rank's columns of C and the ``directions`` H⁻¹ Cᵀ.

    Both have a row for each constraint. Raises ConvergenceError if the rows are dependent.
    """

    def __init__(self, comm: Comm, rows: Floats, directions: Floats) -> None:
        self._comm = comm
        self._rows = rows
        try:
            self._root = np.linalg.cholesky(total(comm, rows @ directions.T))
        except np.linalg.LinAlgError:
            raise ConvergenceError(
                "The constraints repeat each other or the equations. Remove one."
            ) from None
        self._directions = scipy.linalg.solve_triangular(self._root, directions, lower=True)

    def imposed(self, response: Response, gaps: Floats | float) -> Response:
        """Return the response that also meets the rows. Rank 0's residual gains their cost."""
        misses = total(self._comm, self._rows @ response.move) + gaps
        cost = scipy.linalg.solve_triangular(self._root, misses, lower=True)
        residual = np.append(response.residual, cost * (self._comm.rank == 0))
        return Response(response.move - cost @ self._directions, residual)


class BorderColumns:
    """Unknown constants, given the response to a unit change of each."""

    def __init__(self, comm: Comm, responses: list[Response]) -> None:
        self._comm = comm
        self._moves = np.array([response.move for response in responses])
        self._residuals = np.array([response.residual for response in responses])
        self.precision = total(comm, self._residuals @ self._residuals.T)
        scale = np.sqrt(np.maximum(np.diag(self.precision), np.finfo(float).tiny))
        inverse = np.linalg.pinv(self.precision / scale / scale[:, None], _UNDETERMINED, True)
        self._scale = scale
        self._inverse = inverse

    def freed(self, response: Response) -> tuple[Response, Floats]:
        """Return the response once the constants may move too, and their change."""
        pull = total(self._comm, self._residuals @ response.residual)
        change = -self._inverse @ (pull / self._scale) / self._scale
        move = response.move + change @ self._moves
        return Response(move, response.residual + change @ self._residuals), change
