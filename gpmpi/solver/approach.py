"""Reaching a solution on one level: by the cheapest means first. All is collective."""

from contextlib import suppress

from gpmpi.errors import ConvergenceError
from gpmpi.gp.layout import State
from gpmpi.progress import Progress
from gpmpi.results.solution import Solution
from gpmpi.solver.continuation import by_continuation, by_pseudo_time
from gpmpi.solver.failures import BadStart, NewtonFailure
from gpmpi.solver.globalisers import line_search, whole_steps
from gpmpi.solver.newton import Discretisation, Outcome, gauss_newton
from gpmpi.solver.start import Start, at_rest, other_starts, usual_start
from gpmpi.solver.stopping import Converged, FixedSteps

_SAME_FOLD = 0.02  # Of the way. Levels that agree so well on where it ends resolve the problem.

type Rule = Converged | FixedSteps


class Approach:
    """Tries starts in turn, and if it ``persists`` goes on by continuation and in pseudo-time.

    One serves all the levels of a solve, so that it can give up once they fail alike.
    """

    def __init__(self, guess: Solution | None, progress: Progress, persists: bool = False) -> None:
        self._guess = guess
        self._progress = progress
        self._persists = persists
        self._dead_ends: list[float] = []  # Where continuation stopped on each level that failed.

    def _iterate(self, system: Discretisation, start: State, rule: Rule) -> Outcome:
        globaliser = whole_steps if isinstance(rule, FixedSteps) else line_search
        return gauss_newton(system, start, globaliser, rule, self._progress)

    def _from_starts(self, system: Discretisation, rule: Rule, failed: list[State]) -> Outcome:
        """Add to ``failed`` the starts at which the equations were sound."""
        start = Start("", usual_start(system.level, self._guess))
        others = other_starts(system.level, self._guess)
        errors: list[ConvergenceError] = []
        while True:
            try:
                outcome = self._iterate(system, start.state, rule)
                break
            except BadStart as error:
                errors.append(error)
            except ConvergenceError as error:
                errors.append(error)
                failed.append(start.state)
            following = next(others, None) if isinstance(errors[0], BadStart) else None
            if following is None:
                raise next((each for each in errors if not isinstance(each, BadStart)), errors[0])
            start = following
        if start.name:
            self._progress.note(
                f"the equations degenerate at the usual start, so {start.name} was used; "
                "[guess] sets another"
            )
        return outcome

    def _is_hopeless(self) -> bool:
        ends = self._dead_ends
        return len(ends) > 1 and abs(ends[-1] - ends[-2]) < _SAME_FOLD * ends[-1]

    def _slowly(self, system: Discretisation, start: State, rule: Rule) -> Outcome | None:
        progress = self._progress
        progress.say("  Gauss-Newton failed from its start; going on by continuation")
        rest = at_rest(system.level, self._guess)
        way = by_continuation(system, rest, progress)
        if way.share == 0:  # The equations degenerate there.
            way = by_continuation(system, start, progress)
        if way.share == 1:
            with suppress(NewtonFailure):
                return self._iterate(system, way.state, rule)
        progress.say("  continuation failed; going on in pseudo-time")
        steady = by_pseudo_time(system, start, progress)
        if steady is not None:
            with suppress(NewtonFailure):
                return self._iterate(system, steady, rule)
        self._dead_ends.append(way.share)
        return None

    def __call__(self, system: Discretisation, near: State | None, rule: Rule) -> Outcome:
        """Return a solution, given a state that should be ``near`` it, if there is one.

        Raises ConvergenceError if none is found.
        """
        iterates_freely = isinstance(rule, Converged)
        if near is not None and iterates_freely:
            with suppress(NewtonFailure):
                return self._iterate(system, near, rule)
            self._progress.say("  the coarser solution was a poor start; starting afresh")
        failed: list[State] = []
        try:
            return self._from_starts(system, rule, failed)
        except NewtonFailure as error:
            if not (self._persists and iterates_freely and failed) or system.level.is_linear:
                raise
            outcome = None if self._is_hopeless() else self._slowly(system, failed[0], rule)
            if outcome is None:
                raise NewtonFailure(
                    f"{error} Continuation got {100 * self._dead_ends[-1]:.3g} % of the way from "
                    "the start, and pseudo-time found no steady state."
                ) from None
            return outcome
