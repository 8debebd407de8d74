"""The conditions between zones: those of [interfaces], and continuity for the rest. Not collective.

They are written for the later zone, with its outward normal. Twin 1 is the zone across.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sympy import Expr

from gpmpi.arrays import Flags
from gpmpi.errors import InputError, excerpt
from gpmpi.inputs.problem import Interface, Problem
from gpmpi.language.definitions import reading
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import (
    FIRST,
    SECOND,
    Jet,
    Side,
    jets_in,
    nodes,
    normal,
    on_twins,
    substitute,
)
from gpmpi.language.unexpanded import Unexpanded
from gpmpi.model.continuity import Continuity
from gpmpi.model.equations import Equations, Row, scalar_equations
from gpmpi.model.materials import Materials
from gpmpi.model.rules import Equation


class Facing(NamedTuple):
    """One ``part`` of an interface ``between`` two regions, and the twin in the ``first``."""

    part: int
    between: Sequence[str]
    first: int


@dataclass(frozen=True, eq=False)
class Interfaces:
    """The parts of each entry of [interfaces], and where each unknown ``lives``.

    Reading their conditions leaves ``notes`` on any that may not be what was meant.
    """

    materials: Materials
    unknowns: Sequence[str]
    lives: Flags
    facings: Mapping[str, list[Facing]]
    notes: set[str] = field(default_factory=set)

    def zones(self, part: int) -> tuple[int, int]:
        """Return those of twins 0 and 1."""
        region = self.materials.region
        return region.interfaces[part - region.first_interface]

    def is_alive(self, jet: Jet, part: int) -> bool:
        return bool(self.lives[self.zones(part)[jet.twin], self.unknowns.index(jet.field)])

    def _on_side(self, expression: Expr, facing: Facing, twin: int) -> Expr:
        zone = self.zones(facing.part)[twin]
        return on_twins(self.materials.in_zone([expression], zone), self.unknowns, {0: twin})[0]

    def resolved(self, expression: Expr, facing: Facing) -> Expr:
        """Return an expression in the twins, or raise InputError if it reads one that is absent.

        Outside jump() and side() it is read in the first region, or where its unknowns live.
        """
        first, second = facing.between
        twins = {FIRST: facing.first, SECOND: 1 - facing.first}
        twins |= {first: twins[FIRST], second: twins[SECOND]}
        sides = {}
        for node in (node for node in nodes([expression]) if isinstance(node, Side)):
            of, name = node.args
            if name.name not in twins or of.has(Side):
                raise InputError(f"side() takes {first} or {second}, and cannot hold another.")
            sides[node] = self._on_side(of, facing, twins[name.name])
        outside = jets_in(substitute([expression], dict.fromkeys(sides, normal(0))), self.unknowns)
        usual = facing.first
        if not all(self.is_alive(jet._replace(twin=usual), facing.part) for jet in outside):
            usual = 1 - usual
        moved = {
            jet.symbol: jet._replace(twin=twin).symbol
            for jet in outside
            for twin in (1 - usual, usual)
            if self.is_alive(jet._replace(twin=twin), facing.part)
        }
        (whole,) = substitute([expression], moved | sides)
        (whole,) = self.materials.in_zone([whole], self.zones(facing.part)[usual])
        for jet in jets_in([whole], self.unknowns):
            if not self.is_alive(jet, facing.part):
                title = self.materials.title(self.zones(facing.part)[jet.twin])
                raise InputError(
                    f"{jet.field} has no equation in {title}, so it has no value there."
                )
        axes = range(len(self.materials.region.names) if facing.first else 0)
        return substitute([whole], {normal(axis): -normal(axis) for axis in axes})[0]


def _facings(materials: Materials, name: str, keys: Interface) -> list[Facing]:
    region = materials.region
    if region.groups.get(name) or name in region.regions:
        raise InputError(
            f"The interface {excerpt(name)} has the name of a part or a region. Rename it."
        )
    with reading(f"interfaces.{name}.between", ""):
        first, second = map(materials.zones_in, keys.between)
        found = [
            Facing(part, keys.between, twin)
            for part, zones in enumerate(region.interfaces, region.first_interface)
            for twin in (0, 1)
            if zones[twin] in first and zones[1 - twin] in second
        ]
        if not found or set(first) & set(second):
            raise InputError(f"{' and '.join(keys.between)} do not meet. Name two regions that do.")
    return found


def read_interfaces(problem: Problem, materials: Materials, lives: Flags) -> Interfaces:
    """Return them, or raise InputError if an entry's regions are unknown or do not meet."""
    facings = {name: _facings(materials, name, keys) for name, keys in problem.interfaces.items()}
    return Interfaces(materials, problem.unknowns, lives, facings)


