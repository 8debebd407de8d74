"""The parts of equations that can switch or pulse in time, and bounds on them. Not collective.

Sums and products of slow things are slow. So whatever is brief shows in a part that is not a
polynomial: a comparison, a function, a steep power or a source. Each is watched alone, so that
nothing beside it can mask it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sympy import Expr, Mul, Symbol

from gpmpi.arrays import Floats, Ints
from gpmpi.language.intervals import Interval, enclose, hull
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import Both, Jet, Positive, Where, exp, nodes, normal

# Unbounded ones (tan, sinh, cosh) are left out: they make a pulse only inside one of these.
_SHAPING = {"sin", "cos", "exp", "log", "tanh", "erf", "atan", "atan2"}
_STEEPEST_POLYNOMIAL = 16  # A higher power of a slow quantity is a pulse.

# For an unknown, in a part such as exp(-u*t). No formula is likely to be special there.
_STAND_IN = 0.7311

# A product this far below its peak cannot show at any tolerance, whatever its factors do.
_NEGLIGIBLE = 1e-12


class Places(NamedTuple):
    """This rank's points at which some equations hold, with the outward normals there."""

    coordinates: Floats
    normals: Floats


class Reads(NamedTuple):
    """What a node depends on."""

    time: bool = False
    place: bool = False
    unknown: bool = False
    state: bool = False  # A comparison of unknowns, whose outcome only the solution can tell.


def reads_of(scope: Scope, order: list[Expr]) -> dict[Expr, Reads]:
    """Return what each node reads. In ``order``, a node comes after its arguments."""
    *space, time = scope.coordinates
    reads: dict[Expr, Reads] = {}
    for node in order:
        jet = Jet.of(node) if node.is_Symbol else None
        if node.args:
            below = [reads[argument] for argument in node.args]
            unknown = any(each.unknown for each in below)
            compares_unknowns = unknown and isinstance(node, Positive)
            reads[node] = Reads(
                time=any(each.time for each in below),
                place=any(each.place for each in below),
                unknown=unknown,
                state=compares_unknowns or any(each.state for each in below),
            )
        elif jet and jet.field in scope.sources:
            axes = scope.sources[jet.field].axes
            reads[node] = Reads(time=len(space) in axes, place=any(a < len(space) for a in axes))
        elif node in space or (node.is_Symbol and node.name.startswith(("normal:", "region:"))):
            reads[node] = Reads(place=True)
        else:
            reads[node] = Reads(time=node == time, unknown=node.is_Symbol and node != time)
    return reads


def _polynomial(power: Expr) -> bool:
    return bool(power.exp.is_Integer and 0 < power.exp <= _STEEPEST_POLYNOMIAL)


