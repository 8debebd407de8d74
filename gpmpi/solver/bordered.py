"""The one least-squares solve behind every sparse step: minimise |Uᵀ(y + δ₀ + Z w)|² over w.

With J = Uᵀ Z, readings are further rows of J. Constraints and unknown constants are its border.
"""

from functools import partial
from itertools import permutations

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, numbering
from gpmpi.linear.border import BorderColumns, BorderRows, Response
from gpmpi.linear.hierarchy import Unknowns
from gpmpi.linear.jacobian import Jacobian
from gpmpi.linear.least_squares import REDUCTION, LeastSquares
from gpmpi.linear.products import times
from gpmpi.parallel.collective import Comm, anywhere, mean, rms
from gpmpi.solver.elimination import Elimination
from gpmpi.solver.level import Level
from gpmpi.solver.method import Constraints, Linearisation
from gpmpi.solver.prior import Prior
from gpmpi.timing import phase

# Of a constant's response, under multigrid. It multiplies that constant's change, which tends to 0.
_RESPONSE_ACCURACY = 1e-8
_STEERING_REDUCTION = 1e-4
_SHARP = 1e-5  # What one use of H's factor may leave of an error, for the slopes of a fit.
_STALE = 0.03  # The mean change in Z at which the directions of balance rows are made anew.


def _unknowns(level: Level, elimination: Elimination, amplitudes: Floats) -> Unknowns:
    layout = level.layout
    free = elimination.free
    number = np.append(numbering(free), np.int32(-1))
    scale = layout.entries(list(amplitudes))[free] / elimination.sizes[free]
    columns = [number[index] for index in layout.index]
    is_free = np.append(free, False)[layout.value_index]
    tied = np.zeros(is_free.shape, np.int64)
    for group in level.groups:
        for own, other in permutations(range(len(group.rule.zones)), 2):
            follows = ~is_free[group.points + own] & is_free[group.points + other]
            point, field = np.nonzero(follows & layout.support[group.points + own])
            tied[group.points[point] + own, field] = other - own
    return Unknowns(level.cloud, level.grading.tier, layout.functionals, columns, scale, tied)


def _relative_change(comm: Comm, new: Floats, old: Floats) -> float:
    sizes = np.maximum(np.abs(new), np.abs(old)).clip(np.finfo(float).tiny)
    return mean(comm, np.abs(new - old) / sizes)