def _displaced(given: Expr, defaults: list[Expr], interfaces: Interfaces, part: int) -> Expr | None:
    """Return the default that a condition stands in for.

    One that compares the two sides' values, or slopes, replaces the continuity of those. One that
    fixes a value frees the flux, and the other way round.
    """
    unknowns = interfaces.unknowns
    dimension = len(interfaces.materials.region.names)

    def order(jet: Jet) -> int:
        return sum(jet.orders[:dimension])

    def leading(residual: Expr) -> set[tuple[str, int]]:
        jets = jets_in([residual], unknowns)
        highest = max(map(order, jets))
        return {(jet.field, highest) for jet in jets if order(jet) == highest}

    jets = jets_in([given], unknowns)
    own, across = ({(j.field, order(j)) for j in jets if j.twin == twin} for twin in (0, 1))
    if compared := own & across:
        highest = max(level for _, level in compared)
        wanted = {each for each in compared if each[1] == highest}
    elif all(interfaces.is_alive(jet._replace(twin=1 - jet.twin), part) for jet in jets):
        top = {name: level for each in defaults for name, level in sorted(leading(each))}
        wanted = {(name, top.get(name, 0) - level) for name, level in leading(given)}
    else:
        return None
    names = {name for name, _ in wanted}
    alike = [each for each in defaults if leading(each) & wanted]
    related = [each for each in defaults if names & {name for name, _ in leading(each)}]
    return next(iter(alike + related), None)


def interface_conditions(
    problem: Problem, scope: Scope, interfaces: Interfaces, rows: Sequence[Row]
) -> tuple[Equations, ...]:
    """Return those of each interface between two zones. Raises InputError for a faulty one."""
    materials = interfaces.materials
    region = materials.region
    given: dict[int, list[Equation]] = {}
    for name, keys in problem.interfaces.items():
        label = f"interfaces.{name}"
        for text in keys.conditions:
            for residual in scalar_equations(scope, label, text, Side):
                for facing in interfaces.facings[name]:
                    with reading(label, text):
                        condition = Equation(label, interfaces.resolved(residual, facing))
                    given.setdefault(facing.part, []).append(condition)
    continuity = Continuity(Unexpanded(scope), materials) if region.interfaces else None
    entries = []
    for part, zones in enumerate(region.interfaces, region.first_interface):
        assert continuity is not None
        jumps = dict.fromkeys(jump for row in rows for jump in continuity.jumps(row, zones))
        read = {jump: jets_in([jump], scope.unknowns) for jump in jumps}
        defaults = [
            jump
            for jump, jets in read.items()
            if jets and all(interfaces.is_alive(j, part) for j in jets)
        ]
        for _, residual in given.get(part, []):
            if (displaced := _displaced(residual, defaults, interfaces, part)) is not None:
                defaults.remove(displaced)
        interfaces.notes.update(
            f"in {statement.label} a factor that jumps stands outside the derivatives, so it is no "
            "part of the flux between regions. For conduction write div(k*grad(u)), not k*lap(u)."
            for row in rows
            for statement in row
            if part not in given and continuity.has_jumping_factor(statement, zones)
        )
        label = f"continuity between {region.parts[part]}"
        entries.append((*given.get(part, []), *(Equation(label, jump) for jump in defaults)))
    return tuple(entries)
