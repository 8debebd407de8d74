"""Where Gauss-Newton starts when there is no coarser solution."""

from collections.abc import Iterator

import numpy as np
from sympy import Add, Expr, Float

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.parallel.collective import together, total
from gpmpi.solver.collocation import Collocation


def _boundary_levels(level: Collocation) -> Floats:
    """Return, for each unknown, the mean of the constants that would meet its boundary conditions."""
    sums = np.zeros((2, len(level.model.unknowns)))
    for group, linear in zip(
        level.groups,
        level.linearise(np.append(np.zeros(level.layout.size), level.guessed)),
        strict=True,
    ):
        values = [
            k for k, variable in enumerate(group.rule.variables) if variable.functional.order == 0
        ]
        slopes = linear.jacobian[:, : group.rule.conditions, values]
        with np.errstate(all="ignore"):
            constants = -linear.residual[:, : group.rule.conditions, None] / slopes
        usable = np.isfinite(constants) & (np.count_nonzero(slopes, axis=2) == 1)[..., None]
        sums += np.where(usable, constants, 0.0).sum(axis=(0, 1)), usable.sum(axis=(0, 1))
    added, count = total(level.comm, sums)
    return added / np.maximum(count, 1)


def guessed(level: Collocation, others: list[Expr]) -> Floats:
    """Return z from [guess], with ``others`` for the unknowns that it leaves out. Collective."""
    model, layout = level.model, level.layout
    with together(level.comm):
        z = level.measure(
            [model.guess.get(*pair) for pair in zip(model.unknowns, others, strict=True)], "[guess]"
        )
        for point, k in np.argwhere(~np.isfinite(layout.values(z)))[:1]:
            where = model.region.describe(level.cloud.coordinates[point])
            raise InputError(f"guess.{model.unknowns[k]} is not finite at {where}. Correct it.")
    return np.nan_to_num(
        z, nan=0.0, posinf=0.0, neginf=0.0
    )  # The slope of sqrt(x) at 0 need not stop the solve.


def starts(level: Collocation) -> Iterator[tuple[str, Floats]]:
    """Yield starts, the plainest first; the later ones are for equations that degenerate at it. Collective."""
    model, region = level.model, level.model.region
    levels = _boundary_levels(level)
    yield "", guessed(level, [Float(constant) for constant in levels])
    if model.guess.keys() == set(model.unknowns):
        return
    # Off centre, so that its gradient vanishes at no point of a grid.
    centre, extent = region.low + 0.50173 * (region.high - region.low), region.high - region.low
    bowl = Add(
        *(
            ((x - c) / e) ** 2
            for x, c, e in zip(model.scope.coordinates, centre, extent, strict=False)
        )
    )
    sizes = np.where(levels == 0, 1.0, np.abs(levels))
    for name, shape in (
        ("a positive constant", 1),
        ("a convex bowl", bowl),
        ("a negative constant", -2),
    ):
        yield (
            name,
            guessed(
                level,
                [Float(c) + Float(size) * shape for c, size in zip(levels, sizes, strict=True)],
            ),
        )
