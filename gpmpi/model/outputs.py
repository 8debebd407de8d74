"""Reading [outputs]: numbers that are made of the solution. Not collective."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

import numpy as np
from sympy import Expr, Symbol

from gpmpi.errors import InputError, excerpt, suggest
from gpmpi.geometry.region import Region
from gpmpi.inputs.problem import Problem
from gpmpi.language.algebra import Value, entries
from gpmpi.language.definitions import reading
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Jet, Reduction, Side, jets_in, normal, symbols_in
from gpmpi.model.interfaces import Interfaces


def reductions_in(scope: Scope, expressions: Iterable[Expr]) -> dict[Symbol, Reduction]:
    """Return the reductions that the expressions need, with inner ones first."""
    needed = symbols_in(expressions)
    for symbol, reduction in reversed(scope.reductions.items()):
        if symbol in needed:
            needed |= symbols_in([reduction.of])
    return {symbol: each for symbol, each in scope.reductions.items() if symbol in needed}


def _check_part(interfaces: Interfaces, part: str) -> None:
    region = interfaces.materials.region
    if part not in region.groups and part not in ("default", "boundary"):
        known = [*region.groups, "default", "boundary", *region.regions, *interfaces.facings]
        raise InputError(
            f"{excerpt(part)} is not a part of the boundary, a region or an interface. "
            f"{suggest(part, known)}"
        )
    if region.is_cloud:
        raise InputError("a point cloud gives no areas on its boundary. Use a shape, or at().")
    if part in region.joined:
        raise InputError(f"{part} is no boundary, because that direction is periodic.")


def is_a_volume(region: Region, part: str | None) -> bool:
    """Tell whether a reduction's part is the domain or a region."""
    return part is None or (part in region.regions and not region.groups.get(part))


def _check_reduction(scope: Scope, interfaces: Interfaces, reduction: Reduction) -> None:
    region = interfaces.materials.region
    dimension = len(region.names)
    part = reduction.part
    if part in interfaces.facings:
        for facing in interfaces.facings[str(part)]:
            interfaces.resolved(reduction.of, facing)
    elif reduction.of.has(Side):
        raise InputError("jump() and side() need an entry of [interfaces]: mean(jump(u), joint).")
    elif not is_a_volume(region, part):
        _check_part(interfaces, str(part))
    elif symbols_in([reduction.of]) & {normal(axis) for axis in range(dimension)}:
        raise InputError(
            "dn() and the normal have a meaning only on a part, as in integral(dn(u), x_max). "
            "Elsewhere write the derivative with diff()."
        )
    if any(any(jet.orders[dimension:]) for jet in jets_in([reduction.of], scope.unknowns)):
        raise InputError("it takes a time derivative, which is not saved. Write it without one.")
    if reduction.place and not region.contains(np.array([reduction.place]))[0]:
        raise InputError(
            f"the point {region.describe(np.array(reduction.place))} is outside the domain."
        )


def read_output(
    scope: Scope, interfaces: Interfaces, label: str, text: str, earlier: Mapping[str, Value]
) -> Value:
    """Return a scalar, vector or matrix in terms of reductions, or raise InputError."""
    region = interfaces.materials.region
    value = scope.output(label, text, earlier)
    in_space = {*scope.coordinates[: len(region.names)], *map(normal, range(len(region.names)))}
    with reading(label, text):
        for symbol in symbols_in(entries(value)):
            jet = Jet.of(symbol)
            source = scope.sources.get(jet.field) if jet else None
            is_uniform = source is not None and min(source.axes, default=np.inf) >= len(
                region.names
            )
            if symbol in in_space or symbol.name.startswith("region:") or (jet and not is_uniform):
                raise InputError(
                    "it varies from place to place. Make a number of it with integral(), mean(), "
                    "maximum(), minimum() or at()."
                )
        for reduction in reductions_in(scope, entries(value)).values():
            _check_reduction(scope, interfaces, reduction)
    return value


def read_outputs(problem: Problem, scope: Scope, interfaces: Interfaces) -> Mapping[str, Value]:
    """Return the entries of [outputs]. Each may name those before it."""
    outputs: dict[str, Value] = {}
    for name, text in problem.outputs.items():
        outputs[name] = read_output(scope, interfaces, f"outputs.{name}", text, outputs)
    return MappingProxyType(outputs)
