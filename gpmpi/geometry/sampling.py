"""Collocation points for any region, the same on any number of ranks. All is collective."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import brentq

from gpmpi.arrays import Flags, Floats, Ints, scramble
from gpmpi.errors import InputError
from gpmpi.geometry.candidates import INTERIOR, Candidates, Density
from gpmpi.geometry.lattice import box_points
from gpmpi.geometry.region import Region
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.shapes import NUDGE, Rim
from gpmpi.inputs.problem import Points
from gpmpi.parallel.collective import Comm, anywhere, share, together
from gpmpi.spatial.cloud import Metric, Partition
from gpmpi.spatial.visibility import nearest_visible

type Selector = Callable[[Floats], Flags]

# By kind of candidate, in spacings: how near to one that it yields to it may lie. Random packing
# with 0.78 leaves one point to a square spacing of surface.
_CLEARANCE = np.array([0.4, 0.55, 0.78, 0.55])
_BEHIND_AN_END = (
    5e-6  # Of an interval: beyond rounding, and within any piece that points could resolve.
)


def _labelled(region: Region, rim: Rim, selectors: Sequence[Selector]) -> Samples:
    """Give sides to the parts that select them, the first that does, and drop sides that bound nothing."""
    samples, extent = rim.samples, region.high - region.low
    point, side = np.nonzero(samples.parts >= 0)
    probes, parts = rim.probes[point, side], samples.parts[point, side]
    dead = np.isin(parts, [region.parts.index(name) for name in region.joined])
    if region.holes:
        dead |= ~region.contains(samples.coordinates)[point]
    if region.holes and len(extent) == 1:
        # Intervals are not carved, so an end that a hole just covers is found by looking behind it.
        behind = probes - _BEHIND_AN_END * extent * samples.normals[point, side]
        dead |= ~region.inside(behind, np.zeros(1), True)
    for part, selects in reversed(list(enumerate(selectors, len(region.parts) - len(selectors)))):
        parts = np.where(selects(probes), part, parts)
    samples.parts[point, side] = np.where(dead, -1, parts)
    return samples.tidied()


def _thin(comm: Comm, region: Region, samples: Samples, kinds: Ints, radius: Floats) -> Samples:
    """Keep each candidate in turn, by kind and then by chance, unless a kept one is within its radius."""
    metric = Metric.of_box(region.low, region.high, region.unit, region.periodic, region.barrier)
    partition = Partition(comm, metric, samples.coordinates, samples.identity)
    samples, cloud = samples.map(partition.move), partition.cloud
    turn = (partition.move(kinds) << 48) | (scramble(samples.identity) & (2**48 - 1))
    rivals = nearest_visible(cloud, cloud.points, 32, partition.move(radius), (turn, turn))
    halo, whose = cloud.ghosts(rivals.indices), rivals.queries
    kept, undecided = np.zeros(len(cloud), bool), np.ones(len(cloud), bool)
    while anywhere(comm, undecided.any()):
        beaten, waiting = (
            np.bincount(whose, halo.extend(f)[halo.sites], len(cloud)) > 0
            for f in (kept, undecided)
        )
        kept |= undecided & ~beaten & ~waiting
        undecided &= ~beaten & waiting
    return samples.subset(kept)


def _scatter(
    comm: Comm,
    region: Region,
    source: Candidates,
    points: Points,
    selectors: Sequence[Selector],
    count: float,
) -> Samples:
    d, volume, area = len(region.names), source.volume, source.area
    if points.boundary and d > 1:
        inner, outer = (
            (volume / max(count - points.boundary, 1)) ** (1 / d),
            (area / points.boundary) ** (1 / (d - 1)),
        )
    else:
        scale = (volume / count) ** (1 / d)
        factor = brentq(
            lambda f: f**-d + 0.55 * area / (f * scale) ** (d - 1) / count - 1 - (d == 1), 0.1, 1e6
        )
        inner = outer = scale * (factor if d > 1 else 1.0)
    pieces: list[tuple[int, Samples]] = []
    with together(comm):
        for k, (_, hole_part) in enumerate(region.surfaces):
            for kind, rim in source.boundary(comm, k, outer):
                if hole_part is not None:
                    rim.samples.parts[rim.samples.parts >= 0] = hole_part
                    rim.samples.normals[:] *= -1
                labelled = _labelled(region, rim, selectors)
                pieces.append((kind, labelled.subset(labelled.parts[:, 0] >= 0)))
        pieces.append((INTERIOR, source.interior(comm, inner)))
        samples = Samples.joined(
            [p._replace(identity=p.identity + (n << 44)) for n, (_, p) in enumerate(pieces)]
        )
        kinds = np.concatenate([np.full(len(piece.identity), kind) for kind, piece in pieces])
        inside = 1e-3 * inner if points.layout == "random" else min(inner, outer)
        pitch = source.density(samples.coordinates) ** (-1 / d) * np.where(
            kinds == INTERIOR, inside, outer
        )
    return _thin(comm, region, samples, kinds, _CLEARANCE[kinds] * pitch)


def sample(
    comm: Comm,
    region: Region,
    points: Points,
    density: Density | None,
    selectors: Sequence[Selector],
) -> Samples:
    """Return this rank's share of the points. ``selectors`` are the conditions of [domain.parts]."""
    if region.flaw:
        raise InputError(region.flaw)
    if density is not None and (region.is_cloud or region.outer is None):
        raise InputError(
            "points.density needs a shape in at most 3 dimensions, not a point cloud. Remove it."
        )
    if region.is_cloud or (region.is_box and not region.holes and density is None):
        with together(comm):
            if region.is_cloud:
                cloud: Any = region.outer
                samples = cloud.samples.subset(
                    np.arange(len(cloud.samples.identity))[share(comm, len(cloud.samples.identity))]
                )
            else:
                samples = box_points(
                    comm, region.low, region.high, region.unit, region.periodic, points
                )
            along_face = (samples.normals == 0) * (not region.is_cloud)
            way = (
                np.sign((region.low + region.high) / 2 - samples.coordinates)
                * NUDGE
                * (region.high - region.low)
            )
            probes = (
                samples.coordinates[:, None] + along_face * way[:, None]
                if selectors
                else samples.normals
            )
            return _labelled(region, Rim(samples, probes), selectors)
    with together(comm):
        source = Candidates(region, points, density)
    samples = _scatter(comm, region, source, points, selectors, points.count)
    made = comm.allreduce(len(samples.identity))
    if abs(made / points.count - 1) > 0.05:
        samples = _scatter(
            comm, region, source, points, selectors, points.count * min(points.count / made, 2)
        )
    return samples
