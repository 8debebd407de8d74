"""A steady solve, on ever longer prefixes of the max-min ordering. All is collective.

Each solution starts the next level's Gauss-Newton close to its end, and their differences estimate
the error.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.progress import Progress
from gpmpi.solver.amplitudes import balanced
from gpmpi.solver.approach import Approach, Rule
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.defect import check_defect
from gpmpi.solver.extrapolation import extrapolated_error, from_two, whole_error
from gpmpi.solver.failures import NewtonFailure, OutOfReach
from gpmpi.solver.floating import check_compatible, zero_mean
from gpmpi.solver.globalisers import line_search, whole_steps
from gpmpi.solver.grading import level_counts
from gpmpi.solver.level import Level
from gpmpi.solver.method import PlainMethod
from gpmpi.solver.newton import Discretisation, Outcome, gauss_newton
from gpmpi.solver.plan import Plan
from gpmpi.solver.solved import Refined, Solved
from gpmpi.solver.start import usual_start
from gpmpi.solver.stopping import Converged, FixedSteps, is_settling

_COARSEST = 300  # Points. A level with fewer costs about as much, in Python's overhead.
_LEVELS = 3  # The estimate needs so many, so there are smaller ones if each can have
_FEWEST_A_CORNER = 4  # so many points for each corner of a box.
_WORTHWHILE = 1e-3  # Of the difference between levels: what Gauss-Newton may leave.
_LOOSEST = 1e-7  # Of the solution: the most that it may leave, given such a difference,
_ROUGH = 1e-5  # and on a coarse level.
_DOUBTFUL = 0.02  # An estimate above this, relative to the solution, is checked on a closer level,
CLOSE_LEVEL = 0.7  # which has this share of the points.
UNSETTLED = 0.25  # A solution that differs from that one by more than this is refused.
_CLOSE_MARGIN = 3.0  # The error over that difference, if it falls no slower than the spacing².


def make_method(level: Level, kernels: list[Kernel], plan: Plan, progress: Progress) -> PlainMethod:
    """Return the method that the plan asks for. Only the sparse one starts PETSc."""
    if plan.dense:
        from gpmpi.solver.dense import DenseMethod

        return DenseMethod(level, kernels)
    from gpmpi.solver.sparse import SparseMethod

    return SparseMethod(level, kernels, plan, progress)


def _centred(system: Discretisation, outcome: Outcome, progress: Progress) -> Outcome:
    """Shift each floating unknown to zero mean, and let the solution settle there."""
    model = system.level.model
    for k in model.floating:
        progress.note(
            f"{model.unknowns[k]} is determined only up to a constant, and is returned with zero "
            "mean"
        )
    shifted = zero_mean(system.level, outcome.state, system.method.fields(outcome.state))
    return replace(outcome, state=gauss_newton(system, shifted, whole_steps, FixedSteps(1)).state)


def _followed_up(system: Discretisation, outcome: Outcome) -> tuple[Floats, State]:
    """Go on from where a given number of steps ended. Return what they left, and the limit."""
    level = system.level
    to_two_digits = Converged(level.cloud.count, worthwhile=1e-2, loosest=1.0)
    try:
        limit = gauss_newton(system, outcome.state, line_search, to_two_digits)
    except (NewtonFailure, OutOfReach):  # With no solution in reach, no digit can be trusted.
        return np.maximum(outcome.remaining, level.norms(outcome.state)), outcome.state
    return level.norms(limit.state - outcome.state) + limit.remaining, limit.state


def solve_level(
    level: Level,
    source: Solved | None,
    plan: Plan,
    rule: Rule,
    progress: Progress,
    approach: Approach | None = None,
    conservation: Conservation | None = None,
) -> Refined:
    """Solve on one level, starting from the solution on another if there is such a ``source``.

    By default no effort is made beyond plain Gauss-Newton. Raises ConvergenceError if that fails.
    """
    progress.say(f"Solving on {level.cloud.count:,} points")
    approach = approach or Approach(plan.guess, progress)
    # Linear equations settle all that is measured, given the values, if they are folded.
    derivatives = not (plan.study.folds and level.is_linear)
    near = None if source is None else source.on(level, derivatives)
    kernels = plan.kernels
    if len(kernels) > 1:
        solved = near is not None or plan.guess is not None
        kernels = balanced(level, plan, near or usual_start(level, plan.guess), solved)
    with closing(make_method(level, kernels, plan, progress)) as method:
        system = Discretisation(level, method)
        imbalance: dict[int, float] = {}
        if conservation is None:
            outcome = approach(system, near, rule)
        else:
            system, outcome, imbalance = conservation.solved(system, plan, approach, near, rule)
        if level.model.floating:
            outcome = _centred(system, outcome, progress)
        fields = method.fields(outcome.state)
        limit = outcome.state
        if isinstance(rule, FixedSteps) and not is_settling(outcome.strides[-1]):
            remaining, limit = _followed_up(system, outcome)
            outcome = replace(outcome, remaining=remaining)
        moved = None if near is None else level.norms(limit - near)
        roughness = method.roughness(outcome.state)
        return Refined(level, outcome, fields, method.nonzeros, limit, moved, roughness, imbalance)


def _coarse_counts(level: Level) -> list[int]:
    count = level.cloud.count
    dimension = level.model.dimension
    possible = level_counts(count, dimension, _FEWEST_A_CORNER * 2**dimension)
    wanted = max(len(level_counts(count, dimension, _COARSEST)), _LEVELS)
    return possible[-wanted:-1]


def rough_rule(plan: Plan, count: int) -> Converged:
    """Return when Gauss-Newton stops on a level that only serves another."""
    max_steps = max(plan.settings.max_steps, Converged.max_steps)
    return Converged(count, None, max_steps, _WORTHWHILE, _ROUGH)


def _check_closely(fine: Refined, plan: Plan, progress: Progress) -> tuple[Floats, Refined]:
    """Return the difference from a solve on most of the points, and that solve."""
    level = fine.level
    count = int(CLOSE_LEVEL * level.cloud.count)
    change = "Gauss-Newton fails"
    with suppress(ConvergenceError):
        rule = rough_rule(plan, count)
        from_fine = Approach(None, progress)
        conservation = Conservation.of(level.model, plan)
        close = solve_level(
            level.coarsened(count), fine, plan, rule, progress, from_fine, conservation
        )
        difference = level.norms(close.on(level, derivatives=False) - fine.limit)
        relative = fine.relative(difference)
        if relative <= UNSETTLED:
            return difference, close
        change = f"it changes by {relative:.0%} of its size"
    raise ConvergenceError(
        f"The solution does not settle under refinement: with {1 - CLOSE_LEVEL:.0%} fewer points "
        f"{change}. Either it needs more points, or its data jump, or the problem has no solution "
        "or is ill-posed; raise points.count, and check the boundary conditions."
    )


class Climb(NamedTuple):
    """A ``fine`` solution, those on fewer points that led to it, and its error if they tell it."""

    fine: Refined
    coarser: list[Refined]  # The last two, rising.
    error: Floats | None

    @property
    def share(self) -> float:
        """The worst unknown's whole error, as a share of its variation; infinite if unknown."""
        if self.error is None:
            return np.inf
        return float(self.fine.shares(whole_error(self.fine, self.error)).max())


