"""What the instruments would read, by a surrogate. Not collective."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Functional
from gpmpi.gp.prediction import Interpolation
from gpmpi.inference.reduced.sought import Changes
from gpmpi.inference.reduced.surrogate import Knot, Surrogate
from gpmpi.inference.reduced.tangents import ThroughFields
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.model.observations import Observed
from gpmpi.results.between import blend
from gpmpi.results.snapshot import jets_by_unknown
from gpmpi.spatial.cloud import Cloud


class _Table:
    """One table's readings, which are kriged in space and interpolated between the knots."""

    def __init__(self, surrogate: Surrogate, observed: Observed) -> None:
        model = self._model = surrogate.model
        self._coordinates = observed.coordinates
        measured = model.scope.expression("observations.of", observed.of)
        self._jets = jets_by_unknown(model, [measured])
        slopes = [partial([measured], jet.symbol)[0] for jet in self._jets]
        self._formula = Formula([measured, *slopes])
        self._measured = measured
        in_space = observed.coordinates[:, : model.dimension]
        self._places, self._place_of = np.unique(in_space, axis=0, return_inverse=True)
        self._zones = model.zones_for([measured], self._places)
        self._stencils: dict[Cloud, Interpolation] = {}

        count = len(observed.values)
        knots, weights = np.zeros((count, 1), int), np.ones((count, 1))
        if surrogate.times:
            times = np.array(surrogate.times)
            knots, weights = blend(times, times, surrogate.pieces, observed.coordinates[:, -1])
        rows = np.arange(count).repeat(knots.shape[1])
        shape = (len(surrogate.times) or 1, count)
        self._by_knot = coo_array((weights.ravel(), (knots.ravel(), rows)), shape).tocsr()
        self._by_knot.eliminate_zeros()

    def blank(self, count: int) -> Floats:
        """Return room for the jets at each reading, and for so many changes of them."""
        return np.zeros((len(self._jets), len(self._coordinates), 1 + count))

    def _stencils_for(self, knot: Knot) -> Interpolation:
        cloud = knot.level.cloud
        if cloud not in self._stencils:
            dimension = self._model.dimension
            wanted = dict.fromkeys(Functional.derivative(j.orders[:dimension]) for j in self._jets)
            self._stencils[cloud] = Interpolation(
                cloud, self._places, self._zones, knot.kernel, knot.reach, tuple(wanted)
            )
        return self._stencils[cloud]

    def add(self, number: int, knot: Knot, sums: Floats) -> None:
        """Add what the knot of this number gives to the jets."""
        own = slice(*self._by_knot.indptr[number : number + 2])
        rows = self._by_knot.indices[own]
        if not (len(rows) and self._jets):
            return
        stencils = self._stencils_for(knot)
        orders = list(dict.fromkeys(jet.orders for jet in self._jets))
        for jet, sum_ in zip(self._jets, sums, strict=True):
            k = self._model.unknowns.index(jet.field)
            found = stencils(np.column_stack([knot.values[:, k], knot.changes[:, k]]))
            at_rows = found[self._place_of[rows], orders.index(jet.orders)]
            sum_[rows] += self._by_knot.data[own, None] * at_rows

    def readings(self, jets: Floats, changes: Changes | None) -> Floats:
        """Return a row for each reading: its value, and then its changes."""
        given = {jet.symbol: own[:, 0] for jet, own in zip(self._jets, jets, strict=True)}
        values, *slopes = self._model.scope.evaluate(self._formula, self._coordinates, given).T
        count = jets.shape[2] - 1
        moved = np.zeros((len(values), count))
        if changes is not None:
            at = self._coordinates
            (moved,) = ThroughFields(self._model, [self._measured], at, changes)(at, given)
        for slope, own in zip(slopes, jets, strict=True):
            moved += slope[:, None] * own[:, 1:]
        return np.column_stack([values, moved])


def with_errors(knot: Knot, estimate: Floats) -> Knot:
    """Return it with two changes that together have this RMS: a shift, and one of its contrast."""
    level = knot.level
    centred = (knot.values - (knot.values * level.shares).sum(axis=0)) * level.layout.support
    contrast = centred / np.maximum(level.rms(centred), np.finfo(float).tiny)
    changes = np.stack([level.layout.support, contrast], axis=2)
    return knot._replace(changes=changes * (estimate / np.sqrt(2))[:, None])


class Sensors:
    """Those of all the tables, one after another. Each question costs a solve."""

    def __init__(self, surrogate: Surrogate, observations: Iterable[Observed]) -> None:
        self.surrogate = surrogate
        self._tables = [_Table(surrogate, observed) for observed in observations]

    def _read(self, knots: Iterable[Knot], changes: Changes | None, count: int) -> Floats:
        sums = [table.blank(count) for table in self._tables]
        for number, knot in enumerate(knots):
            for table, own in zip(self._tables, sums, strict=True):
                table.add(number, knot, own)
        pairs = zip(self._tables, sums, strict=True)
        return np.concatenate([table.readings(own, changes) for table, own in pairs])

    def readings(self) -> Floats:
        return self._read(self.surrogate.knots(), None, 0)[:, 0]

    def changes(self, changes: Changes) -> Floats:
        """Return those of the readings, for some of the sought fields: a column for each."""
        return self._read(self.surrogate.knots(changes), changes, changes.count)[:, 1:]

    def errors(self, estimate: Floats) -> Floats:
        """Return likewise what errors of this size in the unknowns would do to the readings."""
        knots = (with_errors(knot, estimate) for knot in self.surrogate.knots())
        return self._read(knots, None, 2)[:, 1:]
