"""From a problem to its solution."""

import math
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from threadpoolctl import threadpool_limits

from gpmpi.errors import InputError
from gpmpi.geometry.samples import Samples
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm
from gpmpi.parallel.launch import world
from gpmpi.progress import Progress
from gpmpi.results.claims import Claim, claimed
from gpmpi.results.solution import Solution
from gpmpi.results.storage import check_target
from gpmpi.solver.discretise import discretise, prepare
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import exact_values
from gpmpi.steady import SteadyRun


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
    return Plan.of(comm, model, model.problem.kernel.filled(learnt.values)), {
        "learning": learnt.summary
    }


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
    if out is None and (resume or until < math.inf):
        raise InputError("A run can pause and resume only with a result file. Give out.")
    problem = problem.updated(**tables) if tables else problem
    with nullcontext() if out is None else claimed(comm, out) as claim:
        if claim is not None:
            check_target(comm, claim.path)
        return _solve(comm, problem, claim, resume, until, interrupted)


def _solve(
    comm: Comm,
    problem: Problem,
    claim: Claim | None,
    resume: bool,
    until: float,
    interrupted: Callable[[], bool],
) -> Solution:
    progress = Progress(comm.rank)
    with progress.phase("setup"):
        model, plan, samples = prepare(comm, problem)
        exact_values(comm, model, samples.coordinates[:100_000])
    count, began = comm.allreduce(len(samples.parts)), time.perf_counter()
    progress.say(
        f"{count:,} points on {comm.size} rank{'s' * (comm.size > 1)}; method: {plan.describe(count)}"
    )
    with threadpool_limits(1 if comm.size > 1 else None):
        plan, extra = _learn_first(comm, model, plan, samples, progress)
        if model.evolution is not None:
            from gpmpi.stepping.checkpoints import Checkpoints
            from gpmpi.stepping.run import Control, Run

            control = Control(
                None if claim is None else Checkpoints(claim), resume, until, interrupted, extra
            )
            return Run(comm, model, plan, progress, control)(samples)
        level = discretise(comm, model, plan, samples, progress)
        del samples
        return SteadyRun(level, plan, progress, claim, began, extra)()
