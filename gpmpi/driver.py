"""From a problem to its solution."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

from threadpoolctl import threadpool_limits

from gpmpi.errors import InputError
from gpmpi.geometry.samples import Samples
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm
from gpmpi.parallel.launch import world
from gpmpi.progress import Progress
from gpmpi.results.solution import Snapshot, Solution
from gpmpi.results.storage import check_target, save
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.discretise import discretise, note_corners, prepare
from gpmpi.solver.levels import solve_steady
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import Findings, exact_values, summarise


def _learn_first(
    comm: Comm, model: Model, plan: Plan, samples: Samples, progress: Progress
) -> tuple[Plan, dict[str, Any]]:
    """Return the plan with the keys that say "learn" filled in, and more for the summary."""
    if not model.problem.kernel.unlearnt:
        return plan, {}
    from gpmpi.learning.api import choose
    from gpmpi.learning.equations import Equations, open_paths

    if not open_paths(model, fitting=True):
        return plan, {}
    with progress.phase("learning"):
        subject = Equations(comm, model, plan, samples, model.problem.learning.points, fitting=True)
        learnt = choose(comm, subject, progress)
    return Plan.of(comm, model, model.problem.kernel.filled(learnt.values)), {"learning": learnt.summary}


def _solve_at_once(level: Collocation, plan: Plan, progress: Progress) -> Findings:
    if level.model.observations:
        from gpmpi.inference.solve import infer

        return infer(level, plan, progress)
    solved, estimate = solve_steady(level, plan, progress)
    note_corners(solved, progress)
    fields = solved.fields
    if plan.settings.samples:
        from gpmpi.inference.solve import with_error_bars

        fields = with_error_bars(solved, estimate, plan, progress)
    return Findings(fields, estimate, solved.iterate.steps, solved.krylov_iterations, solved.nonzeros, {})


def solve(
    problem: Problem,
    comm: Comm | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    until: float = math.inf,
    interrupted: Callable[[], bool] = bool,
    **tables: Any,
) -> Solution:
    """Solve ``problem`` on all ranks of ``comm`` (by default the world). Collective.

    ``tables`` replace keys of the problem, as in ``points=10_000`` or ``solver={"rho": 4}``. The result is
    also written to ``out``, if given. A time-dependent run then keeps checkpoints beside it, goes on from
    them with ``resume``, and raises Paused once it is past ``until`` or ``interrupted()`` is true on some
    rank. Raises InputError or ConvergenceError, on every rank.
    """
    comm = world(comm)
    progress = Progress(comm.rank)
    if out is not None:
        check_target(comm, out)
    elif resume or until < math.inf:
        raise InputError("A run can pause and resume only with a result file. Give out.")
    with progress.phase("setup"):
        model, plan, samples = prepare(comm, problem.updated(**tables) if tables else problem)
        exact_values(comm, model, samples.coordinates[:100_000])
    count, began = comm.allreduce(len(samples.parts)), time.perf_counter()
    progress.say(f"{count:,} points on {comm.size} rank{'s' * (comm.size > 1)}; method: {plan.describe(count)}")
    with threadpool_limits(1 if comm.size > 1 else None):
        plan, extra = _learn_first(comm, model, plan, samples, progress)
        if model.evolution is not None:
            from gpmpi.stepping.checkpoints import Checkpoints
            from gpmpi.stepping.run import Control, Run

            control = Control(None if out is None else Checkpoints(comm, out), resume, until, interrupted, extra)
            return Run(comm, model, plan, progress, control)(samples)
        level = discretise(comm, model, plan, samples, progress)
        del samples
        found = _solve_at_once(level, plan, progress)
    progress.seconds["solve"] = time.perf_counter() - began
    snapshot = Snapshot(level.cloud, found.fields)
    solution = Solution(comm, model, [snapshot], summarise(model, snapshot, found, progress) | extra)
    if out is not None:
        save(solution, out)
    return solution
