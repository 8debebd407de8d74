"""Solving on ever longer prefixes of the max-min ordering. All is collective.

Each solution starts the next level's Gauss-Newton close to its end, and their differences estimate the error.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.prediction import Field
from gpmpi.parallel.collective import anywhere
from gpmpi.progress import Progress
from gpmpi.solver.amplitudes import balanced
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.elimination import BadStart, NewtonFailure
from gpmpi.solver.floating import check_compatible, means
from gpmpi.solver.newton import Iterate, Method, Stopping, gauss_newton, variation
from gpmpi.solver.plan import Plan
from gpmpi.solver.start import starts

_COARSEST = 300  # Points; but there are two coarse levels if each can have a few.
_LARGE = 100_000  # Above this a rougher start costs less, in iterations, than a closer level does.
_DOUBTFUL = 0.02  # An estimate above this, relative to the solution, is checked on a closer level.
UNSETTLED = 0.25  # And then, above this, the solution is refused.
CLOSE_LEVEL = 0.7
# Of the values, for each point along a side. Second-order problems in 1-D round to between 2 and 60 times eps.
_ROUNDING = 30 * np.finfo(float).eps
_MEASURING = Stopping(worthwhile=1e-2, loosest=1.0)  # The distance to go is wanted to two digits.


@dataclass(frozen=True)
class Solved:
    """``limit`` is the z at which Gauss-Newton ends, even if it was stopped before.

    ``moved`` is each unknown's RMS difference there from the coarser level's solution, if there was one.
    """

    level: Collocation
    iterate: Iterate
    fields: list[Field]
    limit: Floats
    moved: Floats | None
    nonzeros: int
    krylov_iterations: list[int]

    def relative(self, error: Floats) -> float:
        """Return its size beside the solution's. A pressure may be singular at a corner, so it is left out."""
        level, floating = self.level, self.level.model.floating
        firm = [k for k in range(len(self.fields)) if k not in floating] or floating
        amplitudes = np.array([field.kernel.amplitude for field in self.fields])
        size = np.linalg.norm(
            (variation(level, level.layout.values(self.iterate.z)) / amplitudes)[firm]
        )
        return float(np.linalg.norm((error / amplitudes)[firm]) / max(size, 1e-300))

    @property
    def constants(self) -> Floats:
        return self.iterate.z[self.level.layout.size :]

    def on(self, level: Collocation) -> Floats:
        """Return the z that this solution predicts on another level."""
        return level.predicted(self.level.cloud, self.fields, self.constants)


def make_method(
    level: Collocation, kernels: list[Kernel], plan: Plan, progress: Progress
) -> Method:
    if plan.dense:
        from gpmpi.solver.dense import DenseMethod

        return DenseMethod(level, kernels, progress)
    from gpmpi.solver.sparse import SparseMethod

    return SparseMethod(level, kernels, plan, progress)


def _iterate(
    level: Collocation, method: Method, near: Floats | None, stopping: Stopping, progress: Progress
) -> Iterate:
    if near is not None and not stopping.steps:
        try:
            return gauss_newton(level, method, near, stopping, progress)
        except NewtonFailure:
            progress.say("  the coarser solution was a poor start; starting afresh")
    failures = []
    for name, z in starts(level):
        try:
            iterate = gauss_newton(level, method, z, stopping, progress)
        except ConvergenceError as error:
            failures.append(error)
            if not isinstance(failures[0], BadStart):
                break
        else:
            if name:
                progress.note(
                    f"the equations degenerate at the usual start, so {name} was used; [guess] sets another"
                )
            return iterate
    raise next((error for error in failures if not isinstance(error, BadStart)), failures[0])


def _centred(
    level: Collocation, method: Method, iterate: Iterate, stopping: Stopping, progress: Progress
) -> Iterate:
    """Shift each floating unknown to zero mean, and let the solution settle there."""
    z, shifts = iterate.z.copy(), means(level, method.fields(iterate.z))
    for k in level.model.floating:
        z[level.layout.index[k][:, 0]] -= shifts[k]
        progress.note(
            f"{level.model.unknowns[k]} is determined only up to a constant, and is returned with zero mean"
        )
    settled = gauss_newton(level, method, z, replace(stopping, steps=1), progress)
    return replace(iterate, z=settled.z)


def _followed_up(level: Collocation, method: Method, iterate: Iterate) -> tuple[Iterate, Floats]:
    """Go on from where a given number of steps ended, only to measure what they left. Also return the limit."""
    if iterate.settling:
        return iterate, iterate.z
    try:
        limit = gauss_newton(level, method, iterate.z, _MEASURING, Progress(rank=-1))
    except NewtonFailure:  # With no solution in reach, no digit can be trusted.
        return replace(
            iterate, remaining=np.maximum(iterate.remaining, level.norms(iterate.z))
        ), iterate.z
    return replace(iterate, remaining=level.norms(limit.z - iterate.z) + limit.remaining), limit.z


