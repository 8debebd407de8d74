"""What stays continuous across an interface, from the equations as typed. Not collective.

An equation holds across it if nothing that it differentiates jumps there. For -div(k grad(u)) = f
that is the normal flux, k dn(u), and what that differentiates in turn: u. A factor that stands
outside the derivatives is no part of the flux, so k lap(u) = f leaves dn(u) continuous.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sympy import Add, Expr, S, Symbol, sqrt

from gpmpi.language.algebra import number
from gpmpi.language.calculus import partial
from gpmpi.language.symbols import Jet, Positive, Where, jets_in, normal, on_twins, symbols_in
from gpmpi.language.unexpanded import Unexpanded
from gpmpi.model.deltas import Sheet
from gpmpi.model.equations import Row, Statement, spatial_order
from gpmpi.model.materials import Materials
from gpmpi.model.rules import Equation

_ON_A_SHEET = 1e-6  # Of the domain. A period's ends may part the same zones as a sheet does.


class _Term(NamedTuple):
    """A ``factor`` times the standing derivative ``symbol``, of something of this ``order``."""

    symbol: Symbol
    factor: Expr
    order: int


class Continuity:
    """Gives the jumps that vanish by default. Twin 1 is across from the zone that they are for."""

    def __init__(self, scope: Unexpanded, materials: Materials) -> None:
        self._scope = scope
        self._materials = materials
        self._dimension = len(materials.region.names)
        self._written: dict[tuple[str, int], Expr] = {}

    def _order(self, expression: Expr) -> int:
        return spatial_order([Equation("", expression)], self._scope.unknowns, self._dimension)

    def _as_written(self, statement: Statement) -> Expr:
        key = (statement.label, statement.component)
        if key not in self._written:
            self._written[key] = statement.written(self._scope, self._materials.region)
        return self._written[key]

    def _standing_in(self, expression: Expr) -> list[Symbol]:
        return sorted(symbols_in([expression]) & self._scope.standing.keys(), key=str)

    def _terms(self, written: Expr) -> tuple[list[_Term], list[_Term]]:
        """Return the terms of the highest order, and the others."""
        terms = [
            _Term(
                symbol, partial([written], symbol)[0], self._order(self._scope.standing[symbol].of)
            )
            for symbol in self._standing_in(written)
        ]
        highest = max((term.order for term in terms), default=0)
        return [t for t in terms if t.order == highest], [t for t in terms if t.order < highest]

    def _fields(self, terms: list[_Term]) -> set[str]:
        operands = [self._scope.standing[term.symbol].of for term in terms]
        return {jet.field for jet in jets_in(operands, self._scope.unknowns)}

    def _flux(self, written: Expr, zone: int | None) -> Expr:
        """Return the normal flux, still as written. With a ``zone``, it serves for both sides.

        A plain slope of lower order is transport, and no flux, unless it is of another unknown, as
        a pressure is. That must balance the viscous term with its factor, which then counts.
        """
        scope = self._scope
        leading, lower = self._terms(written)
        own = self._fields(leading)
        lower = [term for term in lower if not self._standing_in(term.factor)]
        pressures = [term for term in lower if term.factor.is_Number and self._fields([term]) - own]
        carried = [term for term in lower if not scope.written[term.symbol].is_Symbol]
        terms = dict.fromkeys([*leading, *pressures, *carried])
        factors = [term.factor for term in terms]
        if zone is not None and not pressures:
            factors = self._materials.in_zone(factors, zone)
        return Add(
            *(
                factor * normal(scope.standing[term.symbol].axis) * scope.written[term.symbol]
                for term, factor in zip(terms, factors, strict=True)
            )
        )

    def _note_lost(self, statement: Statement) -> None:
        """Data that are differentiated other than in the flux must not jump. The model checks."""
        scope = self._scope
        leading, lower = self._terms(self._as_written(statement))
        pending = [term.symbol for term in lower if self._standing_in(term.factor)]
        pending += self._standing_in(Add(*(scope.written[term.symbol] for term in leading + lower)))
        while pending:
            symbol = pending.pop()
            of, axis = scope.standing[symbol]
            if self._order(of) < 0:
                scope.unbroken.append((of, axis, statement.label))
            pending += self._standing_in(scope.written[symbol])

    def _is_quasilinear(self, written: Expr) -> bool:
        leading, _ = self._terms(written)
        highest = {term.symbol for term in leading}
        return not symbols_in(term.factor for term in leading) & highest

    def _inner(self, flux: Expr, zone: int) -> Iterator[Expr]:
        """Yield what a flux differentiates, and what is continuous within that."""
        for operand in dict.fromkeys(self._scope.written[each] for each in self._standing_in(flux)):
            if self._order(self._scope.expanded(operand)) < 0:
                continue
            yield operand
            if self._standing_in(operand):
                inner = self._flux(operand, zone)
                yield inner
                yield from self._inner(inner, zone)

    def _jump(self, own: Expr, across: Expr, zones: tuple[int, int]) -> Expr:
        here, there = (
            self._materials.in_zone([self._scope.expanded(written)], zone)[0]
            for written, zone in zip((own, across), zones, strict=True)
        )
        return on_twins([there], self._scope.unknowns, {0: 1})[0] - here

    def _source(self, sheet: Sheet, zones: tuple[int, int]) -> Expr:
        """Return what a sheet adds to the jump in the flux."""
        region = self._materials.region
        if len({region.zones.truths[zone].get(Positive(sheet.gap)) for zone in zones}) == 1:
            return S.Zero
        coordinates = self._scope.coordinates[: self._dimension]
        steepness = sqrt(Add(*(partial([sheet.gap], x)[0] ** 2 for x in coordinates)))
        (strength,) = self._materials.in_zone([sheet.strength / steepness], zones[0])
        if not region.periodic.any():
            return strength
        near = number(_ON_A_SHEET * float((region.high - region.low).max())) * steepness
        return Where(Positive(near**2 - sheet.gap**2), strength, S.Zero)

    def _of_a_smooth_solution(self, statement: Statement, zones: tuple[int, int]) -> list[Expr]:
        """For an equation with no flux, as Monge and Ampère's: the values and normal slopes."""
        leading, _ = self._terms(self._as_written(statement))
        values = [
            Jet(name, (0,) * len(self._scope.coordinates)) for name in sorted(self._fields(leading))
        ]
        axes = range(self._dimension if leading[0].order else 0)
        slopes = [Add(*(normal(k) * jet.along(k).symbol for k in axes)) for jet in values]
        return [self._jump(each, each, zones) for each in (*(j.symbol for j in values), *slopes)]

    def has_jumping_factor(self, statement: Statement, zones: tuple[int, int]) -> bool:
        """Tell whether one outside the derivatives differs between the zones, as in k lap(u)."""
        leading, _ = self._terms(self._as_written(statement))
        factors = [term.factor for term in leading if term.order > 0]
        here, there = (self._materials.in_zone(factors, zone) for zone in zones)
        return set(zones) <= set(statement.zones) and here != there

    def jumps(self, row: Row, zones: tuple[int, int]) -> list[Expr]:
        """Return those for one equation, of lowest order first, if it holds on both sides."""
        own, across = (next((s for s in row if zone in s.zones), None) for zone in zones)
        if own is None or across is None:
            return []
        written = self._as_written(own)
        if not self._is_quasilinear(written):
            return self._of_a_smooth_solution(own, zones)
        if own is across:
            flux = other = self._flux(written, zones[0])
        else:
            flux, other = self._flux(written, None), self._flux(self._as_written(across), None)
        self._note_lost(own)
        self._note_lost(across)
        sources = Add(*(own.sign * self._source(sheet, zones) for sheet in own.sheets))
        inner = [self._jump(each, each, zones) for each in self._inner(flux, zones[0])]
        return [*inner[::-1], self._jump(flux, other, zones) + sources]
