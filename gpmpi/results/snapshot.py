"""The unknowns on one set of points, and their derivatives anywhere."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sympy import Expr

from gpmpi.arrays import Floats, Indices
from gpmpi.errors import InputError
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Field, predict
from gpmpi.language.symbols import Jet, jets_in
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Route
from gpmpi.spatial.cloud import Cloud


def jets_by_unknown(model: Model, expressions: list[Expr]) -> list[Jet]:
    """Return the derivatives that the expressions read, grouped by unknown in the model's order."""
    return [jet for name in model.unknowns for jet in jets_in(expressions, [name])]


def check_orders(model: Model, kernels: list[Kernel], expressions: list[Expr], title: str) -> None:
    """Raise InputError if the expressions take a derivative that an unknown's kernel lacks."""
    for name, kernel in zip(model.unknowns, kernels, strict=True):
        order = max((sum(jet.orders) for jet in jets_in(expressions, [name])), default=0)
        if not kernel.admits(order):
            raise InputError(
                f"{title} takes a derivative of order {order}, which the Matérn kernel with nu = "
                f"{kernel.nu} does not have. Solve with kernel.nu of at least {order + 0.5}."
            )


@dataclass(frozen=True)
class Snapshot:
    """The unknowns at one time, or at any time for a steady problem."""

    cloud: Cloud
    fields: list[Field]
    time: float | None = None
    state: Floats | None = None  # What time stepping needs to go on from here.

    def jets(
        self,
        model: Model,
        jets: list[Jet],
        coordinates: Floats,
        spread: bool = False,
        zones: Indices | None = None,
    ) -> Floats:
        """Return derivatives of the unknowns, shape (points, jets). Collective.

        ``jets`` must be as ``jets_by_unknown`` gives them. With ``spread`` there is a third axis:
        each posterior sample less the mean, and last the deviation of the interpolation. An
        unknown is NaN in a zone where it does not live. The points' ``zones`` may be given.
        """
        cloud = self.cloud
        zones = model.region.zones.of(coordinates) if zones is None else zones
        dense = self.fields[0].weights is not None and not spread
        if dense:  # A prediction uses all the points, so no rank is nearer to them than another.
            home = np.full(len(coordinates), cloud.comm.rank)
        else:
            home = cloud.home(cloud.metric(coordinates))
        route = Route(cloud.comm, home)
        arrived = route.send(coordinates)
        order = np.argsort(cloud.metric.curve.keys(cloud.metric(arrived)))
        wanted = []
        for name in model.unknowns:
            orders = [jet.orders[: model.dimension] for jet in jets if jet.field == name]
            wanted.append(tuple(map(Functional.derivative, orders)))
        theirs = route.send(zones)[order]
        found = np.hstack(predict(cloud, self.fields, wanted, arrived[order], spread, theirs))
        found = route.answer(found[np.argsort(order)])
        found[~model.lives[:, [model.unknowns.index(jet.field) for jet in jets]][zones]] = np.nan
        return found


class Comparison(NamedTuple):
    """A coarser solution. The finer one's error is about this ``share`` of their difference."""

    snapshot: Snapshot
    share: float