def solve_level(
    level: Collocation, source: Solved | None, plan: Plan, stopping: Stopping, progress: Progress
) -> Solved:
    progress.say(f"Solving on {level.cloud.count:,} points")
    with progress.phase("transfer"):
        near = None if source is None else source.on(level)
    kernels, earlier = (
        balanced(level, plan, near, solved=near is not None),
        len(progress.krylov_iterations),
    )
    with closing(make_method(level, kernels, plan, progress)) as method:
        iterate = _iterate(level, method, near, stopping, progress)
        if level.model.floating:
            iterate = _centred(level, method, iterate, stopping, progress)
        fields = method.fields(iterate.z)
        iterations = progress.krylov_iterations[earlier:]
        iterate, limit = _followed_up(level, method, iterate)
        moved = None if near is None else level.norms(limit - near)
        return Solved(level, iterate, fields, limit, moved, method.nonzeros, iterations)


def _coarse_counts(count: int, dimension: int) -> list[int]:
    counts = [count]
    while True:
        ratio = 2 if dimension == 1 else 8 if counts[-1] > _LARGE else 4
        if counts[-1] // ratio < (_COARSEST if len(counts) > 2 else 4 * 2**dimension):
            break
        counts.append(counts[-1] // ratio)
    return counts[:0:-1]


def _estimate(fine: Solved, coarse: Solved | None) -> Floats | None:
    """Return the last difference, times four times the factor by which it fell from the one before, within limits."""
    singular = anywhere(fine.level.comm, np.isfinite(fine.level.singular_distance).any())
    if (
        fine.moved is None or coarse is None or coarse.moved is None or singular
    ):  # There no rate can be trusted.
        return fine.moved
    with np.errstate(all="ignore"):
        return fine.moved * np.clip(
            np.nan_to_num(4 * fine.moved / coarse.moved, nan=1.0), 1 / 32, 1.0
        )


def unseen_error(level: Collocation, z: Floats) -> Floats:
    """Return the errors that comparing levels can miss: rounding, and details of the data that all pass over."""
    rounding = _ROUNDING * level.cloud.count ** (1 / level.model.dimension) * level.norms(z)
    return np.hypot(rounding, level.lost * variation(level, level.layout.values(z)))


def _check_closely(
    fine: Solved, plan: Plan, stopping: Stopping, progress: Progress
) -> tuple[Floats, Floats]:
    """Return the difference from a solve on most of the points, and its constants; refuse a large difference."""
    level, error = fine.level, None
    with suppress(ConvergenceError):
        close = solve_level(
            level.coarsened(int(CLOSE_LEVEL * level.cloud.count)), fine, plan, stopping, progress
        )
        error = level.norms(close.on(level) - fine.limit)
    if error is None or (relative := fine.relative(error)) > UNSETTLED:
        change = (
            "Gauss-Newton fails" if error is None else f"it changes by {relative:.0%} of its size"
        )
        raise ConvergenceError(
            f"The solution does not settle under refinement: with {1 - CLOSE_LEVEL:.0%} fewer points {change}. "
            "Either it needs more points, or its data jump, or the problem has no solution or is ill-posed; "
            "raise points.count, and check the boundary conditions."
        )
    return error, close.constants


def solve_steady(
    level: Collocation,
    plan: Plan,
    progress: Progress,
    before_checking: Callable[[Solved], None] = lambda _: None,
) -> tuple[Solved, Floats]:
    """Return the solution on all the points, and the estimated RMS error of each unknown.

    ``before_checking`` gets the solution first, if its estimate takes a further solve.
    """
    settings, coarse, constants = plan.settings, None, list[Floats]()
    rough = Stopping(None, max(settings.max_steps, 50), worthwhile=1e-3, loosest=1e-5)
    for count in [] if plan.dense else _coarse_counts(level.cloud.count, level.model.dimension):
        try:
            coarse = solve_level(level.coarsened(count), coarse, plan, rough, progress)
            constants = [*constants[-1:], coarse.constants]
        except ConvergenceError:
            progress.say("  did not converge there; going on to more points")
            coarse = None
    stopping = Stopping(settings.tolerance, settings.max_steps, settings.steps, worthwhile=1e-3)
    fine = solve_level(level, coarse, plan, stopping, progress)
    error = _estimate(fine, coarse)
    check_compatible(level, fine.limit, constants)
    if error is None or (fine.relative(error) > _DOUBTFUL and not settings.steps):
        before_checking(fine)
        near, close = _check_closely(fine, plan, replace(rough, loosest=1e-9), progress)
        error = near if error is None else np.minimum(error, 3 * near)
        check_compatible(level, fine.limit, [*constants, close])
    return fine, np.linalg.norm(
        [error, fine.iterate.remaining, unseen_error(level, fine.iterate.z)], axis=0
    )
