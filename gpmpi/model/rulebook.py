"""Which conditions and equations hold at each kind of place. Not collective."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from sympy import Expr, S

from gpmpi.language.symbols import jets_in, normal, on_twins, substitute
from gpmpi.model.diffusion import forward_only
from gpmpi.model.rules import Equation, Rule

if TYPE_CHECKING:
    from gpmpi.model.model import Model


class Contact(NamedTuple):
    """One side that a point lies on.

    ``entry`` is the place of its conditions in ``Model.conditions``. An interface has a zone
    ``across`` it, and any other side -1. The normal's components are zero unless ``slanted``.
    """

    entry: int
    across: int
    slanted: tuple[bool, ...]


class Kind(NamedTuple):
    """What decides the rule at a point: its zone, its sides, and the numbers of its ``axes``."""

    zone: int
    sides: tuple[Contact, ...] = ()
    axes: tuple[int, ...] = ()


def _moved(model: "Model", equations: Sequence[Equation], twins: dict[int, int]) -> list[Equation]:
    residuals = on_twins([equation.residual for equation in equations], model.unknowns, twins)
    return list(map(Equation, (equation.label for equation in equations), residuals))


def _conditions(model: "Model", kind: Kind, zones: tuple[int, ...]) -> list[Equation]:
    """Return the distinct conditions of all sides, each with its own side's normal."""
    distinct: dict[Expr, Equation] = {}
    for side, (entry, across, slanted) in enumerate(kind.sides):
        normals = {
            normal(axis): normal(axis, side) if slanted[axis] else S.Zero
            for axis in range(model.dimension)
        }
        if across < 0:
            conditions = model.in_zone(model.conditions[entry], kind.zone)
        else:
            conditions = _moved(model, model.conditions[entry], {1: zones.index(across)})
        for label, general in conditions:
            (residual,) = substitute([general], normals)
            distinct.setdefault(residual, Equation(label, residual))
    return list(distinct.values())


def _held_beside(
    model: "Model", zone: int, twin: int, conditions: list[Equation]
) -> list[Equation]:
    """An equation holds on the boundary too, unless a condition fixes a value it governs."""

    def is_one_sided(condition: Equation) -> bool:
        return {jet.twin for jet in jets_in([condition.residual], model.unknowns)} == {twin}

    equations = _moved(model, model.in_zone(model.equations, zone), {0: twin})
    fixed = model.fixed_by(filter(is_one_sided, conditions))
    highest = {name: model.order(equations, [name]) for name in fixed}
    return [
        equation
        for equation in equations
        if all(model.order([equation], [name]) < order for name, order in highest.items())
    ]


def _as_imposed(model: "Model", kind: Kind, equations: list[Equation]) -> list[Equation]:
    """Leave out those that are infinite on an axis, and make the others those of a stage."""
    axes = [model.axes[k] for k in kind.axes]
    return [
        Equation(label, model.evolution.implicit(residual) if model.evolution else residual)
        for label, residual in equations
        if not any(axis.has_pole(model.scope, model.region, residual) for axis in axes)
    ]


def rule_for(model: "Model", kind: Kind) -> Rule:
    """Return what holds at one kind of place."""
    across = (side.across for side in kind.sides if side.across >= 0)
    zones = tuple(dict.fromkeys([kind.zone, *across]))
    conditions = _conditions(model, kind, zones)
    held = []
    values = {}
    for twin, zone in enumerate(zones):
        held += _held_beside(model, zone, twin, conditions)
        for k in np.flatnonzero(model.lives[zone]).tolist():
            values[model.value(model.unknowns[k])._replace(twin=twin)] = k
    if model.evolution:
        held = [Equation(label, forward_only(each, model.unknowns)) for label, each in held]
    conditions = _as_imposed(model, kind, conditions)
    held = _as_imposed(model, kind, held)
    return Rule(conditions, held, values, model.constants, model.dimension, zones)
