"""Learning a kernel on the ranks of one job. All is collective."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from gpmpi.inputs.problem import Problem, Tuning
from gpmpi.learning.choice import Learnt, Subject
from gpmpi.learning.equations import Equations
from gpmpi.learning.scattered import Scattered
from gpmpi.learning.search import Trial, Values, described
from gpmpi.parallel.collective import Comm
from gpmpi.parallel.launch import world
from gpmpi.progress import Progress
from gpmpi.solver.discretise import prepare


def in_full(comm: Comm, problem: Problem) -> Equations:
    """Return the problem as a subject, on all its points unless [learning] says how many.

    With observations it is on the points of the usual fit.
    """
    model, plan, samples = prepare(comm, problem)
    count = problem.learning.points
    if not count and not model.observations:
        count = comm.allreduce(len(samples.identity))
    return Equations(comm, model, plan, samples, count)


def choose(comm: Comm, subject: Subject, progress: Progress) -> Learnt:
    """Search for the subject's best kernel, with all ranks on one candidate at a time.

    Raises ConvergenceError if no candidate can be scored.
    """
    loss = subject.question.loss

    def one(values: Values) -> Trial:
        trial = subject.trial(values)
        outcome = "dropped" if trial.reason else f"{trial.loss(loss):.6g}"
        progress.say(f"  {described(values)}: {outcome}")
        return trial

    progress.say(f"Learning the kernel on {subject.question.points:,} points")
    with threadpool_limits(1 if comm.size > 1 else None):
        learnt = Learnt.of(subject.question, lambda batch: [one(values) for values in batch])
    progress.say(str(learnt))
    for note in learnt.notes:
        progress.note(note)
    return learnt


def learn(problem: Problem, comm: Comm | None = None, **tables: Any) -> Learnt:
    """Choose the keys of [kernel] that say "learn", or else its lengthscale.

    ``tables`` replace keys of the problem, as in ``solve``. Collective over ``comm``, by default
    all ranks, and each gets the same result. Raises InputError for a faulty problem, and
    ConvergenceError if no candidate can be scored.
    """
    comm = world(comm)
    problem = problem.updated(**tables)
    return choose(comm, in_full(comm, problem.opened()), Progress(comm.rank))


def learn_scattered(
    points: ArrayLike,
    values: ArrayLike,
    comm: Comm | None = None,
    names: Sequence[str] | None = None,
    **tables: Any,
) -> Learnt:
    """Choose a kernel for ``values`` at ``points``, shape (points, dimensions).

    ``tables`` are kernel, solver and learning. The coordinates' ``names`` default to x, y and z.
    Collective over ``comm``: each rank passes any share of the points, and gets the same result.
    Raises InputError for faulty data or keys, and ConvergenceError if no candidate can be scored.
    """
    comm = world(comm)
    keys = Tuning(**tables).opened()
    subject = Scattered(comm, points, values, list(names) if names else None, keys)
    return choose(comm, subject, Progress(comm.rank))
