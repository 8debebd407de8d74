"""From a problem to its solution."""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from gpmpi.errors import InputError, carrying
from gpmpi.geometry.samples import Samples
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, together
from gpmpi.parallel.launch import world
from gpmpi.progress import Progress
from gpmpi.results.claims import Claim, claimed
from gpmpi.results.outputs import check_outputs
from gpmpi.results.solution import Solution
from gpmpi.results.storage import check_target, load, write
from gpmpi.solver.discretise import ordered, prepare
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import exact_values
from gpmpi.solver.start import check_guess
from gpmpi.steady import SteadyRun
from gpmpi.timing import Stopwatch, phase, timed

_CHECKED_POINTS = 100_000  # Enough to find a fault in [exact] before the solve, and not after it.

type Path = str | os.PathLike[str]


def _prepare(
    comm: Comm, problem: Problem, guess: Solution | Path | None
) -> tuple[Model, Plan, Samples]:
    model, plan, samples = prepare(comm, problem)
    exact_values(comm, model, samples.coordinates[:_CHECKED_POINTS])
    with together(comm):
        check_outputs(model, plan.kernels, model.outputs)
    if guess is None:
        return model, plan, samples
    if not isinstance(guess, Solution):
        guess = load(guess, comm)
    with together(comm):
        check_guess(comm, model, guess)
    return model, replace(plan, guess=guess), samples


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
    with phase("learning"), timed():
        points = model.problem.learning.points
        learnt = choose(comm, Equations(comm, model, plan, samples, points, fitting=True), progress)
    filled = Plan.of(comm, model, model.problem.kernel.filled(learnt.values))
    return replace(filled, guess=plan.guess), {"learning": learnt.summary}


class _Asked(NamedTuple):
    """What ``solve`` was asked beside the problem."""

    claim: Claim | None = None
    guess: Solution | Path | None = None
    resume: bool = False
    until: float = math.inf
    interrupted: Callable[[], bool] = bool


def _fitted(
    comm: Comm, model: Model, plan: Plan, progress: Progress, stopwatch: Stopwatch, extra: Any
) -> Solution | None:
    """Return a reduced fit, or None if the problem needs the joint one."""
    from gpmpi.inference.reduced.fit import ReducedFit
    from gpmpi.inference.reduced.result import solution_of
    from gpmpi.inference.reduced.suitability import Irreducible

    def forward(problem: Problem, notes: Progress) -> Solution:
        with timed() as own:
            return _solved(comm, problem, notes, own, _Asked(guess=plan.guess))

    with suppress(Irreducible):
        fitted = ReducedFit(comm, model, plan, progress, forward)()
        return solution_of(fitted, stopwatch, progress, extra)
    count = model.problem.points.even
    plan.memory.check(count, plan.solver_for(count))
    return None


def _solved(
    comm: Comm, problem: Problem, progress: Progress, stopwatch: Stopwatch, asked: _Asked
) -> Solution:
    claim = asked.claim
    if problem.observations and asked.until < math.inf:
        raise InputError("A fit cannot pause, since it runs the problem many times. Remove until.")
    with phase("setup"):
        model, plan, samples = _prepare(comm, problem, asked.guess)
    stopwatch.begin_solve()
    count = comm.allreduce(len(samples.parts))
    ranks = "1 rank" if comm.size == 1 else f"{comm.size} ranks"
    method = "" if model.observations else f"; method: {plan.describe(count)}"
    progress.say(f"{count:,} points on {ranks}{method}")
    for note in sorted(model.interfaces.notes):
        progress.note(note)
    plan, extra = _learn_first(comm, model, plan, samples, progress)
    if model.observations and (fit := _fitted(comm, model, plan, progress, stopwatch, extra)):
        if claim is not None:
            with carrying(fit):
                write(fit, claim, claim.path)
        return fit
    if model.evolution is not None:
        from gpmpi.stepping.checkpoints import Checkpoints
        from gpmpi.stepping.run import Control, Run

        checkpoints = None if claim is None else Checkpoints(claim)
        control = Control(checkpoints, asked.resume, asked.until, asked.interrupted, extra)
        return Run(comm, model, plan, progress, stopwatch, control)(samples)
    level = ordered(comm, model, plan, samples)
    del samples
    return SteadyRun(level, plan, progress, stopwatch, claim, extra)()


def solve(
    problem: Problem,
    comm: Comm | None = None,
    *,
    out: Path | None = None,
    guess: Solution | Path | dict[str, Any] | None = None,
    resume: bool = False,
    until: float = math.inf,
    interrupted: Callable[[], bool] = bool,
    **tables: Any,
) -> Solution:
    """Solve a problem on all ranks of a communicator. Collective.

    Args:
        problem: The equations, their domain and their settings.
        comm: The ranks to solve on. By default, the world.
        out: Where to write the result. A run with [time] keeps its checkpoints beside it.
        guess: An earlier result to start from, or its path. It may have other points, other
            coefficients and other unknowns. A dict replaces keys of [guess] instead.
        resume: Whether to go on from the checkpoint beside ``out``, if there is one.
        until: The time after which a run with [time] pauses.
        interrupted: It is asked between time steps, and pauses the run if true on some rank.
        **tables: Keys that replace the problem's, as in ``points=10_000`` or
            ``solver={"rho": 4}``.

    Returns:
        The solution, of which each rank holds its own points.

    Raises:
        InputError: If the problem is badly stated, or would not fit in memory.
        ConvergenceError: If no solution is found, or none that can be trusted.
        Paused: If the run stopped at a checkpoint. Every rank raises the same error.
    """
    comm = world(comm)
    if out is None and (resume or until < math.inf):
        raise InputError("A run can pause and resume only with a result file. Give out.")
    if not isinstance(guess, Solution | str | os.PathLike | None):
        tables["guess"] = guess
        guess = None
    problem = problem.updated(**tables) if tables else problem
    progress = Progress(comm.rank)
    claiming = nullcontext() if out is None else claimed(comm, out)
    threads = 1 if comm.size > 1 else None  # Other ranks have the other cores.
    with claiming as claim, timed() as stopwatch, threadpool_limits(threads):
        if claim is not None:
            check_target(comm, claim.path)
        asked = _Asked(claim, guess, resume, until, interrupted)
        return _solved(comm, problem, progress, stopwatch, asked)
