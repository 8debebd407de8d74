"""Collocation points for any region, the same on any number of ranks.

A shape may have points of its own, such as a box's lattice. Otherwise more than enough candidates
are made on the boundary and inside, and are thinned until none is too near another.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.optimize import brentq

from gpmpi.arrays import Flags, Floats, Ints, scramble
from gpmpi.errors import InputError
from gpmpi.geometry.boundary import Selector, labelled
from gpmpi.geometry.candidates import INTERIOR, Candidates, Density
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.thin import between_faces, on_two_sheets
from gpmpi.inputs.problem import Points
from gpmpi.parallel.collective import Comm, anywhere, share, together
from gpmpi.spatial.cloud import Metric, Partition
from gpmpi.spatial.visibility import nearest_visible

# By kind of candidate, in spacings: how near to one that it yields to it may lie. Random packing
# with 0.78 leaves one point to a square spacing of surface.
_CLEARANCE = np.array([0.4, 0.55, 0.78, 0.55])
# Of the spacing: random points keep next to no clearance, since thinning would even them out.
_RANDOM_PITCH = 1e-3
_MOST_RIVALS = 32  # The nearest earlier candidates that one is compared with; it bounds the work.
# What a boundary point adds to the count, since about half of its cell is counted in the volume.
_BOUNDARY_GAIN = 0.55
_SPACING_BRACKET = (0.1, 1e6)  # In spacings of a domain without a boundary. The root is above 1.
_COUNT_TOLERANCE = 0.05  # Relative. A count that misses by more is worth a second scatter.
_MOST_CORRECTION = 2  # The second scatter asks for at most so many times the count.
_CHANCE_BITS = 48  # A candidate's turn is its kind, above so many random bits.
_NUMBER_BITS = 44  # A candidate's identity is its piece, above its number in that piece.


def _kept(
    comm: Comm, region: Region, samples: Samples, kinds: Ints, radius: Floats
) -> tuple[Samples, Floats]:
    """Keep each candidate in turn unless a kept one is within its radius. Return their radii too.

    Turns go by kind and then by chance. Each round decides all whose rivals are decided.
    """
    metric = Metric.of_box(region.low, region.high, region.unit, region.periodic, region.barrier)
    partition = Partition(comm, metric, samples.coordinates, samples.identity)
    samples = samples.map(partition.move)
    cloud = partition.cloud
    chance = scramble(samples.identity) & (2**_CHANCE_BITS - 1)
    turn = (partition.move(kinds) << _CHANCE_BITS) | chance
    radius = partition.move(radius)
    rivals = nearest_visible(cloud, cloud.points, _MOST_RIVALS, radius, (turn, turn))
    halo = cloud.ghosts(rivals.indices)
    whose = rivals.queries
    is_rival = ~on_two_sheets(region, samples.map(halo.extend), whose, halo.sites)

    def has_a_rival_among(flags: Flags) -> Flags:
        return np.bincount(whose, halo.extend(flags)[halo.sites] & is_rival, len(cloud)) > 0

    kept = np.zeros(len(cloud), bool)
    undecided = np.ones(len(cloud), bool)
    while anywhere(comm, undecided.any()):
        beaten = has_a_rival_among(kept)
        waiting = has_a_rival_among(undecided)
        kept |= undecided & ~beaten & ~waiting
        undecided &= ~beaten & waiting
    return samples.subset(kept), radius[kept]


def thin(comm: Comm, region: Region, samples: Samples, kinds: Ints, radius: Floats) -> Samples:
    """Return the candidates that keep their distance, and more within thin walls. Collective."""
    samples, radius = _kept(comm, region, samples, kinds, radius)
    middles, rows = between_faces(region, samples, radius)
    if not anywhere(comm, len(rows) > 0):
        return samples
    is_inside = samples.parts[:, 0] < 0
    inner = Samples.joined([samples.subset(is_inside), middles])
    is_new = np.arange(len(inner.identity)) >= is_inside.sum()
    radius = np.r_[np.zeros(is_inside.sum()), radius[rows]]
    inner, _ = _kept(comm, region, inner, is_new.astype(np.int64), radius)
    return Samples.joined([samples.subset(~is_inside), inner])


def _spacings(
    source: Candidates, dimension: int, count: float, on_boundary: int | None
) -> tuple[float, float]:
    """Return the spacings inside and on the boundary that give about ``count`` points in all."""
    if on_boundary and dimension > 1:
        inner = (source.volume / max(count - on_boundary, 1)) ** (1 / dimension)
        return inner, (source.area / on_boundary) ** (1 / (dimension - 1))
    scale = (source.volume / count) ** (1 / dimension)
    if dimension == 1:
        return scale, scale

    def surplus(factor: float) -> float:
        boundary = _BOUNDARY_GAIN * source.area / (factor * scale) ** (dimension - 1)
        return factor**-dimension + boundary / count - 1

    spacing = scale * brentq(surplus, *_SPACING_BRACKET)
    return spacing, spacing


def _boundary_pieces(
    comm: Comm, region: Region, source: Candidates, selectors: Sequence[Selector], spacing: float
) -> list[tuple[int, Samples]]:
    """Return this rank's share of the boundary's candidates, piece by piece with their kind."""
    pieces = []
    for k in range(len(region.surfaces)):
        for kind, rim in source.boundary(comm, k, spacing):
            samples = labelled(region, rim, selectors, k)
            pieces.append((kind, samples.subset(samples.parts[:, 0] >= 0)))
    return pieces


def _scatter(
    comm: Comm,
    region: Region,
    source: Candidates,
    points: Points,
    selectors: Sequence[Selector],
    count: float,
) -> Samples:
    """Return this rank's share of about ``count`` thinned candidates. Collective."""
    dimension = len(region.names)
    inner, outer = _spacings(source, dimension, count, points.boundary)
    with together(comm):
        pieces = _boundary_pieces(comm, region, source, selectors, outer)
        pieces.append((INTERIOR, source.interior(comm, inner)))
        numbered = [
            piece._replace(identity=piece.identity + (k << _NUMBER_BITS))
            for k, (_, piece) in enumerate(pieces)
        ]
        samples = Samples.joined(numbered)
        kinds = np.concatenate([np.full(len(piece.identity), kind) for kind, piece in pieces])
        inside = _RANDOM_PITCH * inner if points.layout == "random" else min(inner, outer)
        spacing = np.where(kinds == INTERIOR, inside, outer)
        pitch = source.density(samples.coordinates) ** (-1 / dimension) * spacing
    return thin(comm, region, samples, kinds, _CLEARANCE[kinds] * pitch)


def sample(
    comm: Comm,
    region: Region,
    points: Points,
    density: Density | None,
    selectors: Sequence[Selector],
) -> Samples:
    """Return this rank's share of about ``points.count`` points. Collective.

    ``density`` gives the relative number of points per volume, and ``selectors`` are the conditions
    of [domain.parts]. Raises InputError on all ranks if the region has a flaw, is empty, or cannot
    follow a density.
    """
    if region.flaw:
        raise InputError(region.flaw)
    if density is not None and region.outer.solid() is None:
        raise InputError(
            "points.density needs a shape in at most 3 dimensions, not a point cloud. Remove it."
        )
    with together(comm):
        if density is None and not region.holes and len(region.zones) == 1:
            own = region.outer.own_points(partial(share, comm), region.unit, points)
            if own is not None:
                return labelled(region, own, selectors)
        source = Candidates(region, points, density)
    samples = _scatter(comm, region, source, points, selectors, points.even)
    made = comm.allreduce(len(samples.identity))
    if abs(made / points.even - 1) > _COUNT_TOLERANCE:
        corrected = points.even * min(points.even / made, _MOST_CORRECTION)
        samples = _scatter(comm, region, source, points, selectors, corrected)
    return samples
