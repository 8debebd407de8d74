"""Unknowns whose value is written in the boundary conditions, and cancels out of them.

A pressure does so in the shear stress of a slip wall, τ · (σ n) = 0. Whether it does may depend on
the normals, so it is decided at the points. All is collective.
"""

import numpy as np
from sympy import Add, Expr, Symbol

from gpmpi.arrays import Floats, uniform
from gpmpi.geometry.samples import Samples
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import jets_in, normal, on_twins
from gpmpi.model.floating import floating_unknowns
from gpmpi.model.gauges import free_means
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, anywhere, together

_CANCELLED = 1e-12  # Of the terms' sizes: what rounding leaves of their sum.
_TIMES = (0.37, 1.0)  # Of a run. A condition may fix the value at some times only.


def _vanishes(model: Model, slope: Expr, coordinates: Floats, normals: Floats) -> bool:
    """Tell whether a slope is zero at all these points, for arbitrary values of the unknowns."""
    given: dict[Symbol, Floats] = {normal(k): column for k, column in enumerate(normals.T)}
    for stream, jet in enumerate(jets_in([slope], model.unknowns)):
        given[jet.symbol] = uniform(np.arange(len(normals)), stream)
    formula = Formula(Add.make_args(slope.expand()))
    end = model.problem.time.end if model.problem.time else 0.0
    for share in _TIMES:
        terms = model.scope.evaluate(formula, model.at_time(coordinates, share * end), given)
        if not (np.abs(terms.sum(axis=1)) <= _CANCELLED * np.abs(terms).sum(axis=1)).all():
            return False
    return True


def _is_anchored(model: Model, samples: Samples, unknown: str) -> bool:
    """Tell whether some condition depends on the unknown's value, at this rank's points."""
    listed = np.array([*model.conditions_of, -1])[samples.parts]
    for k, conditions in enumerate(model.conditions):
        point, side = np.nonzero(listed == k)
        # A constant is added on both sides of an interface.
        residuals = on_twins([each.residual for each in conditions], [unknown], {1: 0})
        if k < len(model.problem.boundary):
            is_living = model.lives[samples.zones[point], model.unknowns.index(unknown)]
            point, side = point[is_living], side[is_living]
        places = (samples.coordinates[point], samples.normals[point, side])
        slopes = partial(residuals, model.value(unknown).symbol) if len(point) else []
        if not all(_vanishes(model, slope, *places) for slope in slopes if slope != 0):
            return True
    return False


def with_cancellations(comm: Comm, model: Model, samples: Samples) -> Model:
    """Return the model in which such unknowns float too."""
    if model.observations:
        return model
    floating = list(model.floating)
    for k in floating_unknowns(model.equations, model.unknowns, model.dimension):
        name = model.unknowns[k]
        conditions = [each.residual for each in model.everything]
        evolves = any(any(jet.orders[model.dimension :]) for jet in jets_in(conditions, [name]))
        if k in floating or evolves:
            continue
        with together(comm):
            anchored = _is_anchored(model, samples, name)
        if not anywhere(comm, anchored):
            floating.append(k)
    floating += [k for k in free_means(model) if k not in floating]
    return model if floating == model.floating else model.with_floating(sorted(floating))