def final_rule(plan: Plan, count: int, has_start: bool) -> Rule:
    """Return when Gauss-Newton stops on a level that may be the last."""
    settings = plan.settings
    if settings.steps:
        return FixedSteps(settings.steps)
    loosest = _LOOSEST if has_start else Converged.loosest
    return Converged(count, settings.tolerance, settings.max_steps, _WORTHWHILE, loosest)


def _compared_in_balance(
    fine: Refined, level: Level, plan: Plan, progress: Progress, conservation: Conservation
) -> Climb:
    """Solve again on a coarser level, whose solution lacked the balance rows that ``fine`` has."""
    rule = rough_rule(plan, level.cloud.count)
    coarse = solve_level(
        level, fine, plan, rule, progress, Approach(None, progress), copy(conservation)
    )
    moved = fine.level.norms(fine.limit - coarse.on(fine.level, derivatives=False))
    return Climb(
        replace(fine, moved=moved), [replace(coarse, moved=None)], from_two(fine.level, moved)
    )


def climb(level: Level, plan: Plan, progress: Progress, conservation: Conservation | None) -> Climb:
    """Solve on ever more of the points. Raises ConvergenceError if that fails on all of them."""
    approach = Approach(plan.guess, progress, persists=not plan.settings.steps)
    # An earlier result needs no help from coarser levels, which serve only for the estimate.
    hasty = approach if plan.guess is None else Approach(plan.guess, progress)
    coarse: Refined | None = None
    coarser: list[Refined] = []
    for count in [] if plan.dense else _coarse_counts(level):
        try:
            rough = rough_rule(plan, count)
            coarse = solve_level(level.coarsened(count), coarse, plan, rough, progress, hasty)
            coarser = [*coarser[-1:], coarse]
        except ConvergenceError:
            progress.say("  did not converge there; going on to more points")
            coarse = None

    rule = final_rule(plan, level.cloud.count, coarse is not None)
    fine = solve_level(level, coarse, plan, rule, progress, approach, conservation)
    check_compatible(level, fine.limit, [each.state.constants for each in coarser])
    if coarse is not None and conservation is not None and conservation.holds:
        with suppress(ConvergenceError):
            return _compared_in_balance(fine, coarse.level, plan, progress, conservation)
    return Climb(fine, coarser, extrapolated_error(fine, coarse))


def checked(
    climbed: Climb,
    plan: Plan,
    progress: Progress,
    before_checking: Callable[[Refined], None] = lambda _: None,
) -> Climb:
    """Return it with a closer error, from a further solve, if that is unknown or large.

    ``before_checking`` then gets the solution first. Raises ConvergenceError if the solution does
    not settle as points are added.
    """
    fine, coarser, error = climbed
    if error is None or (fine.relative(error) > _DOUBTFUL and not plan.settings.steps):
        before_checking(fine)
        difference, close = _check_closely(fine, plan, progress)
        error = difference if error is None else np.minimum(error, _CLOSE_MARGIN * difference)
        check_compatible(
            fine.level, fine.limit, [each.state.constants for each in (*coarser, close)]
        )
        if not plan.dense:
            check_defect(fine, coarser[-1] if coarser and fine.moved is not None else close)
        coarser = [*coarser[-1:], close]
        if fine.moved is None:
            fine = replace(fine, moved=difference)
            coarser = [close]
    return Climb(fine, coarser, error)


def solve_steady(level: Level, plan: Plan, progress: Progress) -> tuple[Refined, Floats]:
    """Return the solution on these points, and the estimated RMS error of each unknown.

    Raises ConvergenceError if no solution is found, or if it does not settle as points are added.
    """
    climbed = climb(level, plan, progress, Conservation.of(level.model, plan))
    fine, _, error = checked(climbed, plan, progress)
    assert error is not None
    return fine, whole_error(fine, error)
