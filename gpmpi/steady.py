"""A run with no time steps, from its equations at the points to its result. All is collective."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError, GpmpiError, InputError, carrying
from gpmpi.progress import Progress
from gpmpi.refinement.cycles import Reached, Refinement
from gpmpi.refinement.goal import Goal
from gpmpi.refinement.growth import grown
from gpmpi.refinement.placement import graded_once
from gpmpi.refinement.verdict import comparisons, outputs_of, outputs_share, shortfall
from gpmpi.results.claims import Claim
from gpmpi.results.outputs import Output
from gpmpi.results.snapshot import Comparison, Snapshot
from gpmpi.results.solution import Solution
from gpmpi.results.storage import write
from gpmpi.solver.extrapolation import whole_error
from gpmpi.solver.forward import Climb, checked
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import Findings, note_corners, summarise, with_outputs
from gpmpi.solver.solved import Refined
from gpmpi.timing import Stopwatch

# Of the solution. Steps that leave less to go than this, or than half the estimate, were enough.
_CONVERGED = 1e-6


def _findings(solved: Refined, estimate: Floats) -> Findings:
    """Give each equation the worst imbalance of its components."""
    imbalance: dict[str, float] = {}
    for row, missed in solved.imbalance.items():
        label = solved.level.model.equations[row].label
        imbalance[label] = max(missed, imbalance.get(label, 0.0))
    return Findings.of(solved, estimate, imbalance=imbalance)


@dataclass
class SteadyRun:
    """Call it for the solution, which it writes under the ``claim``, if there is one.

    It starts on the points of ``level``. A solution is put aside, as a partial result, if it misses
    its goal, and before any further solve that could fail or be killed.
    """

    level: Level
    plan: Plan
    progress: Progress
    stopwatch: Stopwatch
    claim: Claim | None
    extra: dict[str, Any]  # More for the summary.
    _aside: Solution | None = None
    _written: bool = False
    _watched: tuple[Climb, dict[str, Output]] | None = None  # The last outputs that were measured.

    def _solution(
        self,
        level: Level,
        found: Findings,
        coarser: list[Comparison],
        outputs: dict[str, Output] | None = None,
    ) -> Solution:
        snapshot = Snapshot(level.cloud, found.fields)
        summary = summarise(level.model, snapshot, found, self.stopwatch) | self.extra
        solution = Solution(level.comm, level.model, [snapshot], summary, coarser)
        with_outputs(solution, self.progress, outputs)
        summary["seconds"] = self.stopwatch.slowest(level.comm)
        return solution

    def _put_aside(
        self, level: Level, found: Findings, coarser: list[Comparison], unfinished: str
    ) -> None:
        found = found._replace(extra=found.extra | {"unfinished": unfinished})
        self._aside = self._solution(level, found, coarser)
        if self.claim is not None:
            try:
                write(self._aside, self.claim, self.claim.partial)
                self._written = True
            except InputError as error:
                self.progress.note(f"going on without a spare copy of the solution. {error}")

    def _before_checking(self, solved: Refined) -> None:
        if solved.moved is None:  # Until it is checked, it may be wrong by its own size.
            estimate = solved.level.norms(solved.state)
        else:
            estimate = np.maximum(solved.moved, solved.outcome.remaining)
        found = _findings(solved, estimate)
        self._put_aside(solved.level, found, [], "it has not passed its error check")

    def _watch(self, climbed: Climb) -> float:
        outputs = outputs_of(climbed)
        self._watched = (climbed, outputs)
        return outputs_share(outputs)

    def _reached(self, goal: Goal) -> Reached:
        if goal.placed:
            return Refinement(self.level, self.plan, goal, self.progress, self._watch)()
        return grown(self.level, self.plan, goal, self.progress)

    def _refuse_shortfall(self, reached: Reached, goal: Goal) -> None:
        fine, _, error = reached.climbed
        if error is None:
            return
        estimate = whole_error(fine, error)
        if message := shortfall(reached, estimate, goal):
            coarser = comparisons(reached.climbed)
            self._put_aside(
                fine.level, _findings(fine, estimate), coarser, "it missed its tolerance"
            )
            raise ConvergenceError(message)

    def _forward(self) -> Solution:
        goal = Goal.of(self.level.model, self.plan)
        reached = self._reached(goal)
        plan = reached.plan
        self._refuse_shortfall(reached, goal)
        climbed: Climb = reached.climbed
        if not climbed.fine.level.is_refined or goal.count or climbed.error is None:
            climbed = checked(climbed, plan, self.progress, self._before_checking)
        solved, _, error = climbed
        assert error is not None
        estimate = whole_error(solved, error)
        note_corners(solved, self.progress)
        found = _findings(solved, estimate)
        coarser = comparisons(climbed)
        if plan.settings.steps:
            left = solved.relative(solved.outcome.remaining)
            found.extra["converged"] = left <= max(_CONVERGED, solved.relative(estimate) / 2)
        if plan.settings.samples:
            from gpmpi.inference.error_bars import with_error_bars

            self._put_aside(solved.level, found, coarser, "its samples were not drawn")
            found = found._replace(fields=with_error_bars(solved, estimate, plan, self.progress))
        watched, outputs = self._watched or (None, None)
        return self._solution(solved.level, found, coarser, outputs if watched is climbed else None)

    def _inverse(self) -> Solution:
        from gpmpi.inference.joint.fit import JointFit

        level = graded_once(self.level, self.plan)
        return self._solution(level, JointFit(level, self.plan, self.progress)(), [])

    def __call__(self) -> Solution:
        try:
            solution = self._inverse() if self.level.model.observations else self._forward()
        except BaseException as error:
            if isinstance(error, GpmpiError):
                error.solution = self._aside
            if self.claim is not None and self._written:
                error.add_note(f"The solution as it stands is in {self.claim.partial}.")
            raise
        if self.claim is not None:
            with carrying(solution):
                write(solution, self.claim, self.claim.path)
            if self._written and self.level.comm.rank == 0:
                self.claim.partial.unlink(missing_ok=True)
        return solution
