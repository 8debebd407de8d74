"""A fit whose equations determine the solution, once the constants and sought fields are given.

Only those are searched for, on a surrogate. The forward solver then solves at the best of them, and
what the surrogate missed is added to its readings, until that no longer moves the fit. So the
points are paid for only by a few forward solves. All is collective.
"""

from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.inference.diagnostics import UNEXPLAINED
from gpmpi.inference.reduced.descent import Descent, best_decades
from gpmpi.inference.reduced.identifiability import refuse_ratios
from gpmpi.inference.reduced.posterior import Fitted
from gpmpi.inference.reduced.replay import Replay
from gpmpi.inference.reduced.search import Search
from gpmpi.inference.reduced.sensors import Sensors
from gpmpi.inference.reduced.sought import Sought
from gpmpi.inference.reduced.suitability import Irreducible, check_reducible
from gpmpi.inference.reduced.surrogate import FEWEST_POINTS, Steady, Surrogate
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, together
from gpmpi.progress import QUIET, Progress
from gpmpi.results.quantities import on_every_rank
from gpmpi.results.solution import Solution
from gpmpi.solver.plan import Plan
from gpmpi.timing import phase, timed

# By dimension, each of these.
_MOST_MODES = {1: 200, 2: 1600, 3: 800}  # Of all the fields. Their algebra is dense.
_MOST_IN_TIME = {1: 100, 2: 400, 3: 240}  # Each costs a solve at every stage.
_TOLERANCE = {1: 1e-4, 2: 3e-4, 3: 1e-3}  # Of a stepped surrogate.

_FOR_A_MODE = 5  # Points, so that the shortest wave has five or more.
_MOST_SLOPES = 100_000_000  # Readings times modes.
_FINEST = 0.3  # Of the modes: those that show whether more are needed,
_INFORMED = 0.3  # if the readings take away this share of their variance.
_WITHIN_SIGHT = 300.0  # What may remain of a search, for its misses to call for modes.
_ROUGHLY = 1.0  # What may remain of a search, for it to be near its end.
_CLOSE_ENOUGH = 0.1  # Likewise, for one that creeps.
_FAR = 3.0  # The factor in a constant after which a stepped surrogate is made anew,
_MOVED = 0.5  # and likewise the change of the readings, as a share of their spread.
_POOR = 0.02  # Of that spread: a defect at which the surrogate's slopes are in doubt.
_MOST_REFINEMENTS = 2
_CROWDED = 5000  # Points. With more, better slopes cost more than a further forward solve.
_MORE_POINTS = 2.5  # For each refinement,
_TIGHTER = 0.1  # and likewise for the tolerance.
_MOST_SOLVES = 5
_MORE_STEPS = 2  # Times solver.max_steps.


