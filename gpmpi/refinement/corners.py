"""What the geometry asks of the points, before anything is solved. All is collective."""

from dataclasses import dataclass, replace

import numpy as np

from gpmpi.arrays import Floats, scramble
from gpmpi.geometry.boundary import Boundary, Selector
from gpmpi.geometry.cells import Cells, Verdict, subdivided
from gpmpi.geometry.gauss import Pieces, seams_along
from gpmpi.geometry.polyhedra import welded
from gpmpi.geometry.sequences import kronecker
from gpmpi.geometry.zones import INNER
from gpmpi.parallel.collective import Comm, share, together
from gpmpi.spatial.cloud import Metric
from gpmpi.spatial.spacing import Marks

_SEAM_SIZE = 1e-10  # Of the domain: how closely the place is found where two parts meet.
_FIRST_PIECES = 256  # Across the domain. A part shorter than a quarter of one may be missed.
_OFF_CENTRE = np.sqrt(2) - 1  # For the first cut, or a seam at a round number lies between cells.
_ALONG_A_PATH = 16  # Marks.
# The fewest spacings along a closed path, by dimension, and along one between corners.
_ROUND_A_LOOP = {2: 32, 3: 16}
_BETWEEN_CORNERS = {2: 3, 3: 1.5}
_ACROSS_A_HOLE = 9  # Spacings, in 3-D.
_ON_A_HOLE = 200  # Marks.


@dataclass(frozen=True)
class Tips:
    """The corners of a 2-D region, each with the ``spacing`` that is wanted at it.

    Every rank has them all. The spacing is in the metric, and infinite if a corner asks nothing.
    """

    coordinates: Floats
    spacing: Floats

    def at_most(self, spacing: Floats) -> "Tips":
        return replace(self, spacing=np.minimum(self.spacing, spacing))

    def marks(self, comm: Comm, metric: Metric, slope: float) -> Marks:
        asking = np.flatnonzero(np.isfinite(self.spacing))
        own = asking[share(comm, len(asking))]
        rows = np.column_stack([self.spacing[own], np.zeros(len(own))])
        return Marks.of(comm, metric, self.coordinates[own], rows, own, slope)


def _seams(comm: Comm, boundary: Boundary, metric: Metric, pieces: Pieces) -> Floats:
    """Return the places on a 2-D boundary where its ``pieces`` meet."""

    def judge(cells: Cells) -> Verdict:
        with together(comm):
            is_divided = seams_along(cells, pieces).any(axis=1)
        shares = cells.sides(metric.unit) / metric.side
        axes = (shares > 1 / _FIRST_PIECES) | (is_divided[:, None] & (shares > _SEAM_SIZE))
        return Verdict(axes, np.where(is_divided, 1.0, np.inf))

    cells = boundary.cells.shared(comm)
    cells = cells.halved(np.ones((len(cells.tags), 1), bool), _OFF_CENTRE)
    cells = subdivided(comm, metric, cells, judge).cells
    with together(comm):
        places = boundary.samples(cells.centres, cells.tags).coordinates
    return np.unique(np.concatenate(comm.allgather(places)), axis=0)


def find_tips(comm: Comm, boundary: Boundary, metric: Metric, branches: list[Selector]) -> Tips:
    """Return the places where the boundary turns, or changes its part or its data's branch."""
    places = [np.empty((0, len(metric.unit)))]
    if len(metric.unit) == 2:
        with together(comm):
            for k, solid in enumerate(boundary.solids):
                rim = solid.corners()
                is_inner = (rim.samples.parts == INNER).any(axis=1)
                corners = boundary.on(k, rim)
                places.append(corners.coordinates[(corners.parts[:, 1] >= 0) | is_inner])
        if pieces := boundary.pieces(branches):
            places.append(_seams(comm, boundary, metric, pieces))
    coordinates = np.concatenate(places)
    if len(boundary.region.zones) > 1 and len(coordinates):  # Each zone has found its own.
        coordinates = welded(coordinates, boundary.region.zones.step.max())[0]
    return Tips(coordinates, np.full(len(coordinates), np.inf))


def small_features(
    comm: Comm, boundary: Boundary, metric: Metric, widest: float, slope: float
) -> Marks:
    """Return marks on the holes and edges that are too small for the ``widest`` spacing."""
    dimension = len(metric.unit)
    found = [np.empty((0, dimension + 2))]

    def mark(points: Floats, spacing: float, radius: float) -> None:
        if spacing < widest:
            found.append(np.column_stack([points, np.tile([spacing, radius], (len(points), 1))]))

    for k, solid in enumerate(boundary.solids):
        for path in solid.paths():
            points = path.at(np.linspace(0, 1, _ALONG_A_PATH + 1)).samples.coordinates
            length = np.linalg.norm(np.diff(points, axis=0) / metric.unit, axis=1).sum()
            spacings = (_ROUND_A_LOOP if path.closed else _BETWEEN_CORNERS)[dimension]
            mark(points[1:], length / spacings, length / _ALONG_A_PATH)
        if k and dimension == 3:
            width = float(np.max((solid.high - solid.low) / metric.unit))
            rim = solid.surface(kronecker(np.arange(_ON_A_HOLE), dimension), metric.unit)
            mark(rim.samples.coordinates, width / _ACROSS_A_HOLE, width / _ACROSS_A_HOLE)
    table = np.concatenate(found)
    own = np.arange(len(table))[share(comm, len(table))]
    return Marks.of(comm, metric, table[own, :-2], table[own, -2:], scramble(own), slope)
