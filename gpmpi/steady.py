"""A run with no time steps, from its equations at the points to its result. All is collective."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpmpi.errors import GpmpiError, InputError, carrying
from gpmpi.progress import Progress
from gpmpi.results.claims import Claim
from gpmpi.results.solution import Snapshot, Solution
from gpmpi.results.storage import write
from gpmpi.solver.forward import Refined, solve_steady
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import Findings, note_corners, summarise
from gpmpi.timing import Stopwatch

# Of the solution. Steps that leave less to go than this, or than half the estimate, were enough.
_CONVERGED = 1e-6


@dataclass
class SteadyRun:
    """Call it for the solution, which it writes under the ``claim``, if there is one.

    A solution is put aside, as a partial result, before any further solve that could fail or be
    killed.
    """

    level: Level
    plan: Plan
    progress: Progress
    stopwatch: Stopwatch
    claim: Claim | None
    extra: dict[str, Any]  # More for the summary.
    _aside: Solution | None = None
    _written: bool = False

    def _solution(self, found: Findings) -> Solution:
        model = self.level.model
        snapshot = Snapshot(self.level.cloud, found.fields)
        summary = summarise(model, snapshot, found, self.stopwatch) | self.extra
        return Solution(self.level.comm, model, [snapshot], summary)

    def _put_aside(self, found: Findings, unfinished: str) -> None:
        self._aside = self._solution(found._replace(extra=found.extra | {"unfinished": unfinished}))
        if self.claim is not None:
            try:
                write(self._aside, self.claim, self.claim.partial)
                self._written = True
            except InputError as error:
                self.progress.note(f"going on without a spare copy of the solution. {error}")

    def _before_checking(self, solved: Refined) -> None:
        if solved.moved is None:  # Until it is checked, it may be wrong by its own size.
            estimate = self.level.norms(solved.state)
        else:
            estimate = np.maximum(solved.moved, solved.outcome.remaining)
        self._put_aside(Findings.of(solved, estimate), "it has not passed its error check")

    def _forward(self) -> Findings:
        solved, estimate = solve_steady(self.level, self.plan, self.progress, self._before_checking)
        note_corners(solved, self.progress)
        found = Findings.of(solved, estimate)
        if self.plan.settings.steps:
            left = solved.relative(solved.outcome.remaining)
            found.extra["converged"] = left <= max(_CONVERGED, solved.relative(estimate) / 2)
        if self.plan.settings.samples:
            from gpmpi.inference.solve import with_error_bars

            self._put_aside(found, "its samples were not drawn")
            fields = with_error_bars(solved, estimate, self.plan, self.progress)
            found = found._replace(fields=fields)
        return found

    def _inverse(self) -> Findings:
        from gpmpi.inference.solve import infer

        return infer(self.level, self.plan, self.progress)

    def __call__(self) -> Solution:
        try:
            found = self._inverse() if self.level.model.observations else self._forward()
            solution = self._solution(found)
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
