"""The size of each unknown in a system, so that the priors weigh alike in any units. Collective."""

from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.parallel.collective import total
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan

_FAINTEST = 1e-3  # Of the size at which an unknown would rival the others. It may be zero itself.


def _terms(level: Level, state: State) -> tuple[Floats, Floats]:
    """Return, for each equation of each rule, its mean residual and response to each unknown."""
    count = len(level.model.unknowns)
    sizes = level.smooth_sizes(np.ones(count))
    rows = []
    for group, index, tangent in zip(
        level.groups, level.indices, level.tangents(state), strict=True
    ):
        owner = np.eye(count)[[variable.unknown for variable in group.rule.variables]]
        response = np.abs(tangent.jacobian * sizes[index][:, None]) @ owner
        terms = np.concatenate([np.abs(tangent.residual)[..., None], response], axis=2)
        if len(group.rule.zones) > 1 and level.model.lives.all():
            continue  # Continuity sets no unknown against another.
        sums = total(level.comm, np.where(np.isfinite(terms), terms, 0.0).sum(axis=0))
        rows.append(sums / max(1, level.comm.allreduce(len(index))))
    table = np.vstack(rows)
    return table[:, 0], table[:, 1:]


def _rivalling(response: Floats, sizes: Floats, least: Floats) -> Floats:
    """Return the least size at which each unknown matches the largest other term of an equation."""
    terms = response * sizes
    others = np.column_stack([np.delete(terms, k, axis=1).max(axis=1) for k in range(len(sizes))])
    with np.errstate(all="ignore"):
        needed = np.maximum(others, least[:, None]) / response
    needed = np.where(needed > 0, needed, np.inf).min(axis=0)
    return np.where(np.isfinite(needed), needed, 0.0)


def foreseen_sizes(level: Level, start: State, sizes: Floats) -> Floats:
    """Return the sizes that would meet the equations, passing from known ``sizes`` to others."""
    if len(sizes) == 1:
        return sizes
    residual, response = _terms(level, start)
    alone = (response > 0) & (np.count_nonzero(response, axis=1) == 1)[:, None]
    needed = np.where(alone, residual[:, None] / np.where(alone, response, 1), 0)
    sizes = np.maximum(sizes, needed.max(axis=0))
    for _ in sizes:
        sizes = np.where(sizes > 0, sizes, _rivalling(response, sizes, residual))
    return sizes


def with_amplitudes(plan: Plan, sizes: Floats) -> list[Kernel]:
    """Return the plan's kernels with these sizes, where no amplitude is given."""
    return [
        replace(kernel, amplitude=keys.given("amplitude") or float(size) or 1.0)
        for kernel, keys, size in zip(plan.kernels, plan.keys, sizes, strict=True)
    ]


def balanced(level: Level, plan: Plan, state: State, solved: bool) -> list[Kernel]:
    """Return the kernels, with the amplitudes that the user left out.

    They come from a ``state`` that is either about ``solved`` or a mere start.
    """
    if len(plan.kernels) == 1:
        return plan.kernels
    sizes = level.variation(state)
    if solved:
        residual, response = _terms(level, state)
        sizes = np.maximum(sizes, _FAINTEST * _rivalling(response, sizes, np.zeros_like(residual)))
    else:
        sizes = foreseen_sizes(level, state, sizes)
    return with_amplitudes(plan, sizes)
