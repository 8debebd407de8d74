"""Refusing boundary conditions that plainly cannot give one answer. Not collective."""

from collections.abc import Sequence

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.sequences import kronecker
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import jets_in, symbols_in
from gpmpi.model.model import Model
from gpmpi.model.rules import Equation

_DIRECTIONS = 200  # Besides the axes, in which the sign of the highest terms is tried.
_MOST_NAMED = 12  # Parts in one message.


def _elliptic(model: Model, equations: Sequence[Equation], name: str, points: Floats) -> bool:
    """Tell whether some equation's highest terms in this unknown keep one sign at the points.

    That is the sign of the principal symbol, Σ ∂F/∂(∂^α u) ξ^α, over directions ξ. Where it
    depends on the solution, that is given random values.
    """
    dimension = model.dimension
    order = model.order(equations, [name])
    random = np.random.default_rng(0)
    slanted = 2 * kronecker(np.arange(_DIRECTIONS), dimension) - 1
    directions = np.vstack([np.eye(dimension), slanted])
    for _, residual in equations:
        jets = jets_in([residual], [name])
        highest = [jet for jet in jets if sum(jet.orders[:dimension]) == order]
        slopes = [partial([residual], jet.symbol)[0] for jet in highest]
        moving = {jet.symbol for jet in jets_in(slopes, model.unknowns)} | {*model.constants}
        given = {
            symbol: random.normal(size=len(points))
            for symbol in sorted(symbols_in(slopes) & moving, key=str)
        }
        coefficients = model.scope.evaluate(Formula(slopes), points, given)
        powers = [np.prod(directions ** jet.orders[:dimension], axis=1) for jet in highest]
        coefficients = coefficients[np.isfinite(coefficients).all(axis=1)]  # Not on an axis.
        principal = coefficients @ np.reshape(powers, (len(highest), len(directions)))
        if (principal > 0).all() or (principal < 0).all():
            return True
    return False


def _check_ends(model: Model, given: dict[str, int]) -> None:
    """An ordinary differential equation needs as many conditions as its order, at either end."""
    order = model.order(model.equations)
    ends_per_part = 2 // len(given)
    count = sum(given.values()) * ends_per_part
    if count != order:
        raise InputError(
            f"There are too {'many' if count > order else 'few'} boundary conditions: an equation "
            f"of order {order} needs {order} in all, and [boundary] gives {count}. "
            "Use [] for an end that has none."
        )


