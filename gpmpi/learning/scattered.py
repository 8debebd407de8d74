"""Trying kernels on values at scattered points. All is collective."""

from dataclasses import replace

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from gpmpi.arrays import Flags, Floats, uniform
from gpmpi.errors import ConvergenceError, InputError
from gpmpi.gp.covariance import gram_matrix
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.inputs.problem import Tuning
from gpmpi.learning.choice import Question
from gpmpi.learning.ranges import pitch_of, range_of
from gpmpi.learning.search import Range, Trial, Values
from gpmpi.model.priors import is_dense, make_kernel, stated
from gpmpi.parallel.collective import Comm, largest, mean, offsets, together
from gpmpi.sparse_factor import SparseFactor

_MOST_DENSE = 10_000  # Points.


def _dense(comm: Comm, points: Floats, values: Floats, kernel: Kernel) -> tuple[float, float]:
    pieces, found = comm.gather((points, values)), None
    with together(comm):
        if pieces:
            points, values = map(np.concatenate, zip(*pieces, strict=True))
            rows = np.arange(len(points))[:, None]
            gram = gram_matrix(
                kernel, (Functional.value(points.shape[1]),), points, rows, points, rows
            )
            gram[np.diag_indices_from(gram)] *= 1 + kernel.nugget
            try:
                root = scipy.linalg.cholesky(gram, lower=True, overwrite_a=True, check_finite=False)
            except np.linalg.LinAlgError:
                raise ConvergenceError(
                    "The kernel matrix is singular in float64. Raise kernel.nugget."
                ) from None
            white = scipy.linalg.solve_triangular(root, values, lower=True, check_finite=False)
            found = float(white @ white), float(2 * np.log(np.diag(root)).sum())
    return comm.bcast(found)


class Scattered:
    """Each rank has any share of the points and their values, from which the mean is taken out."""

    def __init__(
        self,
        comm: Comm,
        points: ArrayLike,
        values: ArrayLike,
        names: list[str] | None,
        keys: Tuning,
    ) -> None:
        self._comm, self._keys = comm, keys
        with together(comm):
            self._points, self._values = np.asarray(points, float), np.asarray(values, float)
            self._points = self._points[:, None] if self._points.ndim == 1 else self._points
            shaped = self._points.ndim == 2 and self._values.shape == self._points.shape[:1]
            if not (shaped and np.isfinite(self._points).all() and np.isfinite(self._values).all()):
                raise InputError(
                    "Give finite points, of shape (points, dimensions), and one finite value for each."
                )
        for name in keys.kernel.of:
            raise InputError(
                f"Scattered data have one kernel, so there is no kernel.{name}. Put its keys in kernel."
            )
        dimension, count = self._points.shape[1], comm.allreduce(len(self._values))
        self._names = names or (
            ["x", "y", "z"][:dimension]
            if dimension < 4
            else [f"x{k + 1}" for k in range(dimension)]
        )
        self._sizes = np.array(
            [largest(comm, column) + largest(comm, -column) for column in self._points.T]
        )
        if count < 10 or not (self._sizes > 0).all():
            raise InputError(
                "Learning needs at least 10 points, which vary in every coordinate. Add some."
            )
        self._identity = offsets(comm, len(self._values))[comm.rank] + np.arange(len(self._values))
        if keys.learning.points and keys.learning.points < count:
            order = SparseFactor(
                self._points, nu=1.5, lengthscale=self._sizes, nugget=1, neighbours=1, comm=comm
            ).order
            keep, count = order < keys.learning.points, keys.learning.points
            self._points, self._values, self._identity = (
                self._points[keep],
                self._values[keep],
                self._identity[keep],
            )
        self._values = self._values - mean(comm, self._values)
        self._dense = is_dense([keys.kernel], keys.solver)
        if self._dense and count > _MOST_DENSE:
            raise InputError(
                f"The dense method takes up to {_MOST_DENSE:,} points. Set learning.points, or use Matérn."
            )
        self._kernel({})
        sizes, gaussian = (
            dict(zip(self._names, self._sizes.tolist(), strict=True)),
            keys.kernel.family == "gaussian",
        )
        pitch = pitch_of(
            self._sizes
            / (self._sizes if isinstance(keys.kernel.lengthscale, dict) else self._sizes.max()),
            count,
        )
        paths = [path for path in keys.kernel.unlearnt if path != "amplitude"]
        ranges = [range_of(path, keys.learning, sizes, pitch, gaussian, [0]) for path in paths]
        rescale = keys.kernel.given("amplitude") is None
        loss = "profiled" if rescale and keys.learning.loss == "bayes" else keys.learning.loss
        self.question = Question(
            loss, ranges + [Range("amplitude", [1.0])] * rescale, count, rescale
        )

    def _kernel(self, values: Values) -> Kernel:
        usual = np.full(len(self._sizes), self._sizes.max() / 4)
        return make_kernel(
            self._keys.kernel.filled(values), self._names, usual, 2.5, 1e-13 * self._dense
        )

    def _terms(self, keep: Flags | slice, kernel: Kernel) -> tuple[float, float]:
        """Return yᵀK⁻¹y and log det K on some of the points."""
        points, values, solver = self._points[keep], self._values[keep], self._keys.solver
        if self._dense:
            return _dense(self._comm, points, values, kernel)
        # Kernel Flow is the small difference of two norms, so each must be closer.
        usual = None if solver.rho else 60 if self._keys.learning.loss == "kernel-flow" else 30
        pattern = {
            "neighbours": solver.neighbours or usual,
            "rho": solver.rho,
            "supernode": solver.supernode or 8,
        }
        keys = {"nu": kernel.nu, "lengthscale": kernel.lengthscale, "amplitude": kernel.amplitude}
        factor = SparseFactor(points, **keys, nugget=kernel.nugget, **pattern, comm=self._comm)  # type: ignore[arg-type]
        white = factor.whiten(values)
        return self._comm.allreduce(float(white @ white)), factor.log_determinant

    def trial(self, values: Values) -> Trial:
        kernel, keys = self._kernel(values), self._keys.learning
        try:
            evidence = Evidence(*self._terms(slice(None), kernel), self.question.points)
            if keys.loss == "kernel-flow":
                halves = (
                    uniform(self._identity, number) < 0.5 for number in range(keys.subsamples)
                )
                evidence = replace(
                    evidence,
                    thinned=float(np.mean([self._terms(half, kernel)[0] for half in halves])),
                )
        except ConvergenceError as error:
            return Trial(values, reason=str(error))
        return Trial(values, evidence.losses(), evidence.scale, stated(kernel, self._names))
