"""Values and derivatives of a field anywhere, from the functionals known at the points."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, Indices, Ints, numbering, starts
from gpmpi.compiled import jit
from gpmpi.gp.blocks import ABSENT, PROBE, Blocks, Task
from gpmpi.gp.conditioning import regress
from gpmpi.gp.covariance import gram_matrix
from gpmpi.gp.kernels import Functional, Kernel, plain
from gpmpi.parallel.collective import together
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.visibility import nearest_visible

_PROBES_PER_BLOCK = 10  # More would take the block's matrix out of the cache.
_CHUNK = 50_000  # Probes at a time, which bounds the memory of their weights.
_DENSE_CHUNK = 512  # Likewise, where each probe has a weight on every point.


@dataclass(frozen=True)
class Field:
    """One unknown: ``values[i, f]`` is functional f at this rank's point i, or NaN if not known.

    The sparse method conditions on the ``neighbours`` nearest points. The dense method stores
    ``weights`` = Θ⁻¹ z, in the shape of ``values``, and predicts by K(x, φ) Θ⁻¹ z.
    """

    kernel: Kernel
    functionals: tuple[Functional, ...]
    values: Floats
    neighbours: int = 0
    weights: Floats | None = None
    samples: Floats | None = None  # Posterior draws less ``values``, along a third axis.


@jit
def _list_blocks(lists: Ints, found: Indices, groups: Ints, probes: Ints) -> tuple[Ints, Indices]:
    """List each anchor's neighbours, and then a few of its probes, until all probes are listed."""
    counts = (np.diff(groups) + _PROBES_PER_BLOCK - 1) // _PROBES_PER_BLOCK
    offsets = np.zeros(counts.sum() + 1, np.int64)
    sites = np.empty((counts * np.diff(lists)).sum() + len(probes), np.int32)
    block = at = 0
    for anchor in range(len(counts)):
        for first in range(groups[anchor], groups[anchor + 1], _PROBES_PER_BLOCK):
            for k in range(lists[anchor], lists[anchor + 1]):
                sites[at] = found[k]
                at += 1
            for k in range(first, min(first + _PROBES_PER_BLOCK, groups[anchor + 1])):
                sites[at] = probes[k]
                at += 1
            block += 1
            offsets[block] = at
    return offsets, sites


class Stencils:
    """The points of a cloud that each probe is predicted from. Making them is collective.

    A probe's *anchor* is the nearest point. Probes with the same anchor use its ``count``
    neighbours, and share a factorisation. All are in the probe's zone, which ``zones`` may give.
    """

    def __init__(
        self, cloud: Cloud, coordinates: Floats, count: int, zones: Indices | None = None
    ) -> None:
        self._cloud = cloud
        probes = cloud.metric(coordinates)
        closest = nearest(cloud, probes, 1).indices
        zones = cloud.zones_at(coordinates, zones)
        if zones is not None:
            in_zone = nearest(cloud, probes, 1, zones=zones)
            closest[in_zone.queries] = in_zone.indices
        if cloud.metric.barrier is not None:
            seen = nearest_visible(cloud, probes, 1, zones=zones)
            closest[seen.queries] = seen.indices
        anchors, sizes = np.unique(closest, return_counts=True)
        ghosts = cloud.ghosts(anchors)
        centres = ghosts.extend(cloud.points)[ghosts.sites]
        zones = None if zones is None else ghosts.extend(cloud.own_zones)[ghosts.sites]
        found = nearest_visible(cloud, centres, min(count, cloud.count), zones=zones)
        self.ghosts = cloud.ghosts(found.indices)
        self._known = len(self.ghosts)
        self._points = np.concatenate([self.ghosts.extend(cloud.points), probes])
        by_anchor = self._known + np.argsort(closest, kind="stable")
        self._starts, self._sites = _list_blocks(
            found.starts, self.ghosts.sites, starts(sizes), by_anchor
        )

    def task(
        self,
        kernel: Kernel,
        known: tuple[Functional, ...],
        columns: Indices,
        wanted: tuple[Functional, ...],
        rows: Indices,
    ) -> Task:
        """Return the regression of ``wanted`` functionals at the probes on those ``known``.

        ``columns[site, f]`` numbers the latter and ``rows[probe, f]`` the former. Not collective.
        """
        functionals = tuple(dict.fromkeys((*known, *wanted)))
        slots = [functionals.index(functional) for functional in wanted]
        all_columns = np.full((len(self._points), len(functionals)), ABSENT, np.int32)
        all_rows = all_columns.copy()
        all_columns[: self._known, : len(known)] = columns
        all_columns[self._known :, slots] = np.where(rows >= 0, PROBE, ABSENT)
        all_rows[self._known :, slots] = rows
        metric = self._cloud.metric
        stretch = metric.unit * kernel.stretch
        blocks = Blocks(
            starts=self._starts,
            sites=self._sites,
            wanted=self._sites >= self._known,
            coordinates=self._points * stretch,
            columns=all_columns,
            rows=all_rows,
            period=metric.period * stretch,
            coefficients=np.empty((len(self._points), 0)),
        )
        probes = frozenset(range(len(known), len(functionals)))
        return Task((kernel,), plain(functionals), blocks, probes)

    def weights(
        self,
        kernel: Kernel,
        known: tuple[Functional, ...],
        columns: Indices,
        wanted: tuple[Functional, ...],
        width: int,
    ) -> tuple[csr_array, Floats]:
        """Return the kriging weights of all ``wanted`` functionals, and the variances they leave.

        Rows run by probe and then by functional, and have ``width`` columns. Not collective.
        """
        rows = numbering(np.ones((len(self._points) - self._known, len(wanted)), bool))
        tasks = [self.task(kernel, known, columns, wanted, rows)] if wanted else []
        found, variance = regress(tasks, rows.size)
        parts = (-found.entries, found.columns, found.starts)
        return csr_array(parts, (rows.size, width)), variance


