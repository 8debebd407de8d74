"""The priors of unknowns that enforce a constraint, as a pressure does. All is collective.

To undo a given divergence in a shorter step takes a larger pressure. A prior that did not allow for
that would let the fluid yield, and in the shortest steps would leave the pressure undetermined.
"""

from dataclasses import replace

import numpy as np

from gpmpi.gp.kernels import Kernel
from gpmpi.parallel.collective import mean
from gpmpi.solver.level import Level, Tangent
from gpmpi.stepping.sizes import determined

_FREEDOM = 2.0  # Times what matches the other terms at the scale of the points. 0.1 or 10 is worse.
_STALE = 4.0  # Times too large or too small, from which an amplitude is worth a new factor.


def _matching(level: Level, kernels: list[Kernel], tangents: list[Tangent], unknown: int) -> float:
    """Return the amplitude at which its terms match the others', for what is roughest in each."""
    smoothest = max(kernel.nu for kernel in kernels)
    logarithms = []
    sizes = level.sizes(level.spacing, np.array([kernel.amplitude for kernel in kernels]))
    for g in level.inner_groups:
        group, index = level.groups[g], level.indices[g]
        is_own = np.array([variable.unknown == unknown for variable in group.rule.variables])
        own, others = (tangents[g].reach(sizes[index] * each) for each in (is_own, ~is_own))
        point, row = np.nonzero(own * others > 0)
        in_lengthscales = level.spacing[group.points[point]] * kernels[unknown].stretch.min()
        roughness = in_lengthscales ** (smoothest - kernels[unknown].nu)
        logarithms.append(np.log(others[point, row] / own[point, row] * roughness))
    return kernels[unknown].amplitude * np.exp(mean(level.comm, np.concatenate(logarithms)))


def for_the_stage(level: Level, kernels: list[Kernel], tangents: list[Tangent]) -> list[Kernel]:
    """Return the kernels, with amplitudes that suit these tangents unless theirs nearly do."""
    result = list(kernels)
    for k in np.flatnonzero(~determined(level.model)).tolist():
        amplitude = _FREEDOM * _matching(level, kernels, tangents, k)
        if not 1 / _STALE < amplitude / kernels[k].amplitude < _STALE:
            result[k] = replace(kernels[k], amplitude=float(amplitude))
    return result
