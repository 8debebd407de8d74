"""How well the values at the points meet the equations, taken alone. All is collective.

The equations hold exactly for the derivatives in z, but least squares may let those differ from
the derivatives of the values. Where no solution exists, that difference is a false source which
more points do not remove, and which comparing levels cannot see.
"""

from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.prediction import Field
from gpmpi.parallel.collective import mean
from gpmpi.solver.level import Level
from gpmpi.solver.solved import Solved

_MET = 1e-12  # Of an equation's terms. An algebraic equation may be met exactly.
_SMALL_DEFECT = 3e-3  # A larger one must fall as points are added,
_SLOWEST_POWER = 0.25  # with this power of their number. A crack in 2-D is no slower.


def _defect(level: Level, fields: list[Field], constants: Floats) -> float:
    """Return the typical residual of the worst equation, as a share of its terms.

    It is a geometric mean over the interior, so a singular corner counts little.
    """
    values_alone = [
        replace(field, functionals=field.functionals[:1], values=field.values[:, :1].copy())
        for field in fields
    ]
    state = level.predicted(level.cloud, values_alone, constants)
    sizes = np.maximum(level.smooth_sizes(level.variation(state)), np.abs(state.entries))
    tangents = level.tangents(state)
    worst = -np.inf
    for k in level.inner_groups:
        with np.errstate(all="ignore"):
            shares = np.abs(tangents[k].residual) / tangents[k].reach(sizes[level.indices[k]])
        if level.comm.allreduce(len(shares)):
            shares = np.clip(np.nan_to_num(shares), _MET, 1.0)
            worst = max(worst, *(mean(level.comm, np.log(column)) for column in shares.T))
    return float(np.exp(worst))


def check_defect(fine: Solved, coarser: Solved) -> None:
    """Refuse values that miss the equations by much, and by no less on more points."""
    now, before = (
        _defect(each.level, each.fields, each.state.constants) for each in (fine, coarser)
    )
    slowest_fall = (coarser.level.cloud.count / fine.level.cloud.count) ** _SLOWEST_POWER
    if now > max(_SMALL_DEFECT, slowest_fall * before):
        raise ConvergenceError(
            f"The solution does not settle under refinement: between the points it misses the "
            f"equations by {now:.1%} of their terms, and by {before:.1%} on "
            f"{coarser.level.cloud.count:,} points. Either the problem has no solution, or it "
            "needs far more points; check that the boundary can balance the sources."
        )