class Bordered:
    """J and its border, for as long as the ``prior`` and the free entries stay. Collective."""

    def __init__(
        self,
        level: Level,
        prior: Prior,
        elimination: Elimination,
        amplitudes: Floats,
        solver: LeastSquares,
    ) -> None:
        self._comm = level.comm
        self._prior = prior
        self._solver = solver
        self.elimination = elimination
        self._iterations: list[int] = []
        self._rows: BorderRows | None = None
        self._columns: BorderColumns | None = None
        self._border_lasts = False
        self._for_many: tuple[csr_array, int] | None = None  # -Jᵀ, and the uses of H's factor.
        self._directions: Floats | None = None  # The w for each constraint.
        self._steered_with = elimination.basis.data  # That of the directions.
        self._last_responses: dict[int, Floats] = {}  # The w for each constant.
        with phase("products"):
            self._jacobian = Jacobian.of_local(prior.rows, prior.labels, elimination.basis)
        solver.set_matrix(self._jacobian, _unknowns(level, elimination, amplitudes))

    def suits(self, elimination: Elimination) -> bool:
        """Tell whether the same entries are free."""
        return not anywhere(self._comm, not np.array_equal(self.elimination.free, elimination.free))

    def update(self, elimination: Elimination) -> None:
        """Change to an elimination that it ``suits``."""
        last = self.elimination
        self.elimination = elimination
        if anywhere(self._comm, not np.array_equal(last.basis.data, elimination.basis.data)):
            with phase("products"):
                self._jacobian.refill(elimination.basis.data)
            self._solver.set_matrix(self._jacobian, None)
            self._for_many = None
            self._border_lasts = False
            if _relative_change(self._comm, elimination.basis.data, self._steered_with) > _STALE:
                self._directions = None
        elif anywhere(self._comm, not np.array_equal(last.border, elimination.border)):
            self._border_lasts = False

    def _free_part(
        self, residual: Floats, accuracy: float, reduction: float, pull: Floats | None = None
    ) -> Floats:
        """Return the w that minimises |residual + J w|² - 2 pull · w."""
        free, iterations = self._solver.solve(residual, accuracy, reduction, pull)
        self._iterations.append(iterations)
        return free

    def _moved(self, load: Response, free: Floats) -> Response:
        move = self.elimination.basis @ free
        return Response(load.move + move, load.residual + self._prior @ move)

    def _pulled(self, pulls: Floats, roughly: bool) -> Floats:
        """Return the w for each row of pulls. The first solve readies the factor for the rest."""
        no_load = np.zeros(len(self._prior.labels))
        solved = partial(
            self._free_part, no_load, 0.0, _STEERING_REDUCTION if roughly else REDUCTION
        )
        first = solved(pulls[0])
        is_sharp = roughly and len(pulls) > 1 and self._iterations[-1] <= 1
        others = self._solver.all_at_once(pulls[1:]) if is_sharp else None
        return np.array([first, *(map(solved, pulls[1:]) if others is None else others)])

    def _border_rows(self, constraints: Constraints) -> BorderRows:
        """Interpolated rows only steer the solution, so their directions may be rough and old."""
        basis = self.elimination.basis
        rows = constraints.on_entries
        noise = None
        if constraints.interpolation is not None:
            noise = constraints.interpolation @ self._prior.finest_variances
        if self._directions is None or noise is None:
            self._steered_with = basis.data
            self._directions = self._pulled(np.ascontiguousarray(rows @ basis), noise is not None)
        directions = (basis @ self._directions.T).T
        return BorderRows(self._comm, rows, directions, self._prior.__matmul__, noise)

    def _response_to(
        self, constant: int, linearisation: Linearisation, reduction: float
    ) -> Response:
        """Its residual is the small remainder of a large load, so it takes two solves.

        The last step's response stands in for the first, unless error bars depend on it.
        """
        move = self.elimination.border[:, constant]
        load = Response(move, self._prior @ move)
        if linearisation.readings is not None:
            load.residual[len(move) :] += linearisation.readings.on_constants[:, constant]
        first = self._last_responses.get(constant)
        if first is None or linearisation.readings is not None:
            first = self._free_part(load.residual, 0.0, REDUCTION)
        response = self._moved(load, first)
        accuracy = _RESPONSE_ACCURACY * rms(self._comm, first) if self._solver.is_iterative else 0.0
        second = self._free_part(response.residual, accuracy, reduction)
        response = self._moved(response, second)
        self._last_responses[constant] = first + second
        if self._rows is None or linearisation.constraints is None:
            return response
        return self._rows.imposed(response, linearisation.constraints.on_constants[:, constant])

    def set_border(self, linearisation: Linearisation, reduction: float) -> None:
        """Solve for each constraint and each constant, unless nothing has changed for them.

        The constraints' rows must be on y.
        """
        constraints = linearisation.constraints
        is_plain = not (constraints or linearisation.readings or linearisation.held)
        if self._border_lasts and is_plain:
            return
        self._border_lasts = is_plain
        self._rows = None if constraints is None else self._border_rows(constraints)
        count = 0 if linearisation.held else self.elimination.border.shape[1]
        responses = [self._response_to(j, linearisation, reduction) for j in range(count)]
        self._columns = BorderColumns(self._comm, responses) if responses else None

    def least_moves(self, starts: Floats) -> Floats:
        """Return the best move of y from each column of ``starts``, with no border. One rank."""
        rows = self._prior.local_rows
        basis = self.elimination.basis
        if self._for_many is None:
            self._free_part(rows @ starts[:, 0], 0.0, REDUCTION)  # That readies the factor.
            passes = 1 if self._solver.is_within(_SHARP) else 2
            self._for_many = (csr_array(-(rows @ basis).T), passes)
        pulling, passes = self._for_many
        moves = starts
        for _ in range(passes):
            pulls = times(pulling, times(rows, moves)).T
            free = self._solver.all_at_once(pulls)
            moves = moves + times(basis, (self._pulled(pulls, False) if free is None else free).T)
        return moves

    def counted(self) -> list[int]:
        """Return the iterations of each Krylov solve since the last call."""
        iterations, self._iterations = self._iterations, []
        return iterations

    @property
    def precision(self) -> Floats:
        """That of the constants, which is 0 if they are held."""
        count = self.elimination.border.shape[1]
        return np.zeros((count, count)) if self._columns is None else self._columns.precision

    def solve(
        self, load: Response, gaps: Floats | float, accuracy: float, reduction: float
    ) -> tuple[Floats, Floats]:
        """Return the move of y, and the change of the constants, that best answer a load.

        Before its move, the constraints are missed by ``gaps``.
        """
        change = np.zeros(self.elimination.border.shape[1])
        free = self._free_part(load.residual, accuracy, reduction)
        if self._rows is None and self._columns is None:
            return load.move + self.elimination.basis @ free, change
        response = self._moved(load, free)
        if self._rows is not None:
            response = self._rows.imposed(response, gaps)
        if self._columns is not None:
            response, change = self._columns.freed(response)
        return response.move, change