def _check_counts(
    model: Model, equations: Sequence[Equation], given: dict[str, int], edge: Floats
) -> bool:
    """Check the number of conditions ``given`` on each part, and tell whether a rule was known."""
    region = model.region
    orders = {name: n for name in model.unknowns if (n := model.order(equations, [name])) >= 0}
    if model.dimension == 1 and len(orders) == 1 and len(given) <= 2 and not region.holes:
        if model.order(model.equations) % 2 or _elliptic(model, equations, model.unknowns[0], edge):
            _check_ends(model, given)
            return True
        return False
    if "t" in region.names:
        return False
    if not all(
        order < 2 or _elliptic(model, equations, name, edge) for name, order in orders.items()
    ):
        return False
    needed = sum(order // 2 for order in orders.values())
    exactly = min(orders.values()) >= 2  # An unknown of lower order may take a condition or not.
    for part, count in given.items():
        if count < needed or (exactly and count > needed):
            raise InputError(
                f"There are too {'many' if count > needed else 'few'} boundary conditions on "
                f"{part}: these elliptic equations need {needed} on every part, and it has "
                f"{count}. Correct its entry in [boundary]."
            )
    return max(orders.values()) != 1


def _check_names(model: Model, on_part: Floats) -> None:
    """Every name that the problem uses must stand for some points."""
    problem = model.problem
    named = {*problem.boundary, *problem.domain.holes, *problem.domain.parts}
    for name, parts in model.region.groups.items():
        if name in named and not parts:
            raise InputError(
                f"The group '{name}' of {problem.domain.file} has no elements on the boundary, so "
                "it can have no condition. Remove its entry; or, if the file was saved in format "
                "2.2 with 'Save all', which empties every group, save it in format 4.1."
            )
        if name in named and not on_part[parts].any():
            region = model.region
            raise InputError(
                f"The boundary part '{name}' selects no points. The domain reaches from "
                f"{region.describe(region.low)} to {region.describe(region.high)}. Check that the "
                "part lies on its boundary, in the same units, and that no other part has taken "
                "it; if it is very small, add points there."
            )


def _check_overlaps(model: Model, on_part: Floats) -> None:
    """Where groups of a mesh overlap, their entries must agree."""
    keys = list(model.problem.boundary)
    residuals = [{equation.residual for equation in conditions} for conditions in model.conditions]
    for entries, count in zip(model.region.entries(keys), on_part, strict=True):
        differing = [k for k in entries if residuals[k] != residuals[entries[0]]]
        if count and differing:
            raise InputError(
                "Some boundary elements are in more than one physical group, "
                f"'{keys[entries[0]]}' and '{keys[differing[0]]}', and [boundary] gives both "
                "different conditions. Keep the entry that should hold where they overlap and "
                "cover the rest with default, or name the overlap in [domain.parts]."
            )


def _in(model: Model, equations: Sequence[Equation], zone: int | None) -> Sequence[Equation]:
    return equations if zone is None else model.in_zone(equations, zone)


def _check_interfaces(model: Model) -> None:
    """An unknown of second order that ends at an interface needs a condition there."""
    materials = model.materials
    for part, zones in enumerate(model.region.interfaces, model.region.first_interface):
        conditions = model.conditions[model.conditions_of[part]]
        for own, across in (zones, zones[::-1]):
            for name in np.compress(model.lives[own] & ~model.lives[across], model.unknowns):
                order = model.order(model.in_zone(model.equations, own), [name])
                if order > 1 and model.order(conditions, [name]) < 0:
                    pair = [materials.name_of(own), materials.name_of(across)]
                    raise InputError(
                        f"{name} ends where {pair[0]} meets {pair[1]}, and has no condition there. "
                        f"Add an entry to [interfaces], with between = {pair} and conditions."
                    )


def check_boundary(model: Model, on_part: Floats, edge: Floats) -> bool:
    """Raise InputError if [boundary] misses a part, names an empty one, or miscounts conditions.

    ``on_part`` counts the points of all ranks by zone and part, and ``edge`` holds some points of
    the closed domain. With observations, any number of conditions will do. Return whether they are
    known to be just enough.
    """
    _check_names(model, on_part.sum(axis=0))
    _check_overlaps(model, on_part.sum(axis=0))
    region = model.region
    used = on_part[:, : region.first_interface].any(axis=0)
    entries = {region.parts[part]: model.conditions_of[part] for part in np.flatnonzero(used)}
    if bare := [part for part, entry in entries.items() if entry < 0]:
        more = ", ..." if len(bare) > _MOST_NAMED else ""
        raise InputError(
            f"No boundary condition covers {', '.join(bare[:_MOST_NAMED])}{more}. "
            "Give each an entry in [boundary] ([] for none), or add a default."
        )
    if model.observations:
        return False
    _check_interfaces(model)
    if model.dimension == 1 or model.lives.all():
        by_zone: list[tuple[int | None, Floats, Floats]] = [(None, on_part.sum(axis=0), edge)]
    else:
        zones = region.zones.of(edge[:, : model.dimension])
        by_zone = [(zone, counts, edge[zones == zone]) for zone, counts in enumerate(on_part)]
    is_known = True
    for zone, counts, probes in by_zone:
        given = {
            region.parts[part]: len(_in(model, model.conditions[model.conditions_of[part]], zone))
            for part in np.flatnonzero(counts[: region.first_interface])
        }
        if given and (zone is not None or model.lives.all()):
            is_known &= _check_counts(model, _in(model, model.equations, zone), given, probes)
    return is_known