class Forcing:
    """The parts of ``residuals`` that may be brief, which are ``watched``.

    They are those that depend on time alone or, given ``places``, on time and place. A part is live
    where it can matter: not in a branch that is not taken, nor in a factor whose cofactor has died
    away. ``gates`` are those cofactors.
    """

    def __init__(
        self, scope: Scope, residuals: Sequence[Expr], places: Places | None = None
    ) -> None:
        self._scope = scope
        self.places = places
        self._roots = list(residuals)
        every_node = list(nodes(residuals))
        self._reads = reads_of(scope, every_node)
        parts = [part for node in every_node for part in self._parts_at(node)]
        self.watched = list(dict.fromkeys(parts))

        # Only the nodes from the watched parts up to the roots bear on where those are live.
        above = set(self.watched)
        for node in every_node:
            if above.intersection(node.args):
                above.add(node)
        self._graph = [node for node in every_node if node in above]
        self._tests = {
            node: node.args[0]
            for node in self._graph
            if isinstance(node, Where) and self._known(node.args[0])
        }
        self._cofactors = {node: self._cofactors_in(node, above) for node in self._graph}
        self.gates = [gate for gates in self._cofactors.values() for gate in gates.values()]
        self._order = list(nodes([*self.watched, *self._tests.values(), *self.gates]))

    @property
    def count(self) -> int:
        """How many points this rank has. What depends on time alone counts as at one point."""
        return 1 if self.places is None else len(self.places.coordinates)

    @property
    def size(self) -> int:
        """How many arrays one evaluation holds."""
        return len(self._order) + len(self._graph)

    def _known(self, node: Expr) -> bool:
        """Tell whether a node can be bounded here, before there is a solution."""
        reads = self._reads[node]
        return not reads.state and (self.places is not None or not reads.place)

    def _ours(self, node: Expr) -> bool:
        """Tell whether a node varies in time, and by place just if this forcing has places."""
        reads = self._reads[node]
        return self._known(node) and reads.time and reads.place == (self.places is not None)

    def _parts_at(self, node: Expr) -> list[Expr]:
        """Return what must be watched on account of this node."""
        if isinstance(node, Where) and self.places is not None:
            # Each point switches at a time of its own, so only the branches' values count, where
            # they are known.
            in_test = nodes(node.args[:1])
            moving = [each for each in in_test if isinstance(each, Positive) and self._ours(each)]
            return [node] if moving and self._known(node) else moving
        if isinstance(node, Positive):
            shaping = self.places is None
        elif node.is_Pow:
            shaping = not _polynomial(node)
        elif node.is_Symbol:
            shaping = Jet.of(node) is not None
        else:
            shaping = type(node).__name__ in _SHAPING
        return [node] if shaping and self._ours(node) else []

    def is_steep(self, part: Expr) -> bool:
        """Tell whether a part spans orders of magnitude, so that it is judged by its logarithm."""
        if not part.is_Pow:
            return isinstance(part, exp)
        # A low power over places is like the distance to a moving point, whose zero is no pulse.
        low_power = part.exp.is_Number and 0 < part.exp < _STEEPEST_POLYNOMIAL
        return not (low_power and self.places is not None)

    def _cofactors_in(self, node: Expr, watching: set[Expr]) -> dict[Expr, Expr]:
        """Map each factor with a watched part to the other known ones' product, if that varies."""
        if not isinstance(node, Mul | Both):
            return {}
        known = [each for each in node.args if self._known(each) and not self._reads[each].unknown]
        cofactors = {}
        for factor in node.args:
            others = [each for each in known if each != factor]
            if factor in watching and any(self._reads[each].time for each in others):
                cofactors[factor] = node.func(*others)
        return cofactors

    def _symbol(self, symbol: Symbol, points: Ints, times: Interval) -> Interval:
        """Bound a symbol, for each point over a row of ``times``."""
        scope = self._scope
        jet = Jet.of(symbol)
        if self._reads[symbol].unknown:
            return Interval(_STAND_IN, _STAND_IN)
        if symbol == scope.coordinates[-1]:
            return times
        if jet is not None:
            start = self.source(jet, points, times.low)
            end = start if times.high is times.low else self.source(jet, points, times.high)
            return hull(start, end)
        assert self.places is not None
        columns = dict(zip(scope.coordinates, self.places.coordinates.T, strict=False))
        columns |= {normal(axis): column for axis, column in enumerate(self.places.normals.T)}
        values = columns[symbol][points, None]
        return Interval(values, values)

    def source(self, jet: Jet, points: Ints, times: Floats) -> Floats:
        """Return a source at these points, each at its row of ``times``, in the shape of those."""
        at = np.zeros((*times.shape, len(self._scope.coordinates)))
        at[..., -1] = times
        if self.places is not None:
            at[..., :-1] = self.places.coordinates[points, None]
        values = self._scope.sources[jet.field](at.reshape(-1, at.shape[-1]), jet.orders)
        return values.reshape(times.shape)

    def bounds(self, points: Ints, times: Interval) -> dict[Expr, Interval]:
        """Bound the watched parts and the gates, for each point over a row of ``times``.

        A source is known only by its values, and is taken to lie between those at the two ends.
        """
        symbols = {
            node: self._symbol(node, points, times) for node in self._order if node.is_Symbol
        }
        return enclose(self._order, symbols)

    def live(self, bounds: dict[Expr, Interval], peaks: dict[Expr, float]) -> dict[Expr, Any]:
        """Tell where each watched part and gate is live, given the gates' ``peaks``."""
        live: dict[Expr, Any] = dict.fromkeys(self._roots, np.True_)
        gates: dict[Expr, Any] = {}
        for node in reversed(self._graph):
            masks = [live[node]] * len(node.args)
            if node in self._tests:
                test = bounds[self._tests[node]]
                masks[1] = live[node] & (test.high > 0)  # The branch for true,
                masks[2] = live[node] & (test.low < 1)  # and that for false.
            for factor, gate in self._cofactors[node].items():
                audible = ~(bounds[gate].magnitude.high <= _NEGLIGIBLE * peaks[gate])
                masks[node.args.index(factor)] = live[node] & audible
                gates[gate] = live[node]
            for argument, mask in zip(node.args, masks, strict=True):
                live[argument] = live.get(argument, np.False_) | mask
        return gates | live
