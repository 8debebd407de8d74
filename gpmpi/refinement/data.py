"""What the data ask of the points, before anything is solved. All is collective.

Sources, coefficients and boundary values are sampled on cells, which are halved where a polynomial
does not fit them and the misfit matters to their integral. A peak between the samples is found by
interval arithmetic, which bounds a formula on the whole cell.
"""

from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from sympy import Expr, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.cells import Cells, Verdict, grid, subdivided
from gpmpi.language.formula import Formula, separate
from gpmpi.language.intervals import Interval, enclose
from gpmpi.language.symbols import jets_in, nodes, normal, symbols_in
from gpmpi.model.model import Model
from gpmpi.model.rules import Equation
from gpmpi.parallel.collective import Comm, together, total
from gpmpi.spatial.cloud import Metric
from gpmpi.spatial.spacing import Marks

_SAMPLES = 5  # Along each side of a cell, which is as many spacings long.
_LINE = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
# A difference of the highest order above this share of a cell's largest value is unresolved. A
# wave of eight spacings just passes.
_UNRESOLVED = 0.35
_FELT = 0.01  # Likewise. With less, cells twice as long would have done.
# By the dimension of the cells: the share of a datum's integral that one may miss.
_MATTERS = {1: 1e-3, 2: 1e-3, 3: 3e-3}
# Terms that cancel leave rounding, which changes as much when the samples move by this share of a
_JIGGLE = 1e-6  # cell. Anything that is real changes
_NOISE = 300  # so many times less than its highest difference.
_SMALLEST = 1e-7  # Of the domain: the least side of a cell.
_MOST_SEARCHED = 2000  # Cells at once, in which bounds alone suggest a peak. They may be loose.


class Survey(NamedTuple):
    """Some ``data`` of a ``zone``, or of its boundary where one ``entry`` of conditions holds.

    The share of their integrals that a cell may miss is so many times the usual, by its ``laxity``.
    """

    data: list[Expr]
    entry: int | None
    zone: int
    laxity: float = 1.0


def _data_of(model: Model, equations: Iterable[Equation]) -> list[Expr]:
    """Return the parts of the equations that vary with place and hold no unknown."""
    residuals = [equation.residual for equation in equations]
    moving = {*(jet.symbol for jet in jets_in(residuals, model.unknowns)), *model.constants}
    normals = {normal(axis) for axis in range(model.dimension)}
    _, data = separate(residuals, moving)
    varying = [datum for datum in data.values() if symbols_in([datum]) - normals]
    return [
        d
        for d in varying
        if not any(a.is_infinite(model.scope, model.region, [d]) for a in model.axes)
    ]


class _Sampled(NamedTuple):
    """For each cell and datum: its largest size, its mean size, and its highest difference."""

    largest: Floats
    mean: Floats
    difference: Floats


