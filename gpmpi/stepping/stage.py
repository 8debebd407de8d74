"""One implicit stage: a forward solve at one time, from a close start. All is collective.

A linearisation, with its factor and its factorisation, serves for as long as the iteration
contracts well. That is the chord method, with the tests of Hairer and Wanner (Solving Ordinary
Differential Equations II, IV.8).
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import Singular
from gpmpi.gp.layout import State
from gpmpi.solver.balance import Balance
from gpmpi.solver.failures import NewtonFailure
from gpmpi.solver.level import Level
from gpmpi.solver.newton import Discretisation
from gpmpi.solver.sparse import SparseMethod
from gpmpi.stepping.pressures import for_the_stage
from gpmpi.stepping.residuals import Residuals
from gpmpi.stepping.sizes import determined

_REPORTED_SOLVES = 1000
_REDUCTION = 1e-4  # Of the error, in a linear solve. The iteration takes up what is left.
_SAME_RATE = 1e-6  # Rates that differ by this share differ by rounding in the time.
NEAR_RATE = 0.12  # Up to this share, a few more iterations cost less than a factorisation.
# By dimension: the iterations that cost as much as a new linearisation and its factorisation.
_RENEWAL = {1: 20, 2: 40, 3: 80}
# About the seconds of an iteration, with its share of all else, and by dimension those for a point.
_OVERHEAD = 3e-4
_FOR_A_POINT = {1: 3e-7, 2: 2e-6, 3: 1e-5}
_USUAL_ITERATIONS = 2  # Of a stage, even with a new linearisation.
_MOST_RENEWALS = 6  # In a stage. A shorter time step is cheaper than more.
_MOST_ITERATIONS = 60
_SLOWEST = 0.75  # The contraction beyond which an old linearisation is of no use.
_AS_GOOD = 0.03  # With this contraction, two steps leave a thousandth of a predictor's error.
_BEST_UNSEEN = 0.01  # The least contraction that is taken on trust, unless the slopes are steady.
_AGEING = 0.9  # The power that a contraction is raised to, each time that it is taken on trust.
_ROUNDING_STEP = 1e-7  # Of the solution. Steps below this that stop shrinking are rounding.


def iteration_cost(level: Level) -> float:
    """Return about the seconds that one takes, but the same on any machine. Not collective."""
    entries = level.cloud.count * len(level.model.unknowns) ** 2
    return _OVERHEAD + entries * _FOR_A_POINT[min(level.model.dimension, 3)]


@dataclass
class Effort:
    """The Gauss-Newton steps of a run, and the iterations of its latest Krylov solves."""

    newton_steps: int = 0
    krylov_iterations: deque[int] = field(default_factory=lambda: deque(maxlen=_REPORTED_SOLVES))


class Stages:
    """Solves each stage by exactly so many Gauss-Newton ``steps``, or else to an accuracy.

    If the equations read the value of an unknown that floats, each iterate is ``centred``.
    """

    def __init__(
        self,
        level: Level,
        method: SparseMethod,
        steps: int | None,
        effort: Effort,
        balance: Balance | None = None,
        centred: Callable[[State], State] | None = None,
    ) -> None:
        self.level = level
        self.method = method
        self._steps = steps
        self._effort = effort
        self._balance = balance
        self._centred = centred
        self.residuals = Residuals(level)
        self.has_pressures = not determined(level.model).all()
        self._renewal = _RENEWAL[min(level.model.dimension, 3)]
        self._stage: tuple[float, float, Floats] = (0.0, 0.0, np.empty(0))
        self._rate = math.inf  # That of the linearisation, as are the next two.
        self._contraction = 1.0
        self._wasted = 0  # Iterations.
        self._tolerance = 0.0
        self._weights = np.zeros(level.layout.size)

    def aim_at(self, tolerance: float, scales: Floats) -> None:
        """Leave an RMS error of this share of each unknown's scale, or of a stage's whole move."""
        self._tolerance = tolerance
        self._weights = self.level.layout.of_values(np.sqrt(self.level.shares) / scales)

    def _norm(self, entries: Floats) -> float:
        weighted = entries * self._weights
        comm = self.level.comm
        return math.sqrt(
            comm.allreduce(weighted @ weighted) if comm.size > 1 else weighted @ weighted
        )

    def system(self, time: float, rate: float, pasts: Floats) -> Discretisation:
        """Return the equations in which each slope is ``rate`` times the distance from its past.

        A step on them replaces the linearisation.
        """
        self._rate = math.inf
        system = Discretisation(self.level.at_stage(time, rate, pasts), self.method)
        if self._balance is None:
            return system
        self._balance.begin_stage(time, rate, pasts)
        return replace(system, amended=self._balance)

    def _renew(self, state: State) -> None:
        linearisation = self.system(*self._stage).linearise(state)
        if not linearisation.is_finite(self.level.comm):
            raise NewtonFailure("the equations are not finite")
        if self.has_pressures:
            self.method.use(for_the_stage(self.level, self.method.priors, linearisation.tangents))
        self.method.freeze(linearisation)
        self._rate = self._stage[1]
        self._contraction = 1.0
        self._wasted = 0

    def _iterated(self, state: State, least: bool = False) -> State:
        gaps = 0.0 if self._balance is None else self._balance.gaps(state)
        residuals = self.residuals(state)
        reached, iterations = self.method.chord(state, residuals, gaps, _REDUCTION, least)
        self._effort.newton_steps += 1
        self._effort.krylov_iterations += iterations
        return self._centred(reached) if self._centred else reached

    def _trusted_contraction(self, mismatch: float) -> float:
        """Return that of a stage's first iteration, which only earlier stages can tell."""
        if self._centred:
            return 1.0
        if not self.residuals.has_steady_slopes or mismatch > _SAME_RATE:
            self._contraction = max(self._contraction**_AGEING, _BEST_UNSEEN, mismatch)
        return self._contraction

    def _is_too_slow(self, contraction: float, excess: float) -> bool:
        """Tell whether a new linearisation would cost less than the iterations still to come."""
        if not contraction < _SLOWEST:
            return True
        return math.log(excess) > -math.log(contraction) * self._renewal / 2

    def _converged(self, state: State, mismatch: float) -> State:
        renews = mismatch > NEAR_RATE or self._wasted > self._renewal
        renewals = 0
        least = False
        previous = allowed = 0.0
        for number in range(1, _MOST_ITERATIONS):
            if renews:
                self._renew(state)
                # Each linearisation has its own state of least norm, and at a front they would go
                # round for ever.
                least = renewals > 0
            reached = self._iterated(state, least)
            change = self._norm(reached.entries - state.entries)
            allowed = allowed or self._tolerance * max(1.0, change)
            self._wasted += number > _USUAL_ITERATIONS
            if renews:
                contraction = 1.0
            elif number == 1:
                contraction = self._trusted_contraction(mismatch)
            else:
                contraction = change / previous
                self._contraction = min(contraction, 1.0)
            left = change * min(2 * contraction, 1.0)
            if left <= allowed:
                return reached

            renewals += renews
            is_judged = not renews and (number > 1 or not math.isfinite(change))
            renews = is_judged and self._is_too_slow(contraction, left / allowed)
            if renews and change < _ROUNDING_STEP * self._norm(reached.entries):
                return reached
            if renews and renewals == _MOST_RENEWALS:
                break
            if not renews or (contraction < 1 and math.isfinite(change)):
                state = reached
            previous = change
        raise NewtonFailure("Gauss-Newton did not converge")

    def _counted(self, state: State, mismatch: float, steps: int) -> State:
        """Take so many steps. A linearisation is kept only while it is seen to do as well."""
        previous = 0.0
        for _ in range(steps):
            if mismatch > _SAME_RATE or not self._contraction < _AS_GOOD:
                self._renew(state)
                mismatch = 0.0
                self._contraction = 0.0 if steps > 1 else 1.0
            reached = self._iterated(state)
            change = self._norm(reached.entries - state.entries)
            if previous:
                self._contraction = change / previous
            state, previous = reached, change
        return state

    def moved_by(self, state: State, change: Floats) -> State:
        """Return about what the last stage's ``state`` would be after a ``change`` of its pasts."""
        time, rate, pasts = self._stage
        with np.errstate(all="ignore"):
            self._begin(time, rate, pasts + change)
            return self._iterated(state, least=True)

    def responses(self, state: State, residuals: Floats) -> Floats:
        """Do as ``SparseMethod.responses`` does, with the slopes at the last stage's ``state``."""
        is_same = abs(1 - self._stage[1] / self._rate) <= _SAME_RATE
        if not (is_same and self.residuals.has_steady_slopes):
            self.method.refresh()
            self._renew(state)
        return self.method.responses(residuals)

    def _begin(self, time: float, rate: float, pasts: Floats) -> None:
        self._stage = (time, rate, pasts)
        self.residuals.begin_stage(time, rate, pasts)
        if self._balance is not None:
            self._balance.begin_stage(time, rate, pasts)

    def solve(self, start: State, time: float, rate: float, pasts: Floats) -> State:
        """Solve a stage. Raises NewtonFailure if the time step is too long for that."""
        try:
            with np.errstate(all="ignore"):
                self._begin(time, rate, pasts)
                mismatch = abs(1 - rate / self._rate)
                if self._steps:
                    return self._counted(start, mismatch, self._steps)
                return self._converged(start, mismatch)
        except (Singular, NewtonFailure) as error:
            self._rate = math.inf
            raise NewtonFailure(str(error)) from None
