"""How stiff each zone is beside the others, as the conditions between them show. Collective.

Where k dn(u) is continuous, u varies least where k is largest. So each zone's amplitude goes like
a negative power of its k. The square root would make each prior cost about its energy. The cube
root is as accurate up to contrasts of 1e6, and better across a thin insulator.
"""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.parallel.collective import total
from gpmpi.solver.level import Level, Tangent


def _ratios(level: Level, tangents: list[Tangent]) -> Floats:
    """Return the sums and the counts of the log ratios: shape (2, unknowns, zones, zones).

    They compare what multiplies an unknown's highest derivative on the two sides of a condition.
    """
    zones = len(level.model.materials)
    sums = np.zeros((2, len(level.model.unknowns), zones, zones))
    for group, tangent in zip(level.groups, tangents, strict=True):
        rule = group.rule
        if len(rule.zones) != 2:
            continue
        slopes = np.abs(tangent.jacobian[:, : rule.conditions])
        orders = np.array([variable.functional.order for variable in rule.variables])
        twins = np.array([variable.twin for variable in rule.variables])
        for k in {variable.unknown for variable in rule.variables}:
            is_read = slopes.any(axis=(0, 1)) & [
                variable.unknown == k for variable in rule.variables
            ]
            is_highest = is_read & (orders == orders[is_read].max(initial=1))
            own, across = (
                np.linalg.norm(slopes[..., is_highest & (twins == t)], axis=2) for t in (0, 1)
            )
            both = (own > 0) & (across > 0)
            sums[:, k, *rule.zones] += np.log(own[both] / across[both]).sum(), both.sum()
    return total(level.comm, sums)


def stiffnesses(level: Level, tangents: list[Tangent]) -> Floats:
    """Return each unknown's in each zone, where the softest has 1: shape (zones, unknowns)."""
    model = level.model
    logarithms = np.zeros(model.lives.shape)
    if len(model.materials) > 1:
        for k, (sums, counts) in enumerate(_ratios(level, tangents).swapaxes(0, 1)):
            first, second = np.nonzero(counts)
            differences = np.eye(len(counts))[first] - np.eye(len(counts))[second]
            logarithms[:, k] = np.linalg.lstsq(differences, (sums / counts.clip(1))[first, second])[
                0
            ]
        # A pressure is as much larger as the viscosity is.
        orders = np.array([model.order(model.equations, [name]) for name in model.unknowns])
        for components in model.vectors[:1]:
            is_pressure = (orders == 1) & ~logarithms.any(axis=0)
            logarithms[:, is_pressure] = -logarithms[:, components[:1]]
    return np.exp(logarithms - np.where(model.lives, logarithms, np.inf).min(axis=0))
