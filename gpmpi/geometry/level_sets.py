"""Volumes that are given by a condition on the coordinates. Not collective.

Each comparison is a smooth surface, so that there are corners only where two of them meet.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from sympy import Expr, Mul, Symbol, expand_mul

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.booleans import simplified
from gpmpi.geometry.cells import grid
from gpmpi.geometry.csg import All, Csg, Either, Not
from gpmpi.geometry.facets import TINY
from gpmpi.geometry.marching import contour
from gpmpi.geometry.polyhedra import Polyhedron, cuboid, intervals, turned
from gpmpi.geometry.shapes import Face, Faced, Surface
from gpmpi.language.calculus import partial as slopes_in
from gpmpi.language.formula import Formula
from gpmpi.language.intervals import Interval, enclose
from gpmpi.language.symbols import Both, Negation, Positive, Where, nodes, substitute, symbols_in

_MOST_COMPARISONS = 64  # In a condition, with abs, max and min written out.
_SHORT = 40  # Terms. A longer function is not expanded, which could take without end.
_MOST_NODES = {1: 20_000, 2: 60_000, 3: 60_000}  # By dimension, of the grid that finds a surface.
_MOST_HALVINGS = 26
_OFF_ROUND = np.array([[-0.0137], [0.0291]])  # Of a window: keeps the grid's nodes off the surface.
_COARSENING = 2e-3  # Of its size: how far the polyhedron for a surface in 3-D may be from it.
_FARTHEST = 1e9  # From the origin, for a shape that has no box,
_NEAREST = 1e-9  # and the least distance from it that the search for the shape tells apart.
_MOST_CELLS = 40_000  # In that search.
_TIGHTENINGS = 3


def _halved(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return the corners of boxes that are half as long as these, along every axis."""
    upper = grid([np.arange(2)] * low.shape[1])[:, None] == 1
    middle = (low + high) / 2
    shape = (-1, low.shape[1])
    return np.where(upper, middle, low).reshape(shape), np.where(upper, high, middle).reshape(shape)


def _truth(condition: Expr, coordinates: Sequence[Symbol], low: Floats, high: Floats) -> Interval:
    """Tell in which boxes a condition certainly holds (``low``), and in which it may (``high``)."""
    known: dict[Expr, Interval] = dict(zip(coordinates, map(Interval, low.T, high.T), strict=True))
    bounds = enclose(list(nodes([condition])), known)[condition]
    return Interval(*(np.broadcast_to(end == 1, len(low)) for end in bounds))


class LevelSet(Faced, Surface):
    """Where a smooth ``function`` of the ``coordinates`` is positive."""

    def __init__(self, function: Expr, coordinates: Sequence[Symbol]) -> None:
        self._function = function
        self._coordinates = coordinates
        slopes = [slopes_in([function], symbol)[0] for symbol in coordinates]
        self._value = Formula([function])
        self._with_slopes = Formula([function, *slopes])
        self._is_flat = not symbols_in(slopes)
        self._polyhedra: dict[bytes, Polyhedron] = {}

    def _at(self, formula: Formula, points: Floats) -> Floats:
        return formula(dict(zip(self._coordinates, points.T, strict=True)), len(points))

    def _holds(self, points: Floats) -> Flags:
        return self._at(self._value, points)[:, 0] > 0

    def inside(self, points: Floats, margin: Floats, outward: bool) -> Flags:
        if not margin.any():
            values = self._at(self._value, points)[:, 0]
            return values >= 0 if outward else values > 0
        table = self._at(self._with_slopes, points)
        reach = (np.nan_to_num(np.abs(table[:, 1:]), posinf=0.0) * margin).max(axis=1)
        return table[:, 0] >= -reach if outward else table[:, 0] > reach

    def heights(self, points: Floats, pieces: Ints) -> tuple[Floats, Floats]:
        table = np.nan_to_num(self._at(self._with_slopes, points), posinf=0.0, neginf=0.0)
        steepness = np.linalg.norm(table[:, 1:], axis=1, keepdims=True)
        table /= -np.where(steepness > 0, steepness, np.inf)
        return table[:, 0], table[:, 1:]

    @property
    def faces(self) -> list[Face]:
        return [Face(0) if self._is_flat or len(self._coordinates) == 1 else Face(0, self)]

    def _half_space(self, window: Floats) -> Polyhedron:
        """Return a box that has one face on the plane, and holds the rest of the window."""
        unit = np.ptp(window, axis=0)
        middle = window.mean(axis=0)
        value, *slopes = self._at(self._with_slopes, middle[None])[0]
        scaled = np.array(slopes) * unit
        steepness = max(float(np.linalg.norm(scaled)), TINY)
        axes = np.linalg.svd(scaled[None])[2]
        axes[0] = scaled / steepness if scaled.any() else axes[0]
        low = np.full(len(unit), -2.0)  # The window's corners are within 1 of its middle.
        high = -low
        low[0] = np.clip(-value / steepness, -2.0, 1.5)
        box = cuboid(low, high)
        vertices = middle + box.vertices @ axes * unit
        if len(unit) == 1:
            return intervals(np.sort(vertices, axis=0), np.zeros(2, np.int64))
        return Polyhedron.of(vertices, turned(box.cells, np.linalg.det(axes) < 0))

    def _lines(self, window: Floats) -> list[Floats]:
        """Return those of a grid that is fine wherever the surface may be."""
        low, high = window[:, None]
        lines = list(window.T)
        for _ in range(_MOST_HALVINGS):
            low, high = _halved(low, high)
            finer = [np.unique(np.r_[line, low[:, k], high[:, k]]) for k, line in enumerate(lines)]
            if np.prod([len(line) for line in finer]) > _MOST_NODES[len(lines)]:
                break
            lines = finer
            always, ever = _truth(Positive(self._function), self._coordinates, low, high)
            low, high = low[ever & ~always], high[ever & ~always]
        return lines

    def _contour(self, window: Floats) -> Polyhedron:
        body = contour(self._holds, self._lines(window + _OFF_ROUND * np.ptp(window, axis=0)))
        if len(window.T) < 3 or len(body.cells) == 0:
            return body
        is_within = ((body.vertices > window[0]) & (body.vertices < window[1])).all(axis=1)
        size = np.ptp(body.vertices[is_within] if is_within.any() else window, axis=0)
        return simplified(body, _COARSENING * float(np.median(size)))

    def polyhedron(self, window: Floats, covering: bool) -> Polyhedron:
        key = window.tobytes()
        if key not in self._polyhedra:
            self._polyhedra[key] = (self._half_space if self._is_flat else self._contour)(window)
        return self._polyhedra[key]


