"""Reaching a solution on one level: by the cheapest means first. All is collective."""

from contextlib import suppress
from typing import NamedTuple

from gpmpi.errors import ConvergenceError
from gpmpi.gp.layout import State
from gpmpi.progress import Progress
from gpmpi.results.solution import Solution
from gpmpi.solver.continuation import by_continuation, by_pseudo_time
from gpmpi.solver.failures import BadStart, NewtonFailure
from gpmpi.solver.globalisers import line_search, whole_steps
from gpmpi.solver.newton import Discretisation, Outcome, gauss_newton
from gpmpi.solver.start import at_rest, other_starts, usual_start
from gpmpi.solver.stopping import Converged, FixedSteps

_FURTHER = 1.02  # More points that get no further than this along the way were not what lacked.
_TELLING = 0.01  # A shorter way says that the start is degenerate, and not where solutions end.

type Rule = Converged | FixedSteps


class Failure(NamedTuple):
    start: State
    error: ConvergenceError


class Approach:
    """Tries starts in turn, and if it ``persists`` goes on by continuation and in pseudo-time.

    One serves all the levels of a solve, so that it can give up once more points do not help.
    """

    def __init__(self, guess: Solution | None, progress: Progress, persists: bool = False) -> None:
        self._guess = guess
        self._progress = progress
        self._persists = persists
        self._dead_ends: list[float] = []  # Where continuation stopped on each level that failed.

    def _iterate(self, system: Discretisation, start: State, rule: Rule) -> Outcome:
        globaliser = whole_steps if isinstance(rule, FixedSteps) else line_search
        return gauss_newton(system, start, globaliser, rule, self._progress)

    def _from_others(
        self, system: Discretisation, rule: Rule, failures: list[Failure]
    ) -> Outcome | None:
        """Try the starts for equations that degenerate at the usual one, and add their failures."""
        for name, start in other_starts(system.level, self._guess):
            try:
                outcome = self._iterate(system, start, rule)
            except ConvergenceError as error:
                failures.append(Failure(start, error))
                continue
            self._progress.note(
                f"the equations degenerate at the usual start, so {name} was used; [guess] sets "
                "another"
            )
            return outcome
        return None

    def _is_hopeless(self) -> bool:
        ends = self._dead_ends
        return len(ends) > 1 and ends[-1] <= _FURTHER * ends[-2]

    def finished(self, system: Discretisation, close: State | None, rule: Rule) -> Outcome | None:
        """Return the solution that plain Gauss-Newton reaches from a ``close`` state, if any."""
        if close is not None:
            with suppress(NewtonFailure):
                return self._iterate(system, close, rule)
        return None

    def _slowly(self, system: Discretisation, start: State, rule: Rule) -> Outcome | None:
        progress = self._progress
        progress.say("  Gauss-Newton failed from its start; going on by continuation")
        way = by_continuation(system, at_rest(system.level, self._guess), progress)
        if way.share == 0:  # The equations degenerate at rest.
            way = by_continuation(system, start, progress)
        outcome = self.finished(system, way.state if way.share == 1 else None, rule)
        if outcome is None and way.share == 0:
            outcome = self._from_others(system, rule, [])
        if outcome is None:
            progress.say("  continuation failed; going on in pseudo-time")
            outcome = self.finished(system, by_pseudo_time(system, start, progress), rule)
        if outcome is None:
            self._dead_ends.append(way.share)
        return outcome

    def _given_up(self, error: ConvergenceError) -> NewtonFailure:
        share = self._dead_ends[-1]
        if share < _TELLING:
            return NewtonFailure(f"{error} Continuation and pseudo-time failed too.")
        return NewtonFailure(
            f"{error} Continuation got {100 * share:.3g} % of the way from the start, and "
            "pseudo-time found no steady state."
        )

    def __call__(self, system: Discretisation, near: State | None, rule: Rule) -> Outcome:
        """Return a solution, given a state that should be ``near`` it, if there is one.

        Raises ConvergenceError if none is found.
        """
        iterates_freely = isinstance(rule, Converged)
        # A coarser level may have lost the branch that an earlier result is on.
        near_first = self._guess is None and iterates_freely
        outcome = self.finished(system, near, rule) if near_first else None
        if outcome is not None:
            return outcome
        if near_first and near is not None:
            self._progress.say("  the coarser solution was a poor start; starting afresh")
        start = usual_start(system.level, self._guess)
        try:
            return self._iterate(system, start, rule)
        except NewtonFailure as error:
            failures = [Failure(start, error)]
        if isinstance(failures[0].error, BadStart):
            outcome = self._from_others(system, rule, failures)
            if outcome is not None:
                return outcome

        sound = [each for each in failures if not isinstance(each.error, BadStart)]
        start, cause = (sound or failures)[0]
        if not (self._persists and iterates_freely and sound) or system.level.is_linear:
            raise cause
        outcome = None if self._is_hopeless() else self._slowly(system, start, rule)
        if outcome is None:
            raise self._given_up(cause)
        return outcome
