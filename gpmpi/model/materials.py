"""Cutting a domain into zones, within each of which the equations are smooth. Not collective.

It is cut by its regions, and by each condition of place that a ``where`` in the equations tests.
"""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from sympy import Expr, S

from gpmpi.arrays import Flags, Floats
from gpmpi.errors import InputError, excerpt, suggest
from gpmpi.geometry.boundary import joined_parts, zones_across
from gpmpi.geometry.csg import Csg, Workshop, leaves
from gpmpi.geometry.level_sets import Conditions
from gpmpi.geometry.region import Region
from gpmpi.geometry.zones import INNER, Piece, Truths, Zones, split
from gpmpi.language.scope import Scope
from gpmpi.language.symbols import (
    Both,
    Condition,
    Negation,
    Positive,
    region_symbol,
    settled,
    substitute,
    truth_of,
)

MOST_ZONES = 100  # Each has rules of its own, which cost a few milliseconds in every step.
REST = "default"  # In place of a region's name: what is in none.
_UNROUND = 0.4137
_STEP = 2e-8  # Of the domain: well above rounding, and below the finest spacing.
_STEP_IN_TOLERANCES = 8.0


def _replacements(truths: Truths) -> dict[Expr, Expr]:
    """The keys of regions are their names, and those of other tests their conditions."""
    return {
        region_symbol(key) if isinstance(key, str) else key: (
            S(int(truth)) if isinstance(key, str) else settled(truth)
        )
        for key, truth in truths.items()
    }


@dataclass(frozen=True, eq=False)
class Materials:
    """What is true in each zone of a ``region``."""

    region: Region

    def __len__(self) -> int:
        return len(self.region.zones)

    @cached_property
    def _replacements(self) -> list[dict[Expr, Expr]]:
        """A condition that cuts nothing stays as it is, since it may still fail on the boundary."""
        zones = self.region.zones
        names = dict.fromkeys(self.region.regions, False)
        return [
            _replacements(
                names | {k: t for k, t in truths.items() if k in zones.tests or k in names}
            )
            for truths in zones.truths
        ]

    def in_zone(self, expressions: Iterable[Expr], zone: int) -> list[Expr]:
        """Return the expressions as they are in one zone."""
        replacements = self._replacements[zone]
        return substitute(expressions, replacements) if replacements else list(expressions)

    def by_zone(self, expressions: Iterable[Expr]) -> list[Expr]:
        """Return all the distinct forms that the expressions take in the zones."""
        expressions = list(expressions)
        forms = (form for zone in range(len(self)) for form in self.in_zone(expressions, zone))
        return list(dict.fromkeys(forms))

    def name_of(self, zone: int) -> str:
        """Return the first region that holds a zone."""
        truths = self.region.zones.truths[zone]
        return next((name for name in self.region.regions if truths.get(name)), REST)

    def title(self, zone: int) -> str:
        """Return a name for a zone alone."""
        name = self.name_of(zone)
        is_alone = name != REST and len(self.zones_in(name)) == 1
        return name if is_alone else f"zone {zone + 1}" + (f" (in {name})" * (name != REST))

    def zones_in(self, name: str) -> list[int]:
        """Return the zones of a region, or raise InputError if there is none of that name."""
        if name == REST:
            return [zone for zone in range(len(self)) if self.name_of(zone) == REST]
        if name not in self.region.regions:
            known = [*self.region.regions, REST]
            raise InputError(f"{excerpt(name)} is not a region. {suggest(name, known)}")
        return [zone for zone, truths in enumerate(self.region.zones.truths) if truths.get(name)]

    def holds(self, name: str, points: Floats) -> Flags:
        """Tell which points are in a region."""
        return np.isin(self.region.zones.of(points), self.zones_in(name))

    def condition(self, zones: Iterable[int]) -> Expr:
        """Return one that holds in just these zones, which must make up some regions."""

        def alike(zone: int) -> Expr:
            truths = self.region.zones.truths[zone]
            tests = {name: Positive(region_symbol(name)) for name in self.region.regions}
            return Both(*(t if truths.get(name) else Negation(t) for name, t in tests.items()))

        return Negation(Both(*dict.fromkeys(Negation(alike(zone)) for zone in zones)))

    def sample(self, zone: int) -> Floats:
        """Return a point in or on a zone, shape (1, d), that is unlikely to be special."""
        if len(self) == 1:
            return (self.region.low + _UNROUND * (self.region.high - self.region.low))[None]
        vertices = self.region.zones.bodies[zone].body.vertices
        return (_UNROUND * vertices.mean(axis=0) + (1 - _UNROUND) * vertices[-1])[None]


