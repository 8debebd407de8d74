"""The size of each unknown in a system, so that their priors weigh alike in any units. Collective."""

import math
from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.parallel.collective import total
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.newton import variation
from gpmpi.solver.plan import Plan
from gpmpi.solver.start import starts

_FAINTEST = (
    1e-3  # An unknown counts as at least this share of the size at which it would rival the others.
)


def _terms(level: Collocation, z: Floats) -> tuple[Floats, Floats]:
    """Return, for each equation of each rule, its mean residual and its mean response to each unknown."""
    count = len(level.model.unknowns)
    smooth, rows = level.sizes(level.cloud.metric.side / math.pi, np.ones(count)), []
    for group, index, linear in zip(level.groups, level.indices, level.linearise(z), strict=True):
        owner = np.eye(count)[[variable.unknown for variable in group.rule.variables]]
        response = np.abs(linear.jacobian * smooth[index][:, None])[..., : len(owner)] @ owner
        terms = np.concatenate([np.abs(linear.residual)[..., None], response], axis=2)
        sums = total(level.comm, np.where(np.isfinite(terms), terms, 0.0).sum(axis=0))
        rows.append(sums / max(1, level.comm.allreduce(len(index))))
    table = np.vstack(rows)
    return table[:, 0], table[:, 1:]


def _rivalling(response: Floats, sizes: Floats, least: Floats) -> Floats:
    """Return the smallest size at which each unknown would match the largest other term of some equation."""
    others = np.stack(
        [np.delete(response * sizes, k, axis=1).max(axis=1) for k in range(len(sizes))], axis=1
    )
    with np.errstate(all="ignore"):
        needed = np.maximum(others, least[:, None]) / response
    needed = np.where(needed > 0, needed, np.inf).min(axis=0)
    return np.where(np.isfinite(needed), needed, 0.0)


def balanced(level: Collocation, plan: Plan, z: Floats | None, solved: bool) -> list[Kernel]:
    """Return the kernels with the amplitudes that the user left out, from a coarser solution or a mere start."""
    if len(kernels := plan.kernels) == 1:
        return kernels
    z = next(starts(level))[1] if z is None else z
    residual, response = _terms(level, z)
    sizes = variation(level, level.layout.values(z))
    if solved:
        sizes = np.maximum(sizes, _FAINTEST * _rivalling(response, sizes, 0 * residual))
    else:
        alone = (response > 0) & (np.count_nonzero(response, axis=1) == 1)[:, None]
        sizes = np.maximum(
            sizes, np.where(alone, residual[:, None] / np.where(alone, response, 1), 0).max(axis=0)
        )
        for _ in kernels:
            sizes = np.where(sizes > 0, sizes, _rivalling(response, sizes, residual))
    given = [keys.given("amplitude") for keys in plan.keys]
    return [
        replace(k, amplitude=own or float(size) or 1.0)
        for k, own, size in zip(kernels, given, sizes, strict=True)
    ]
