"""Refusing boundary conditions that cannot give one answer, where that can be told beforehand. Not collective."""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.sequences import kronecker
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import jets_in, symbols_in
from gpmpi.model.model import Model


def _elliptic(model: Model, name: str, inside: Floats) -> bool:
    """Tell whether some equation's highest terms in this unknown keep one sign, with none fading at the boundary."""
    order, random = model.order(model.equations, [name]), np.random.default_rng(0)
    directions = np.vstack(
        [np.eye(model.dimension), 2 * kronecker(np.arange(200), model.dimension) - 1]
    )
    for _, residual in model.equations:
        jets = [
            jet
            for jet in jets_in([residual], [name])
            if sum(jet.orders[: model.dimension]) == order
        ]
        slopes = [partial([residual], jet.symbol)[0] for jet in jets]
        moving = {jet.symbol for jet in jets_in(slopes, model.unknowns)} | {*model.constants}
        given = {
            symbol: random.normal(size=len(inside))
            for symbol in sorted(symbols_in(slopes) & moving, key=str)
        }
        powers = np.array(
            [np.prod(directions ** jet.orders[: model.dimension], axis=1) for jet in jets]
        )
        symbol = model.scope.evaluate(Formula(slopes), inside, given) @ powers.reshape(
            len(jets), len(directions)
        )
        if (symbol > 0).all() or (symbol < 0).all():
            return True
    return False


def _check_ends(model: Model, given: dict[str, int]) -> None:
    """An ordinary differential equation needs as many conditions as its order, at either end."""
    order, ends = model.order(model.equations), sum(given.values()) * (2 // len(given))
    if ends != order:
        raise InputError(
            f"There are too {'many' if ends > order else 'few'} boundary conditions: an equation of order {order} "
            f"needs {order} in all, and [boundary] gives {ends}. Use [] for an end that has none."
        )


def _check_names(model: Model, on_part: Floats) -> None:
    """Every name that the problem uses must stand for some points."""
    problem = model.problem
    named = {*problem.boundary, *problem.domain.holes, *problem.domain.parts}
    for name, parts in model.region.groups.items():
        if name in named and not parts:
            raise InputError(
                f"The group '{name}' of {problem.domain.file} has no elements on the boundary, so it can have no "
                "condition. Remove its entry; or, if the file was saved in format 2.2 with 'Save all', which empties "
                "every group, save it in format 4.1."
            )
        if name in named and not on_part[parts].any():
            raise InputError(
                f"The boundary part '{name}' selects no points. Check that it lies on the domain's boundary and "
                "that no other part has taken it; if it is very small, add points there."
            )


def _check_overlaps(model: Model, on_part: Floats) -> None:
    """Where groups of a mesh overlap, their entries must agree."""
    keys = list(model.problem.boundary)
    residuals = [{equation.residual for equation in conditions} for conditions in model.conditions]
    for entries, count in zip(model.region.entries(keys), on_part, strict=True):
        differing = [k for k in entries if residuals[k] != residuals[entries[0]]]
        if count and differing:
            raise InputError(
                f"Some boundary elements are in more than one physical group, '{keys[entries[0]]}' and "
                f"'{keys[differing[0]]}', and [boundary] gives both different conditions. Keep the entry that should "
                "hold where they overlap and cover the rest with default, or name the overlap in [domain.parts]."
            )


def check_boundary(model: Model, on_part: Floats, edge: Floats) -> None:
    """``on_part`` counts the points on each part, and ``edge`` holds some points of the closed domain."""
    region = model.region
    _check_names(model, on_part)
    _check_overlaps(model, on_part)
    used = {
        part: k
        for part, count, k in zip(region.parts, on_part, model.conditions_of, strict=True)
        if count
    }
    if bare := [part for part, k in used.items() if k < 0]:
        raise InputError(
            f"No boundary condition covers {', '.join(bare[:12])}{', ...' * (len(bare) > 12)}. "
            "Give each an entry in [boundary] ([] for none), or add a default."
        )
    orders = {name: model.order(model.equations, [name]) for name in model.unknowns}
    given = {part: len(model.conditions[k]) for part, k in used.items()}
    if not given or model.observations:
        return
    if model.dimension == 1 and len(orders) == 1 and len(given) <= 2 and not region.holes:
        if model.order(model.equations) % 2 or _elliptic(model, model.unknowns[0], edge):
            _check_ends(model, given)
        return
    if "t" in region.names or not all(
        order < 2 or _elliptic(model, name, edge) for name, order in orders.items()
    ):
        return
    needed, exact = sum(order // 2 for order in orders.values()), min(orders.values()) >= 2
    for part, count in given.items():
        if count < needed or (exact and count > needed):
            raise InputError(
                f"There are too {'many' if count > needed else 'few'} boundary conditions on {part}: these elliptic "
                f"equations need {needed} on every part, and it has {count}. Correct its entry in [boundary]."
            )
