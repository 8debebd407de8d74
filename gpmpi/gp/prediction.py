"""Values and derivatives of a field anywhere, from the functionals measured at the points."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, Indices, Ints, starts
from gpmpi.compiled import jit
from gpmpi.gp.conditioning import ABSENT, PROBE, Blocks, Task, regress
from gpmpi.gp.covariance import gram_matrix
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.parallel.collective import together
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest
from gpmpi.spatial.visibility import nearest_visible

_PROBES_PER_BLOCK = 10
_CHUNK = 50_000


@dataclass(frozen=True)
class Field:
    """One unknown: ``values[i, f]`` is functional f at this rank's point i, or NaN if not measured.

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
def _list_blocks(
    lists: Ints, found: Indices, groups: Ints, probes: Ints, first_probe: int
) -> tuple[Ints, Indices]:
    """List each anchor's neighbours, and then a few of its probes, until all probes are listed."""
    blocks = entries = 0
    offsets, sites = np.zeros(1, np.int64), np.empty(0, np.int32)
    for sweep in range(2):
        if sweep:
            offsets, sites = np.zeros(blocks + 1, np.int64), np.empty(entries, np.int32)
            blocks = entries = 0
        for anchor in range(len(groups) - 1):
            known = lists[anchor + 1] - lists[anchor]
            for first in range(groups[anchor], groups[anchor + 1], _PROBES_PER_BLOCK):
                count = min(_PROBES_PER_BLOCK, groups[anchor + 1] - first)
                if sweep:
                    for k in range(known):
                        sites[entries + k] = found[lists[anchor] + k]
                    for k in range(count):
                        sites[entries + known + k] = first_probe + probes[first + k]
                    offsets[blocks + 1] = entries + known + count
                blocks, entries = blocks + 1, entries + known + count
    return offsets, sites


class Stencils:
    """The points of a cloud that each probe is predicted from. Collective.

    Probes that are nearest to the same point use its ``count`` neighbours, and share a factorisation.
    """

    def __init__(self, cloud: Cloud, coordinates: Floats, count: int) -> None:
        self._cloud, probes = cloud, cloud.metric(coordinates)
        closest = nearest(cloud, probes, 1).indices
        if cloud.metric.barrier is not None:
            seen = nearest_visible(cloud, probes, 1)
            closest[seen.queries] = seen.indices
        anchors, sizes = np.unique(closest, return_counts=True)
        halo = cloud.ghosts(anchors)
        found = nearest_visible(
            cloud, halo.extend(cloud.points)[halo.sites], min(count, cloud.count)
        )
        self.halo = cloud.ghosts(found.indices)
        points = self.halo.extend(cloud.points)
        self._known, self._points = len(points), np.concatenate([points, probes])
        order = np.argsort(closest, kind="stable")
        self._starts, self._sites = _list_blocks(
            found.starts, self.halo.sites, starts(sizes), order, len(points)
        )

    def task(
        self,
        kernel: Kernel,
        measured: tuple[Functional, ...],
        columns: Indices,
        wanted: tuple[Functional, ...],
        rows: Indices,
    ) -> Task:
        """Return the regression of ``wanted`` functionals at the probes on those ``measured`` at the sites.

        ``columns[site, f]`` numbers the latter and ``rows[probe, f]`` the former. Not collective.
        """
        functionals = tuple(dict.fromkeys((*measured, *wanted)))
        all_columns = np.full((len(self._points), len(functionals)), ABSENT, np.int32)
        all_rows, at = all_columns.copy(), [functionals.index(functional) for functional in wanted]
        all_columns[: self._known, : len(measured)] = columns
        all_columns[self._known :, at] = np.where(rows >= 0, PROBE, ABSENT)
        all_rows[self._known :, at] = rows
        stretch = self._cloud.metric.unit * kernel.stretch
        coordinates, period = self._points * stretch, self._cloud.metric.period * stretch
        blocks = Blocks(
            self._starts,
            self._sites,
            self._sites >= self._known,
            coordinates,
            all_columns,
            all_rows,
            period,
        )
        return Task(kernel, functionals, blocks)


def _numbered(count: int, width: int) -> Indices:
    return np.arange(count * width, dtype=np.int32).reshape(count, width)


def _predict_locally(
    cloud: Cloud,
    fields: list[Field],
    wanted: list[tuple[Functional, ...]],
    coordinates: Floats,
    spread: bool,
) -> list[Floats]:
    stencils, results = Stencils(cloud, coordinates, fields[0].neighbours), []
    for field, targets in zip(fields, wanted, strict=True):
        values = stencils.halo.extend(field.values)
        known = (
            stencils.halo.extend(field.samples)
            if spread and field.samples is not None
            else values[..., None]
        )
        columns = np.where(np.isnan(values), np.int32(ABSENT), _numbered(*values.shape))
        rows = _numbered(len(coordinates), len(targets))
        with together(cloud.comm):
            task = stencils.task(field.kernel, field.functionals, columns, targets, rows)
            found = regress([task] if targets else [], rows.size)
        weights = csr_array((found.weights, found.columns, found.starts), (rows.size, values.size))
        means = -(weights @ known.reshape(values.size, known.shape[2]))
        both = np.column_stack([means, np.sqrt(found.variance)]).reshape(
            *rows.shape, known.shape[2] + 1
        )
        results.append(both if spread else both[..., 0])
    return results


def _predict_densely(
    cloud: Cloud, field: Field, targets: tuple[Functional, ...], coordinates: Floats
) -> Floats:
    points, weights = (
        np.concatenate(cloud.comm.allgather(part)) for part in (cloud.coordinates, field.weights)
    )
    functionals = tuple(dict.fromkeys((*field.functionals, *targets)))
    columns = np.full((len(points), len(functionals)), ABSENT)
    known = ~np.isnan(weights)
    columns[:, : known.shape[1]][known] = np.arange(known.sum())
    result = np.empty((len(coordinates), len(targets)))
    for start in range(0, len(coordinates) if targets else 0, 512):
        part = coordinates[start : start + 512]
        rows = np.full((len(part), len(functionals)), ABSENT)
        rows[:, [functionals.index(target) for target in targets]] = _numbered(
            len(part), len(targets)
        )
        gram = gram_matrix(
            field.kernel,
            functionals,
            part,
            rows,
            points,
            columns,
            cloud.metric.period * cloud.metric.unit,
        )
        result[start : start + 512] = (gram @ weights[known]).reshape(len(part), -1)
    return result


def predict(
    cloud: Cloud,
    fields: list[Field],
    wanted: list[tuple[Functional, ...]],
    coordinates: Floats,
    spread: bool = False,
) -> list[Floats]:
    """Return, for each field, its ``wanted`` functionals at this rank's ``coordinates``. Collective.

    The search is quickest for coordinates near this rank's own points. With ``spread``, return along a third
    axis the posterior samples, and last the deviation that the points leave.
    """
    if fields[0].weights is not None and not spread:
        return [
            _predict_densely(cloud, *pair, coordinates) for pair in zip(fields, wanted, strict=True)
        ]
    chunks = 1 + max(cloud.comm.allgather(len(coordinates))) // _CHUNK
    parts = [
        _predict_locally(cloud, fields, wanted, part, spread)
        for part in np.array_split(coordinates, chunks)
    ]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]
