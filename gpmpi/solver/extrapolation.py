"""A solution's error, from its differences to coarser ones. All is collective."""

import math

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.layout import State
from gpmpi.language.symbols import Where, nodes
from gpmpi.solver.level import Level
from gpmpi.solver.solved import Refined
from gpmpi.solver.start import boundary_means

_SAFETY = 4.0  # The next contraction of the error may be so many times weaker than the last.
# A smooth error falls faster, but may hide a slower one, which then takes over.
_FASTEST_CREDIBLE_CONTRACTION = 1 / 8
_UNKNOWN_CONTRACTION = 1 / 4  # With only two levels, that of second order.
_FLOOR = 1e-9  # Of the solution. Below this, rounding may stop the error from falling.
# In variations over the domain's size: about the slope through which a moved boundary acts.
_SHAPE_SENSITIVITY = 8.0
_FOR_A_BEAM = 1000.0  # Times that, for an order above 2 in 1-D.
_OF_A_CORE = 1e-8  # Of the variation: what rounding off a point source's potential costs.
_BLURRED = 3.0  # Times a Gaussian's width over the domain's: its error in place of a point source.
_ROUNDS_FROM = 100  # Points on a line.
# Of the values, for each point along a side. Second-order problems in 1-D round to 2 to 60 eps.
_ROUNDING = 30 * np.finfo(float).eps


def _may_be_rough(level: Level) -> bool:
    """Tell whether there is a likely singularity, or a branch such as abs in the equations."""
    model = level.model
    terms = nodes(model.materials.by_zone(equation.residual for equation in model.everything))
    has_branches = any(isinstance(term, Where) for term in terms)
    return has_branches or level.is_singular


def extrapolated_error(fine: Refined, coarse: Refined | None) -> Floats | None:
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
        floor *= _FOR_A_BEAM if level.model.order(level.model.equations) > 2 else 1.0
    return np.max([extrapolated, by_theory, np.minimum(fine.moved, floor)], axis=0)


def from_two(level: Level, moved: Floats) -> Floats:
    """Estimate a level's error from its difference to just one other."""
    return moved if _may_be_rough(level) else _UNKNOWN_CONTRACTION * moved


def unseen_error(level: Level, state: State) -> Floats:
    """Return the errors that comparing levels misses: rounding, the shape, and unseen data."""
    rounding = _ROUNDING * level.cloud.count ** (1 / level.model.dimension) * level.norms(state)
    model = level.model
    of_cores = _OF_A_CORE if model.scope.known_parts else 0.0
    blur = model.region.grain / level.cloud.metric.side if model.has_deltas else 0.0
    variation = level.variation(state)
    unseen = np.hypot(rounding, math.hypot(level.lost, of_cores, _BLURRED * blur) * variation)
    if not model.region.doubt:
        return unseen
    # A body's size sets its rise over the ambient too, which may be far above its variation.
    rise = level.rms(state.values - boundary_means(level))
    return np.hypot(unseen, _SHAPE_SENSITIVITY * model.region.doubt * np.maximum(variation, rise))


def whole_error(fine: Refined, error: Floats) -> Floats:
    """Add to the ``error`` that levels show what Gauss-Newton left, and what they cannot show."""
    parts = [error, fine.outcome.remaining, unseen_error(fine.level, fine.state)]
    return np.linalg.norm(parts, axis=0)
