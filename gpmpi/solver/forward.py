"""A steady solve, on ever longer prefixes of the max-min ordering. All is collective.

Each solution starts the next level's Gauss-Newton close to its end, and their differences estimate
the error.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field
from gpmpi.language.symbols import Where, nodes
from gpmpi.parallel.collective import anywhere
from gpmpi.progress import Progress
from gpmpi.solver.amplitudes import balanced
from gpmpi.solver.approach import Approach, Rule
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.defect import defect
from gpmpi.solver.failures import NewtonFailure, OutOfReach
from gpmpi.solver.floating import check_compatible, zero_mean
from gpmpi.solver.globalisers import line_search, whole_steps
from gpmpi.solver.grading import level_counts
from gpmpi.solver.level import Level
from gpmpi.solver.method import Method
from gpmpi.solver.newton import Discretisation, Outcome, gauss_newton
from gpmpi.solver.plan import Plan
from gpmpi.solver.start import usual_start
from gpmpi.solver.stopping import Converged, FixedSteps, is_settling
from gpmpi.timing import phase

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
_SMALL_DEFECT = 3e-3  # A larger one must fall as points are added,
_SLOWEST_POWER = 0.25  # with this power of their number. A crack in 2-D is no slower.
_SAFETY = 4.0  # The next contraction of the error may be so many times weaker than the last.
# A smooth error falls faster, but may hide a slower one, which then takes over.
_FASTEST_CREDIBLE_CONTRACTION = 1 / 8
_UNKNOWN_CONTRACTION = 1 / 4  # With only two levels, that of second order.
_FLOOR = 1e-9  # Of the solution. Below this, rounding may stop the error from falling.
_ROUNDS_FROM = 100  # Points on a line.
# Of the values, for each point along a side. Second-order problems in 1-D round to 2 to 60 eps.
_ROUNDING = 30 * np.finfo(float).eps


@dataclass(frozen=True)
class Solved:
    """A solution on one level, with the ``fields`` that predict it anywhere.

    ``nonzeros`` counts this rank's entries of the factor.
    """

    level: Level
    outcome: Outcome
    fields: list[Field]
    nonzeros: int

    @property
    def state(self) -> State:
        return self.outcome.state

    @property
    def kernels(self) -> list[Kernel]:
        return [field.kernel for field in self.fields]

    def on(self, level: Level, derivatives: bool = True) -> State:
        """Return the state that this solution predicts on another level, or only its values."""
        if level is self.level:
            return self.state
        with phase("transfer"):
            return level.predicted(self.level.cloud, self.fields, self.state.constants, derivatives)

    def relative(self, error: Floats) -> float:
        """Return an error's size beside the solution's.

        A pressure may be singular at a corner, so floating unknowns are left out.
        """
        floating = self.level.model.floating
        firm = [k for k in range(len(self.fields)) if k not in floating] or list(floating)
        amplitudes = np.array([kernel.amplitude for kernel in self.kernels])
        size = np.linalg.norm((self.level.variation(self.state) / amplitudes)[firm])
        return float(np.linalg.norm((error / amplitudes)[firm]) / max(size, np.finfo(float).tiny))

    def shares(self, error: Floats) -> Floats:
        """Return each unknown's error as a share of its variation, which a tolerance bounds.

        Beside other unknowns, one that floats counts for nothing, and one that is all but zero is
        measured by its amplitude. With no tolerance given, a vector's components count alike.
        """
        model = self.level.model
        sizes = self.level.variation(self.state)
        if len(sizes) > 1:
            keys = [model.problem.kernel.for_unknown(name) for name in model.unknowns]
            is_own = [each.given("amplitude") is None for each in keys]
            amplitudes = np.array([kernel.amplitude for kernel in self.kernels])
            sizes = np.maximum(sizes, amplitudes * is_own)
        for components in [] if model.problem.points.tolerance else model.vectors:
            sizes[components] = sizes[components].max()
        shares = error / np.maximum(sizes, np.finfo(float).tiny)
        if len(model.floating) < len(sizes):
            shares[model.floating] = 0.0
        return shares


@dataclass(frozen=True)
class Refined(Solved):
    """``limit`` is the state at which Gauss-Newton ends, even if it was stopped before.

    ``moved`` is each unknown's RMS difference there from the coarser solution, if there was one.
    """

    limit: State
    moved: Floats | None
    roughness: Floats  # Of each point, as ``Method.roughness`` gives it.
    imbalance: dict[int, float]  # By the number of each equation that has a flux, if measured.


def make_method(level: Level, kernels: list[Kernel], plan: Plan, progress: Progress) -> Method:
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


def _may_be_rough(level: Level) -> bool:
    """Tell whether there is a likely singularity, or a branch such as abs in the equations."""
    terms = nodes(equation.residual for equation in level.model.everything)
    has_branches = any(isinstance(term, Where) for term in terms)
    return anywhere(level.comm, has_branches or np.isfinite(level.singular_distance).any())


def _extrapolated_error(fine: Refined, coarse: Refined | None) -> Floats | None:
    """Estimate the finest level's error from the changes between three levels (Richardson)."""
    level = fine.level
    if fine.moved is None or coarse is None or coarse.moved is None:
        return fine.moved
    if _may_be_rough(level):  # No rate can be trusted.
        return fine.moved
    with np.errstate(all="ignore"):
        contraction = np.nan_to_num(_SAFETY * fine.moved / coarse.moved, nan=1.0)
    extrapolated = fine.moved * np.clip(contraction, _FASTEST_CREDIBLE_CONTRACTION, 1.0)
    # An error that lies in one mode, as near a resonance, may agree on two levels by chance.
    order = max(kernel.nu for kernel in fine.kernels) / level.model.dimension
    by_theory = coarse.moved * (coarse.level.cloud.count / level.cloud.count) ** (2 * order)
    floor = _FLOOR * level.variation(fine.state)
    if level.model.dimension == 1:  # Rounding grows with the square of the points along a side.
        floor *= max(level.cloud.count / _ROUNDS_FROM, 1.0) ** 2
    return np.max([extrapolated, by_theory, np.minimum(fine.moved, floor)], axis=0)


