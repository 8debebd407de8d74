"""The forward problem on few points, which stay as they are while a fit changes its data.

It is cheap and smooth in the data, and gives the slopes of the fit. Each rank has one of its own,
so nothing here communicates.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from mpi4py import MPI

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.inference.reduced.sought import Changes
from gpmpi.inference.reduced.tangents import Slopes
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.progress import QUIET
from gpmpi.refinement.goal import can_place
from gpmpi.refinement.placement import Placer
from gpmpi.results.solution import Solution
from gpmpi.solver.approach import Approach
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.discretise import ordered, prepare
from gpmpi.solver.forward import solve_level
from gpmpi.solver.globalisers import line_search
from gpmpi.solver.level import Level
from gpmpi.solver.newton import Discretisation, gauss_newton
from gpmpi.solver.plan import Plan
from gpmpi.solver.sparse import SparseMethod
from gpmpi.solver.stopping import Converged

FEWEST_POINTS = {1: 150, 2: 1000, 3: 2000}  # By dimension.
_GRADED = 3  # Times the even points: the most, with those at corners and narrow data.
_TOLERANCE = 1e-9  # Of a solve, well below the difference that a constant's slope is taken from.
_MOST_STEPS = 20  # From the last solution. A trial that needs more has gone too far.


class Knot(NamedTuple):
    """The unknowns' ``values`` at one time, shape (points, unknowns), and what interpolates them.

    ``changes`` has a third axis, for each change of the sought fields that was asked about.
    """

    level: Level
    kernel: Kernel
    reach: int
    time: float | None
    values: Floats
    changes: Floats


class Surrogate(Protocol):
    """Its knots are at these ``times``. The solution is smooth within each of the ``pieces``."""

    model: Model
    points: int
    times: list[float]
    pieces: list[list[float]]

    def knots(self, changes: Changes | None = None) -> Iterator[Knot]:
        """Solve with the present data, and for any ``changes``, to first order.

        Raises ConvergenceError or InputError if the data allow no solution.
        """

    def keep(self) -> None:
        """Start later solves from the last one."""

    def close(self) -> None:
        """Free the factor."""


def on_fewer_points(problem: Problem, count: int) -> Problem:
    """Return the problem on so many points, and with the direct solver."""
    points = problem.points.scaled(count, len(problem.domain.box or "xy"))
    keys = points.model_dump(exclude={"tolerance", "max"}) | {"tolerance": None, "max": None}
    return problem.updated(points=keys, solver={"linear": "direct"})


def _graded(even: Level, plan: Plan) -> Level:
    if not can_place(even.model, plan):
        return even
    placer = Placer(even, plan)
    count = even.cloud.count
    placed = None if placer.is_plain else placer.first(count, _GRADED * count)
    return even if placed is None else placed.level


class Steady:
    """That of a steady problem, on about ``count`` points. It may start from a ``guess``."""

    def __init__(self, problem: Problem, count: int, guess: Solution | None) -> None:
        self.model, plan, samples = prepare(MPI.COMM_SELF, on_fewer_points(problem, count))
        self._plan = plan = replace(plan, study=replace(plan.study, repeats=True))
        self._level = level = _graded(ordered(MPI.COMM_SELF, self.model, plan, samples), plan)
        self.points = level.cloud.count
        self.times: list[float] = []
        self.pieces: list[list[float]] = []
        self._rule = Converged(self.points, _TOLERANCE, _MOST_STEPS)
        approach = Approach(guess, QUIET, persists=True)
        first = solve_level(level, None, plan, Converged(self.points), QUIET, approach)
        self._kept = self._last = first.state
        self._kernel = max(first.kernels, key=lambda kernel: kernel.nu)
        self._method = SparseMethod(level, first.kernels, plan, QUIET)
        self._conservation = Conservation.of(self.model, plan)
        if self._conservation is not None:
            self._conservation.needed(Discretisation(level, self._method), plan, first.state)
        self._solved_with: list[Floats] = []  # The data at the points.

    def _system(self, level: Level) -> Discretisation:
        system = Discretisation(level, self._method)
        if self._conservation is None or not self._conservation.holds:
            return system
        balance = self._conservation.held(system, self._plan, self._kept)
        return system if balance is None else Discretisation(level, self._method, balance)

    def _solved(self, level: Level) -> State:
        data = [group.data for group in level.groups]
        if not (self._solved_with and all(map(np.array_equal, data, self._solved_with))):
            self._solved_with = []
            self._method.refresh()
            self._last = gauss_newton(
                self._system(level), self._kept, line_search, self._rule
            ).state
            self._solved_with = data
        return self._last

    def knots(self, changes: Changes | None = None) -> Iterator[Knot]:
        level = self._level.with_present_data()
        state = self._solved(level)
        moved = np.empty((*state.values.shape, 0))
        if changes is not None:
            self._method.freeze(Discretisation(level, self._method).linearise(state))
            moved = self._method.responses(Slopes(level, changes).of_the_fields(state))
        yield Knot(level, self._kernel, self._plan.reach, None, state.values, moved)

    def keep(self) -> None:
        self._kept = self._last

    def close(self) -> None:
        self._method.close()
