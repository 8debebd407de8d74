"""Dense rows and columns around a least-squares problem, by Schur complements. All is collective.

They would fill a sparse factorisation, so each gets one more solve with it instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.parallel.collective import Comm, total

UNDETERMINED = 1e-10  # A combination of constants this much less precise than each is left alone.
_LEAST_NOISE = 1e-12  # Of a row's variance. It lets a row that reads no value fix a constant.


class Response(NamedTuple):
    """This rank's part of the best ``move`` under some load, and of the residual that it leaves.

    Both are linear in the load. The objective is the squared norm of ``residual``.
    """

    move: Floats
    residual: Floats


class BorderRows:
    """Rows C x + gap = 0, given this rank's columns of C and the ``directions`` H⁻¹ Cᵀ.

    Both have a row for each constraint. The rows are met even if the directions are rough or old.
    ``whitened`` gives the residual that a move adds. With a ``noise``, which is a covariance,
    they may be missed. Without one, raises ConvergenceError if they are dependent.
    """

    def __init__(
        self,
        comm: Comm,
        rows: Floats,
        directions: Floats,
        whitened: Callable[[Floats], Floats],
        noise: Floats | None,
    ) -> None:
        self._comm = comm
        self._rows = rows
        self._directions = directions
        self._whitened = whitened
        covariance = total(comm, rows @ directions.T)
        own = np.abs(covariance.diagonal())
        self._noise_root = np.zeros_like(covariance)
        if noise is not None:
            least = _LEAST_NOISE * np.where(own > 0, own + noise.diagonal(), own.max() or 1.0)
            self._noise_root = np.linalg.cholesky(noise + np.diag(least))
        self._covariance = covariance + self._noise_root @ self._noise_root.T
        correlation = covariance / own.clip(np.finfo(float).tiny)
        if noise is None and np.linalg.matrix_rank(correlation) < len(rows):
            raise ConvergenceError(
                "The constraints repeat each other or the equations. Remove one."
            )

    def imposed(self, response: Response, gaps: Floats | float) -> Response:
        """Return the response that also meets the rows. Rank 0's residual gains what they miss."""
        misses = total(self._comm, self._rows @ response.move) + gaps
        multipliers = np.linalg.solve(self._covariance, misses)
        move = multipliers @ self._directions
        missed = multipliers @ self._noise_root * (self._comm.rank == 0)
        residual = np.append(response.residual - self._whitened(move), missed)
        return Response(response.move - move, residual)


class BorderColumns:
    """Unknown constants, given the response to a unit change of each."""

    def __init__(self, comm: Comm, responses: list[Response]) -> None:
        self._comm = comm
        self._moves = np.array([response.move for response in responses])
        self._residuals = np.array([response.residual for response in responses])
        self.precision = total(comm, self._residuals @ self._residuals.T)
        scale = np.sqrt(np.maximum(np.diag(self.precision), np.finfo(float).tiny))
        inverse = np.linalg.pinv(self.precision / scale / scale[:, None], UNDETERMINED, True)
        self._scale = scale
        self._inverse = inverse

    def freed(self, response: Response) -> tuple[Response, Floats]:
        """Return the response once the constants may move too, and their change."""
        pull = total(self._comm, self._residuals @ response.residual)
        change = -self._inverse @ (pull / self._scale) / self._scale
        move = response.move + change @ self._moves
        return Response(move, response.residual + change @ self._residuals), change