def _ratio(first: Expr, second: Expr) -> float:
    """Return the number by which the first is a multiple of the second, or 0 if it is none."""
    above, below = (expand_mul(each).as_coefficients_dict() for each in (first, second))
    if above.keys() != below.keys():
        return 0.0
    ratios = [float(above[key] / below[key]) for key in above]
    return ratios[0] if np.allclose(ratios, ratios[0], atol=0) else 0.0


def _signed_factors(function: Expr) -> list[Expr]:
    """Return those whose signs give a function's, with any number among the first."""
    number, product = function.as_coeff_Mul()
    powers = [factor.as_base_exp() for factor in Mul.make_args(product)]
    factors = [base for base, exponent in powers if exponent.is_odd]
    return [number * factors[0], *factors[1:]] if factors else []


def _by_cases(function: Expr, branch: Expr, volume_of: Callable[[Expr], Csg]) -> Csg:
    """Return where a function is positive, given a ``Where`` in it."""
    test, *cases = branch.args
    first, second = (substitute([function], {branch: case})[0] for case in cases)
    volumes = [volume_of(Positive(first)), volume_of(Positive(second))]
    is_simple = isinstance(test, Positive) and sum(1 for _ in nodes([function])) < _SHORT
    if is_simple and (ratio := _ratio(first - second, test.args[0])):
        return (Either if ratio > 0 else All)(tuple(volumes))  # The larger, or the smaller.
    chosen = volume_of(test)
    return Either((All((chosen, volumes[0])), All((Not(chosen), volumes[1]))))


class Conditions:
    """Turns conditions on these ``coordinates`` into volumes. Equal comparisons share a surface."""

    def __init__(self, coordinates: Sequence[Symbol]) -> None:
        self._coordinates = coordinates
        self._level_sets: dict[Expr, LevelSet] = {}

    def volume(self, condition: Expr) -> Csg:
        """Return where a condition holds. Raises InputError if it has too many comparisons."""
        return self._volume(condition, [])

    def _volume(self, condition: Expr, made: list[Expr]) -> Csg:
        if isinstance(condition, Both):
            return All(tuple(self._volume(member, made) for member in condition.args))
        if isinstance(condition, Negation):
            return Not(self._volume(condition.args[0], made))
        (function,) = condition.args
        if branches := [node for node in nodes([function]) if isinstance(node, Where)]:
            outermost = branches[-1]
            return _by_cases(function, outermost, partial(self._volume, made=made))
        factors = _signed_factors(function)
        if len(factors) > 1:  # Their surfaces may cross, as on a chessboard.
            first, rest = (self._volume(Positive(f), made) for f in (factors[0], Mul(*factors[1:])))
            return Either((All((first, rest)), All((Not(first), Not(rest)))))
        made.append(function)
        if len(made) > _MOST_COMPARISONS:
            raise InputError(
                f"it passes the limit of {_MOST_COMPARISONS} comparisons for a shape, with abs, "
                "max and min written out. Simplify it."
            )
        if -function in self._level_sets and function not in self._level_sets:
            return Not(self._level_sets[-function])
        if function not in self._level_sets:
            self._level_sets[function] = LevelSet(function, self._coordinates)
        return self._level_sets[function]

    def _searched(self, condition: Expr, low: Floats, high: Floats) -> Floats:
        """Return the bounds of those boxes, or of their pieces, in which a condition may hold."""
        settled = []
        for _ in range(_MOST_HALVINGS):
            always, ever = _truth(condition, self._coordinates, low, high)
            settled += [low[always], high[always]]
            low, high = low[ever & ~always], high[ever & ~always]
            if len(low) << low.shape[1] > _MOST_CELLS:
                break
            low, high = _halved(low, high)
        corners = np.concatenate([*settled, low, high])
        if len(corners) == 0:
            raise InputError("it holds nowhere. Correct it.")
        return np.array([corners.min(axis=0), corners.max(axis=0)])

    def bounds(self, condition: Expr) -> Floats:
        """Return a window that holds all of a condition. Raises InputError if none is found."""
        steps = np.geomspace(_NEAREST, _FARTHEST, 1 + round(np.log10(_FARTHEST / _NEAREST) / 2))
        line = np.r_[-steps[::-1], steps]
        dimension = len(self._coordinates)
        window = self._searched(
            condition, grid([line[:-1]] * dimension), grid([line[1:]] * dimension)
        )
        if np.abs(window).max() >= _FARTHEST:
            raise InputError("it seems to reach without end. Give a box beside it, to bound it.")
        for _ in range(_TIGHTENINGS):
            window = self._searched(condition, *window[:, None])
        return window