def _outermost_test(scope: Scope, expressions: Sequence[Expr], skipped: set[Expr]) -> Expr | None:
    """Return the first condition of place that decides a branch, outside any other condition."""
    pending = list(expressions)[::-1]
    seen = set(skipped)
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, Condition) and scope.is_in_space(node):
            if truth_of(node) is None:
                return node
        elif not isinstance(node, Positive):
            pending.extend(node.args[::-1])
    return None


class _Cutter:
    """Cuts the ``pieces`` of a region ever finer."""

    def __init__(self, region: Region, scope: Scope) -> None:
        self._region = region
        self._scope = scope
        self._size = float((region.high - region.low).min())
        self._conditions = Conditions(scope.coordinates[: len(region.names)])
        shapes = [leaf for volume in region.regions.values() for leaf in leaves(volume)]
        self._workshop = Workshop(region.window, [region.outer, *region.holes, *shapes])
        self._tests: dict[Hashable, Csg] = {}
        self.pieces = [Piece(region.whole(self._workshop), {})]

    def _split(self, piece: Piece, key: Hashable, test: Csg) -> list[Piece]:
        halves = split(self._workshop, piece, key, test, self._size)
        if len(halves) > 1:
            self._tests[key] = test
        return halves

    def by_regions(self, first_wins: bool) -> None:
        for name, test in self._region.regions.items():
            pieces = []
            for piece in self.pieces:
                is_taken = first_wins and any(piece.truths.values())
                pieces += [piece] if is_taken else self._split(piece, name, test)
            self.pieces = pieces
            if not any(piece.truths.get(name) for piece in pieces):
                raise InputError(
                    f"The region '{name}' holds no part of the domain, or earlier regions have "
                    "taken all of it. The first that holds a point wins, so list small ones first."
                )
            if len(pieces) > MOST_ZONES:
                raise InputError(f"The regions pass the limit of {MOST_ZONES}. Merge some.")

    def by_conditions(self, expressions: Sequence[Expr]) -> None:
        """Stop at the limit, and leave the other conditions to be sampled at the points."""
        names = dict.fromkeys(self._region.regions, False)
        skipped: set[Expr] = set()
        k = 0
        while k < len(self.pieces) < MOST_ZONES:
            piece = self.pieces[k]
            left = substitute(expressions, _replacements(names | dict(piece.truths)))
            condition = _outermost_test(self._scope, left, skipped)
            if condition is None:
                k += 1
                continue
            skipped.add(condition)
            with suppress(InputError):  # It has too many comparisons.
                self.pieces[k : k + 1] = self._split(
                    piece, condition, self._conditions.volume(condition)
                )
                skipped.remove(condition)

    def zones(self) -> Zones:
        region = self._region
        truths = tuple(piece.truths for piece in self.pieces)
        if len(truths) == 1:
            return Zones(truths)
        step = _STEP * (region.high - region.low) + _STEP_IN_TOLERANCES * self._workshop.tolerance
        bodies = tuple(self._workshop.solid(piece.body, region.parts) for piece in self.pieces)
        in_domain = partial(region.inside, margin=0 * step, outward=True)
        return Zones(truths, bodies, self._tests, step, in_domain)


def _meeting(region: Region) -> list[tuple[int, int]]:
    """Return each pair of zones that have an interface, with the later one first."""
    pairs = set()
    for zone, body in enumerate(region.zones.bodies):
        places, _, parts, normals, _ = body.on_each_facet().samples
        is_inner = np.isin(parts[:, 0], [INNER, *joined_parts(region)])
        across = zones_across(region, places[is_inner], normals[is_inner, 0])
        pairs |= {
            (max(zone, k), min(zone, k)) for k in np.unique(across).tolist() if 0 <= k != zone
        }
    return sorted(pairs)


def divided(region: Region, scope: Scope, expressions: Sequence[Expr], is_declared: bool) -> Region:
    """Return the region with its zones, or raise InputError.

    Conditions in the first ``expressions`` come first. Declared regions do not overlap.
    """
    outside = substitute(expressions, _replacements(dict.fromkeys(region.regions, True)))
    has_tests = _outermost_test(scope, outside, set()) is not None
    if region.flaw or region.outer.solid() is None or not (region.regions or has_tests):
        return region
    if not has_tests and all(volume is region.outer for volume in region.regions.values()):
        return region.divided(Zones((dict.fromkeys(region.regions, True),)), {})
    cutter = _Cutter(region, scope)
    cutter.by_regions(is_declared)
    cutter.by_conditions(expressions)
    zones = cutter.zones()
    unnamed = Materials(region.divided(zones, {}))
    pairs = _meeting(unnamed.region)
    return region.divided(zones, {p: " and ".join(map(unnamed.title, p[::-1])) for p in pairs})