class Interpolation:
    """The ``wanted`` functionals at fixed places, for any values at a cloud's points. Collective.

    Each is kriged from the ``reach`` nearest points in its own one of the ``zones``.
    """

    def __init__(
        self,
        cloud: Cloud,
        coordinates: Floats,
        zones: Indices | None,
        kernel: Kernel,
        reach: int,
        wanted: tuple[Functional, ...] | None = None,
    ) -> None:
        value = (Functional.value(coordinates.shape[1]),)
        stencils = Stencils(cloud, coordinates, reach, zones)
        self._ghosts = stencils.ghosts
        self._shape = (len(coordinates), len(wanted or value))
        columns = np.arange(len(self._ghosts), dtype=np.int32)[:, None]
        with together(cloud.comm):
            self._weights, _ = stencils.weights(
                kernel.shape, value, columns, wanted or value, len(columns)
            )

    def __call__(self, values: Floats) -> Floats:
        """Return shape (places, functionals, columns), given (points, columns)."""
        found = self._weights @ self._ghosts.extend(values)
        return found.reshape(*self._shape, values.shape[1])

    def transposed(self, weights: Floats) -> Floats:
        """Return the weights on the points that do what these do on the results."""
        flat = weights.reshape(self._weights.shape[0], weights.shape[-1])
        return self._ghosts.collect(np.ascontiguousarray(self._weights.T @ flat))


def _predict_locally(
    cloud: Cloud,
    fields: list[Field],
    wanted: list[tuple[Functional, ...]],
    coordinates: Floats,
    zones: Indices | None,
    spread: bool,
) -> list[Floats]:
    stencils = Stencils(cloud, coordinates, fields[0].neighbours, zones)
    results = []
    last = None  # Fields in a row that are asked the same, as a vector's are, share their weights.
    for field, targets in zip(fields, wanted, strict=True):
        values = stencils.ghosts.extend(field.values)
        if spread and field.samples is not None:
            known = stencils.ghosts.extend(field.samples)
        else:
            known = values[..., None]
        columns = np.where(np.isnan(values), ABSENT, np.arange(values.size).reshape(values.shape))
        question = (field.kernel.shape, field.functionals, targets, np.isnan(values).tobytes())
        with together(cloud.comm):
            if question != last:
                weights, variance = stencils.weights(
                    field.kernel.shape, field.functionals, columns, targets, values.size
                )
        last = question
        means = weights @ known.reshape(values.size, known.shape[2])
        both = np.column_stack([means, field.kernel.amplitude * np.sqrt(variance)])
        both = both.reshape(len(coordinates), len(targets), both.shape[1])
        results.append(both if spread else both[..., 0])
    return results


def _predict_densely(
    cloud: Cloud,
    field: Field,
    targets: tuple[Functional, ...],
    coordinates: Floats,
    zones: Indices | None,
) -> Floats:
    points = np.concatenate(cloud.comm.allgather(cloud.coordinates))
    weights = np.concatenate(cloud.comm.allgather(field.weights))
    functionals = tuple(dict.fromkeys((*field.functionals, *targets)))
    slots = [functionals.index(target) for target in targets]
    known = ~np.isnan(weights)
    their_zones = np.concatenate(cloud.comm.allgather(cloud.own_zones)).repeat(known.sum(axis=1))
    columns = np.full((len(points), len(functionals)), ABSENT)
    columns[:, : known.shape[1]] = numbering(known)
    period = cloud.metric.period * cloud.metric.unit
    result = np.empty((len(coordinates), len(targets)))
    for start in range(0, len(coordinates) if targets else 0, _DENSE_CHUNK):
        part = coordinates[start : start + _DENSE_CHUNK]
        rows = np.full((len(part), len(functionals)), ABSENT)
        rows[:, slots] = numbering(np.ones((len(part), len(targets)), bool))
        gram = gram_matrix(field.kernel, functionals, part, rows, points, columns, period)
        if zones is not None:
            gram *= zones[start : start + len(part)].repeat(len(targets))[:, None] == their_zones
        result[start : start + len(part)] = (gram @ weights[known]).reshape(len(part), -1)
    return result


def predict(
    cloud: Cloud,
    fields: list[Field],
    wanted: list[tuple[Functional, ...]],
    coordinates: Floats,
    spread: bool = False,
    zones: Indices | None = None,
) -> list[Floats]:
    """Return, for each field, its ``wanted`` functionals at this rank's ``coordinates``.

    Each array has the shape (points, functionals). With ``spread``, a third axis holds the
    posterior samples, and last the deviation that the points leave. The search is quickest for
    coordinates near this rank's own points. A field is 0 in a zone where it has no values.
    Collective.
    """
    zones = cloud.zones_at(coordinates, zones)
    if fields[0].weights is not None and not spread:
        return [
            _predict_densely(cloud, field, targets, coordinates, zones)
            for field, targets in zip(fields, wanted, strict=True)
        ]
    chunks = 1 + max(cloud.comm.allgather(len(coordinates))) // _CHUNK
    by_chunk = [None] * chunks if zones is None else np.array_split(zones, chunks)
    parts = [
        _predict_locally(cloud, fields, wanted, part, own, spread)
        for part, own in zip(np.array_split(coordinates, chunks), by_chunk, strict=True)
    ]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]