class _Judge:
    """Judges the cells of a survey, at a ``time`` if the problem is stepped."""

    def __init__(
        self, comm: Comm, model: Model, metric: Metric, survey: Survey, time: float
    ) -> None:
        data, entry, zone, self._laxity = survey
        self._time = time
        self._comm = comm
        self._model = model
        self._metric = metric
        self._data = data
        self._formula = Formula(data)
        self._order = list(nodes(data))
        self._entry = entry
        self._zone = zone
        self._settled = np.zeros(len(data))  # Each datum's integral over the cells that are done.
        self._highest = np.zeros(len(data))  # Its largest size so far.

    def _values(self, cells: Cells, shift: float = 0.0) -> Floats:
        """Return the data at each cell's samples, with NaN where they are not read."""
        model = self._model
        fractions = grid([_LINE + shift] * cells.dimension)
        points = cells.at(fractions).reshape(-1, model.dimension)
        normals = np.zeros_like(points)
        if self._entry is None:
            is_read = model.contains(points, self._zone)
        else:
            assert model.tiling.boundary is not None
            samples = model.tiling.boundary.samples(points, np.repeat(cells.tags, len(fractions)))
            is_read = np.array([*model.conditions_of, -1])[samples.parts[:, 0]] == self._entry
            is_read &= samples.zones == self._zone
            points = samples.coordinates
            normals = samples.normals[:, 0]
        given = {normal(axis): column for axis, column in enumerate(normals[is_read].T)}
        values = np.full((len(points), len(self._data)), np.nan)
        places = model.at_time(points[is_read], self._time)
        values[is_read] = model.scope.evaluate(self._formula, places, given)
        values[np.isinf(values)] = np.nan
        return values.reshape(len(cells.tags), *[_SAMPLES] * cells.dimension, len(self._data))

    def _sampled(self, cells: Cells) -> _Sampled:
        values = self._values(cells)
        axes = tuple(range(1, 1 + cells.dimension))
        differences = [np.nan_to_num(np.diff(values, _SAMPLES - 1, axis)) for axis in axes]
        difference = np.max([np.abs(each).max(axis=axes) for each in differences], axis=0)
        sizes = np.abs(np.nan_to_num(values))
        rough = np.flatnonzero((difference > _FELT * sizes.max(axis=axes)).any(axis=1))
        jitter = np.nan_to_num(self._values(cells.subset(rough), _JIGGLE) - values[rough])
        difference[rough] *= _NOISE * np.abs(jitter).max(axis=axes) < difference[rough]
        return _Sampled(sizes.max(axis=axes), sizes.mean(axis=axes), difference)

    def _bounds(self, cells: Cells) -> Floats:
        """Return a bound on each datum's size in each cell, or NaN if it reads values."""
        low = self._model.at_time(cells.corners.min(axis=1), self._time)
        high = self._model.at_time(cells.corners.max(axis=1), self._time)
        known: dict[Expr, Interval] = {
            symbol: Interval(np.nan, np.nan) for symbol in self._order if isinstance(symbol, Symbol)
        }
        known |= dict(
            zip(self._model.scope.coordinates, map(Interval, low.T, high.T), strict=False)
        )
        bounds = enclose(self._order, known)
        sizes = [np.broadcast_to(bounds[datum].magnitude.high, len(low)) for datum in self._data]
        return np.column_stack(sizes)

    def _may_hide_a_peak(self, cells: Cells, sampled: _Sampled, allowed: Floats) -> Flags:
        """Tell which cells have bounds far above all samples, by enough to matter."""
        excess = self._bounds(cells) - sampled.largest
        suspect = ((excess > self._highest) & (excess > allowed)).any(axis=1)
        if self._entry is None:
            radius = np.ptp(cells.corners, axis=1)
            suspect &= self._model.region.inside(cells.centres, radius, outward=True)
        return suspect & (self._comm.allreduce(int(suspect.sum())) <= _MOST_SEARCHED)

    def judge(self, cells: Cells, widest: float) -> Verdict:
        sides = cells.sides(self._metric.unit)
        longest = sides.max(axis=1)
        with together(self._comm):
            sampled = self._sampled(cells)
        measures = cells.measures(self._metric.unit)[:, None].clip(np.finfo(float).tiny)
        integrals = self._settled + total(self._comm, (sampled.mean * measures).sum(axis=0))
        self._highest = np.maximum(self._highest, sampled.largest.max(axis=0, initial=0.0))
        self._comm.Allreduce(MPI.IN_PLACE, self._highest, MPI.MAX)
        with np.errstate(over="ignore"):
            allowed = self._laxity * _MATTERS[cells.dimension] * integrals / measures
        misfit = (sampled.difference > _UNRESOLVED * sampled.largest) & (
            sampled.difference > allowed
        )
        is_cut = misfit.any(axis=1) | self._may_hide_a_peak(cells, sampled, allowed)
        is_cut &= longest > _SMALLEST * self._metric.side
        self._settled += total(self._comm, (sampled.mean * measures)[~is_cut].sum(axis=0))

        # A cell that was cut for loose bounds alone, or beside a peak, asks for nothing.
        is_felt = (
            (sampled.difference > _FELT * sampled.largest) & (sampled.largest > allowed)
        ).any(axis=1)
        is_narrow = is_felt & (longest < _SAMPLES * widest / 2)
        axes = is_cut[:, None] & (sides > longest[:, None] / 2)
        return Verdict(axes, np.where(is_narrow, longest / _SAMPLES, np.inf))


def surveys(model: Model) -> list[Survey]:
    """Return the data of the equations, and of the conditions along a boundary. Not collective."""
    tasks: dict[int | None, Iterable[Equation]] = {None: model.equations}
    if model.dimension > 1:
        tasks |= {k: model.conditions[k] for k in sorted(set(model.conditions_of) - {-1})}
    return [
        Survey(_data_of(model, model.in_zone(tasks[entry], zone)), entry, zone)
        for entry, zone in product(tasks, range(len(model.materials)))
    ]


def narrow_data(
    comm: Comm,
    model: Model,
    metric: Metric,
    widest: float,
    slope: float,
    wanted: list[Survey],
    time: float = 0.0,
) -> list[Marks]:
    """Return marks where the ``wanted`` data change too fast for the ``widest`` spacing."""
    region = model.region
    assert model.tiling.boundary is not None

    def evenly(cells: Cells) -> Verdict:
        return Verdict(cells.sides(metric.unit) > _SAMPLES * widest, np.ones(len(cells.tags)))

    found = []
    for survey in (each for each in wanted if each.data):
        is_inside = survey.entry is None
        whole = Cells.of_box(region.low, region.high) if is_inside else model.tiling.boundary.cells
        judge = partial(_Judge(comm, model, metric, survey, time).judge, widest=widest)
        coarse = subdivided(comm, metric, whole.shared(comm), evenly).cells
        cells, spacing = subdivided(comm, metric, coarse, judge)
        rows = np.column_stack([spacing, _SAMPLES / 2 * spacing])
        found.append(Marks.of(comm, metric, cells.centres, rows, cells.identity, slope))
    return [marks for marks in found if marks.cloud.count]