def unseen_error(level: Level, state: State) -> Floats:
    """Return the errors that comparing levels misses: rounding, and data between the points."""
    rounding = _ROUNDING * level.cloud.count ** (1 / level.model.dimension) * level.norms(state)
    return np.hypot(rounding, level.lost * level.variation(state))


def _rough(plan: Plan, count: int, loosest: float) -> Converged:
    max_steps = max(plan.settings.max_steps, Converged.max_steps)
    return Converged(count, None, max_steps, _WORTHWHILE, loosest)


def _check_closely(fine: Refined, plan: Plan, progress: Progress) -> tuple[Floats, Refined]:
    """Return the difference from a solve on most of the points, and that solve."""
    level = fine.level
    count = int(CLOSE_LEVEL * level.cloud.count)
    change = "Gauss-Newton fails"
    with suppress(ConvergenceError):
        rule = _rough(plan, count, _ROUGH)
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


def check_defect(fine: Solved, coarser: Solved) -> None:
    """Refuse values that miss the equations by much, and by no less on more points."""
    now, before = (
        defect(each.level, each.fields, each.state.constants) for each in (fine, coarser)
    )
    slowest_fall = (coarser.level.cloud.count / fine.level.cloud.count) ** _SLOWEST_POWER
    if now > max(_SMALL_DEFECT, slowest_fall * before):
        raise ConvergenceError(
            f"The solution does not settle under refinement: between the points it misses the "
            f"equations by {now:.1%} of their terms, and by {before:.1%} on "
            f"{coarser.level.cloud.count:,} points. Either the problem has no solution, or it "
            "needs far more points; check that the boundary can balance the sources."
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
    rule = _rough(plan, level.cloud.count, _ROUGH)
    coarse = solve_level(
        level, fine, plan, rule, progress, Approach(None, progress), copy(conservation)
    )
    moved = fine.level.norms(fine.limit - coarse.on(fine.level, derivatives=False))
    error = moved if _may_be_rough(fine.level) else _UNKNOWN_CONTRACTION * moved
    return Climb(replace(fine, moved=moved), [replace(coarse, moved=None)], error)


def climb(level: Level, plan: Plan, progress: Progress, conservation: Conservation | None) -> Climb:
    """Solve on ever more of the points. Raises ConvergenceError if that fails on all of them."""
    approach = Approach(plan.guess, progress, persists=not plan.settings.steps)
    # An earlier result needs no help from coarser levels, which serve only for the estimate.
    hasty = approach if plan.guess is None else Approach(plan.guess, progress)
    coarse: Refined | None = None
    coarser: list[Refined] = []
    for count in [] if plan.dense else _coarse_counts(level):
        try:
            rough = _rough(plan, count, _ROUGH)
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
    return Climb(fine, coarser, _extrapolated_error(fine, coarse))


def whole_error(fine: Refined, error: Floats) -> Floats:
    """Add to the ``error`` that levels show what Gauss-Newton left, and what they cannot show."""
    parts = [error, fine.outcome.remaining, unseen_error(fine.level, fine.state)]
    return np.linalg.norm(parts, axis=0)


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