class ReducedFit:
    """Call it for the fit. ``forward`` solves a problem that has no observations.

    It raises Irreducible if a steady problem needs the joint fit after all.
    """

    def __init__(
        self,
        comm: Comm,
        model: Model,
        plan: Plan,
        progress: Progress,
        forward: Callable[[Problem, Progress], Solution],
    ) -> None:
        self._comm = comm
        self._model = model
        self._plan = plan
        self._progress = progress
        self._forward = forward
        self._dimension = min(model.dimension, 3)
        with together(comm):
            self._sought = Sought(model, plan)
            check_reducible(self._sought, plan)
        self._search = Search(comm, self._sought, plan)
        self._surrogate: Surrogate | None = None
        self._refinements = 0
        in_all = (_MOST_IN_TIME if model.evolution else _MOST_MODES)[self._dimension]
        in_all = min(in_all, _MOST_SLOPES // len(self._search.targets.values))
        self._most_modes = in_all // max(len(self._sought.fields), 1)

    def close(self) -> None:
        if self._surrogate is not None:
            self._surrogate.close()
        self._surrogate = None

    def _made(self) -> Surrogate:
        sought = self._sought
        count = max(FEWEST_POINTS[self._dimension], _FOR_A_MODE * sought.modes)
        count = round(count * _MORE_POINTS**self._refinements)
        if self._model.evolution is None:
            return Steady(sought.forward, count, self._plan.guess)
        tolerance = _TOLERANCE[self._dimension] * _TIGHTER**self._refinements
        return Replay(sought.forward, count if sought.fields else None, tolerance)

    def _renew_surrogate(self) -> None:
        self.close()
        with phase("surrogate"), timed(), together(self._comm):
            self._surrogate = surrogate = self._made()
        modes = f", with {self._sought.modes:,} modes" if self._sought.fields else ""
        self._progress.say(f"Fitting on {surrogate.points:,} points{modes}")
        self._search.use(Sensors(surrogate, self._model.observations))
        self._descent = Descent(self._search)
        self._made_for = (self._sought.vector, self._search.readings)

    def _has_outlived_its_steps(self) -> bool:
        """Tell whether the solution is no longer like the one that a stepped surrogate followed."""
        if self._model.evolution is None:
            return False
        search = self._search
        vector, readings = self._made_for
        own = self._sought.coefficients
        ratios = vector[own] / self._sought.vector[own]
        has_moved = search.targets.share_of_the_spread(search.readings - readings) > _MOVED
        return has_moved or not ((ratios > 1 / _FAR) & (ratios < _FAR)).all()

    def _needs_more_modes(self) -> bool:
        sought = self._sought
        posterior = self._search.posterior
        for name, field in sought.fields.items():
            end = sought.block(name).stop
            finest = slice(end - int(_FINEST * sought.modes), end)
            weights = posterior.belief.variances[finest]
            informed = np.average(posterior.informed[finest], weights=weights)
            if informed > _INFORMED / field.cosines.excess:
                return True
        return False

    def _adapted(self) -> bool:
        """Make a surrogate that suits the search better, if one is needed, and tell whether."""
        sought = self._sought
        remaining = self._search.remaining
        has_room = sought.modes < self._most_modes
        if has_room and remaining < _WITHIN_SIGHT and self._needs_more_modes():
            sought.resize(min(2 * sought.modes, self._most_modes))
        elif not (remaining < _ROUGHLY and self._has_outlived_its_steps()):
            return False
        self._renew_surrogate()
        return True

    def _stepped(self) -> bool:
        search = self._search
        steps = search.steps
        goes_on = self._descent.step()
        if search.steps > steps:
            misses = ", ".join(f"{each:.4g}" for each in search.targets.rms(search.misses))
            self._progress.say(f"  step {search.steps}: the readings are missed by {misses}")
        return goes_on

    def _converge(self, adapts: bool) -> None:
        """Search until the fit settles, or no step gains. Raises ConvergenceError if it creeps."""
        search = self._search
        self._descent = Descent(search)
        last_step = search.steps + _MORE_STEPS * self._plan.settings.max_steps
        while True:
            search.weigh()
            if search.remaining < _ROUGHLY:
                refuse_ratios(search)
            if self._descent.is_creeping or search.steps >= last_step:
                if search.remaining > _CLOSE_ENOUGH:
                    raise search.unsettled()
                return
            if not (adapts and self._adapted()) and (search.is_settled or not self._stepped()):
                return

    def _from_elsewhere(self, guesses: Floats) -> None:
        """Search again from decades away from the ``guesses``, and keep the better fit."""
        sought = self._sought
        search = self._search
        found = sought.vector
        missed = search.targets.share_of_the_spread(search.misses)
        self._progress.say("The fit is poor; trying other guesses")
        sought.vector = np.pad(guesses, (0, sought.size - len(guesses)))
        with suppress(ConvergenceError):
            self._renew_surrogate()
            if (vector := best_decades(search)) is not None:
                sought.vector = vector
                self._renew_surrogate()
                self._converge(adapts=False)
                if search.targets.share_of_the_spread(search.misses) < missed:
                    return
        sought.vector = found
        self._renew_surrogate()

    def _begin(self) -> None:
        try:
            self._renew_surrogate()
        except ConvergenceError as error:
            if self._model.evolution is None:
                raise Irreducible from None
            raise ConvergenceError(
                f"The fit cannot start, as the problem fails with the guesses: "
                f"{str(error).rstrip('.')}. Give closer ones in [parameters] and [guess]."
            ) from None

    def _search_by_the_surrogate(self) -> None:
        search = self._search
        guesses = self._sought.vector[: len(self._sought.constants)]
        self._begin()
        self._converge(adapts=True)
        if self._sought.coefficients and search.targets.are_far(search.misses):
            self._from_elsewhere(guesses)
            self._converge(adapts=True)
        is_stated = [not each.is_learnt for each in self._model.observations]
        is_unexplained = (search.posterior.belief.noise[is_stated] > UNEXPLAINED).any()
        is_full = self._sought.modes >= self._most_modes and self._needs_more_modes()
        if is_unexplained and is_full and self._model.evolution is None:
            raise Irreducible

    def _solved(self) -> tuple[Solution, Floats]:
        """Return the forward solution, and its readings."""
        self._progress.say("Solving the forward problem")
        # Notes on conditions that the user did not write would only puzzle.
        notes = QUIET if self._sought.edges else self._progress.notes_only()
        try:
            solution = self._forward(self._sought.forward, notes)
        except ConvergenceError as error:
            raise ConvergenceError(f"The problem fails with the fitted values. {error}") from None
        observations = self._model.observations
        parts = [on_every_rank(solution, each.of, each.coordinates) for each in observations]
        return solution, np.concatenate(parts)

    def _corrected(self) -> tuple[Solution, Floats]:
        """Solve the forward problem. Return that, and what its error may do to the readings."""
        search = self._search
        with phase("forward"):
            solution, accurate = self._solved()
        is_poor = search.targets.share_of_the_spread(accurate - search.readings) > _POOR
        has_room = search.sensors.surrogate.points < _CROWDED
        if is_poor and has_room and self._refinements < _MOST_REFINEMENTS:
            self._refinements += 1
            self._renew_surrogate()
        estimate = np.array(list(solution.summary["error_estimate"].values()))
        with phase("surrogate"), together(self._comm):
            errors = search.sensors.errors(estimate)
        search.correct(accurate, np.linalg.norm(errors, axis=1))
        search.weigh()
        return solution, errors

    def __call__(self) -> Fitted:
        search = self._search
        with closing(self):
            self._search_by_the_surrogate()
            for solves_left in reversed(range(_MOST_SOLVES)):
                solution, errors = self._corrected()
                steps = search.steps
                if solves_left and not search.is_settled:
                    self._converge(adapts=False)
                if search.steps == steps:
                    break
            return Fitted.of(search, solution, errors, self._progress)
