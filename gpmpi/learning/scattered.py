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

_FEWEST = 10  # Points. Fewer say next to nothing of a kernel.
_MOST_DENSE = 10_000  # Points, whose matrix takes 800 MB on one rank.

# The kernel, where its keys are left out.
_USUAL_NU = 2.5
_USUAL_LENGTHSCALE = 0.25  # Of the longest side of the points' box.
_DENSE_NUGGET = 1e-13  # Against rounding in the Cholesky factorisation.

# The sparse factor, where its keys are left out.
_NEIGHBOURS = 30
_FLOW_NEIGHBOURS = 60  # Kernel Flow is the small difference of two norms, so each must be closer.
_SUPERNODE = 8


def _dense_terms(points: Floats, values: Floats, kernel: Kernel) -> tuple[float, float]:
    """Return yᵀK⁻¹y and log det K. Not collective."""
    rows = np.arange(len(points))[:, None]
    value = (Functional.value(points.shape[1]),)
    gram = gram_matrix(kernel, value, points, rows, points, rows)
    gram[np.diag_indices_from(gram)] *= 1 + kernel.nugget
    try:
        root = scipy.linalg.cholesky(gram, lower=True, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError:
        raise ConvergenceError(
            "The kernel matrix is singular in float64. Raise kernel.nugget."
        ) from None
    white = scipy.linalg.solve_triangular(root, values, lower=True, check_finite=False)
    return float(white @ white), float(2 * np.log(np.diag(root)).sum())


def _gathered_terms(
    comm: Comm, points: Floats, values: Floats, kernel: Kernel
) -> tuple[float, float]:
    """Have rank 0 compute the dense terms of all ranks' points, and share them."""
    pieces = comm.gather((points, values))
    terms = None
    with together(comm):
        if pieces:
            all_points, all_values = map(np.concatenate, zip(*pieces, strict=True))
            terms = _dense_terms(all_points, all_values, kernel)
    return comm.bcast(terms)


def _as_arrays(points: ArrayLike, values: ArrayLike) -> tuple[Floats, Floats]:
    """Return the shapes (points, dimensions) and (points,), or raise. Not collective."""
    points = np.asarray(points, float)
    values = np.asarray(values, float)
    if points.ndim == 1:
        points = points[:, None]
    shaped = points.ndim == 2 and values.shape == points.shape[:1]
    if not (shaped and np.isfinite(points).all() and np.isfinite(values).all()):
        raise InputError(
            "Give finite points, of shape (points, dimensions), and one finite value for each."
        )
    return points, values


def _usual_names(dimension: int) -> list[str]:
    if dimension <= 3:
        return ["x", "y", "z"][:dimension]
    return [f"x{k + 1}" for k in range(dimension)]


def _first_in_order(comm: Comm, points: Floats, sizes: Floats, count: int) -> Flags:
    """Tell which points are among the first ``count`` in max-min order."""
    # Only the order is wanted, so the factor is the cheapest one that cannot be singular.
    factor = SparseFactor(points, nu=1.5, lengthscale=sizes, nugget=1, neighbours=1, comm=comm)
    return factor.order < count


class Scattered:
    """Values at scattered points, as a subject on which kernels are tried.

    Each rank passes any share of the ``points``, shape (points, dimensions), and their ``values``,
    from which the mean is taken out. Raises InputError for faulty data or ``keys``.
    """

    def __init__(
        self,
        comm: Comm,
        points: ArrayLike,
        values: ArrayLike,
        names: list[str] | None,
        keys: Tuning,
    ) -> None:
        with together(comm):
            points, values = _as_arrays(points, values)
        if keys.kernel.of:
            name = next(iter(keys.kernel.of))
            raise InputError(
                f"Scattered data have one kernel, so there is no kernel.{name}. "
                "Put its keys in kernel."
            )
        count = comm.allreduce(len(values))
        sizes = np.array([largest(comm, column) + largest(comm, -column) for column in points.T])
        if count < _FEWEST or not (sizes > 0).all():
            raise InputError(
                f"Learning needs at least {_FEWEST} points, which vary in every coordinate. "
                "Add some."
            )
        identity = offsets(comm, len(values))[comm.rank] + np.arange(len(values))
        keep: Flags | slice = slice(None)
        if keys.learning.points and keys.learning.points < count:
            count = keys.learning.points
            keep = _first_in_order(comm, points, sizes, count)

        self._comm = comm
        self._keys = keys
        self._names = names or _usual_names(points.shape[1])
        self._sizes = sizes
        self._points = points[keep]
        self._values = values[keep] - mean(comm, values[keep])
        self._identity = identity[keep]
        self._dense = is_dense([keys.kernel], keys.solver)
        if self._dense and count > _MOST_DENSE:
            raise InputError(
                f"The dense method takes up to {_MOST_DENSE:,} points. "
                "Set learning.points, or use Matérn."
            )
        self._kernel({})  # Refuses faulty keys before the search.
        self.question = self._question(count)

    def _question(self, count: int) -> Question:
        kernel = self._keys.kernel
        learning = self._keys.learning
        sizes = dict(zip(self._names, self._sizes.tolist(), strict=True))
        units = self._sizes if isinstance(kernel.lengthscale, dict) else self._sizes.max()
        pitch = pitch_of(self._sizes / units, count)
        gaussian = kernel.family == "gaussian"
        paths = [path for path in kernel.unlearnt if path != "amplitude"]
        ranges = [range_of(path, learning, sizes, pitch, gaussian, [0]) for path in paths]
        if kernel.given("amplitude") is not None:
            return Question(learning.loss, ranges, count, rescale=False)
        loss = "profiled" if learning.loss == "bayes" else learning.loss
        return Question(loss, [*ranges, Range("amplitude", [1.0])], count, rescale=True)

    def _kernel(self, values: Values) -> Kernel:
        lengthscale = np.full(len(self._sizes), _USUAL_LENGTHSCALE * self._sizes.max())
        nugget = _DENSE_NUGGET if self._dense else 0.0
        keys = self._keys.kernel.filled(values)
        return make_kernel(keys, self._names, lengthscale, _USUAL_NU, nugget)

    def _neighbours(self) -> int | None:
        solver = self._keys.solver
        if solver.neighbours or solver.rho:
            return solver.neighbours
        return _FLOW_NEIGHBOURS if self._keys.learning.loss == "kernel-flow" else _NEIGHBOURS

    def _terms(self, keep: Flags | slice, kernel: Kernel) -> tuple[float, float]:
        """Return yᵀK⁻¹y and log det K on some of the points."""
        points = self._points[keep]
        values = self._values[keep]
        if self._dense:
            return _gathered_terms(self._comm, points, values, kernel)
        factor = SparseFactor(
            points,
            nu=kernel.nu,
            lengthscale=kernel.lengthscale,
            amplitude=kernel.amplitude,
            nugget=kernel.nugget,
            neighbours=self._neighbours(),
            rho=self._keys.solver.rho,
            supernode=self._keys.solver.supernode or _SUPERNODE,
            comm=self._comm,
        )
        white = factor.whiten(values)
        return self._comm.allreduce(float(white @ white)), factor.log_determinant

    def _thinned_norm(self, kernel: Kernel) -> float:
        """Return the mean of yᵀK⁻¹y over random halves, which are the same for every kernel."""
        norms = []
        for number in range(self._keys.learning.subsamples):
            half = uniform(self._identity, number) < 0.5
            norms.append(self._terms(half, kernel)[0])
        return float(np.mean(norms))

    def trial(self, values: Values) -> Trial:
        """Score the kernel with these keys, or give the reason why its matrix is singular."""
        kernel = self._kernel(values)
        try:
            norm, log_determinant = self._terms(slice(None), kernel)
            evidence = Evidence(norm, log_determinant, self.question.points)
            if self._keys.learning.loss == "kernel-flow":
                evidence = replace(evidence, thinned=self._thinned_norm(kernel))
        except ConvergenceError as error:
            return Trial(values, reason=str(error))
        return Trial(values, evidence.losses(), evidence.scale, stated(kernel, self._names))
