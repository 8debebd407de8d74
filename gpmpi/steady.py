"""A run with no time steps, from its equations at the points to its result. All is collective."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import GpmpiError, InputError, carrying
from gpmpi.progress import Progress
from gpmpi.results.claims import Claim
from gpmpi.results.solution import Snapshot, Solution
from gpmpi.results.storage import write
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.discretise import note_corners
from gpmpi.solver.levels import Solved, solve_steady
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import Findings, summarise

_CONVERGED = 1e-6  # Of the solution: steps that leave less to go, or less than half the estimate, were enough.


def _findings(solved: Solved, estimate: Floats, **extra: Any) -> Findings:
    return Findings(
        solved.fields,
        estimate,
        solved.iterate.steps,
        solved.krylov_iterations,
        solved.nonzeros,
        extra,
    )


@dataclass
class SteadyRun:
    """A solution is put aside, as a partial result, before any further solve that could fail or be killed."""

    level: Collocation
    plan: Plan
    progress: Progress
    claim: Claim | None
    began: float
    extra: dict[str, Any]  # More for the summary.
    _aside: Solution | None = None
    _written: bool = False

    def _solution(self, found: Findings) -> Solution:
        model = self.level.model
        self.progress.seconds["solve"] = time.perf_counter() - self.began
        snapshot = Snapshot(self.level.cloud, found.fields)
        summary = summarise(model, snapshot, found, self.progress) | self.extra
        return Solution(self.level.comm, model, [snapshot], summary)

    def _put_aside(self, found: Findings) -> None:
        self._aside = self._solution(found)
        if self.claim is not None:
            try:
                write(self._aside, self.claim, self.claim.partial)
                self._written = True
            except InputError as error:
                self.progress.note(f"going on without a spare copy of the solution. {error}")

    def _before_checking(self, solved: Solved) -> None:
        # Until it is checked, the solution may be wrong by as much as its own size.
        size = self.level.norms(solved.iterate.z)
        estimate = (
            size if solved.moved is None else np.maximum(solved.moved, solved.iterate.remaining)
        )
        self._put_aside(_findings(solved, estimate, unfinished="it has not passed its error check"))

    def _forward(self) -> Findings:
        solved, estimate = solve_steady(self.level, self.plan, self.progress, self._before_checking)
        note_corners(solved, self.progress)
        found = _findings(solved, estimate)
        if self.plan.settings.steps:
            left = solved.relative(solved.iterate.remaining)
            found.extra["converged"] = left <= max(_CONVERGED, solved.relative(estimate) / 2)
        if self.plan.settings.samples:
            from gpmpi.inference.solve import with_error_bars

            self._put_aside(
                found._replace(extra=found.extra | {"unfinished": "its samples were not drawn"})
            )
            found = found._replace(
                fields=with_error_bars(solved, estimate, self.plan, self.progress)
            )
        return found

    def _inverse(self) -> Findings:
        from gpmpi.inference.solve import infer

        return infer(self.level, self.plan, self.progress)

    def __call__(self) -> Solution:
        try:
            solution = self._solution(
                self._inverse() if self.level.model.observations else self._forward()
            )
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
