"""Overlapping additive Schwarz on small patches of points, each solved by a dense Cholesky factor.

H is like a biharmonic operator with a rough coefficient. Its soft spots give modes shaped like Green's
functions, which point smoothers cannot reduce and smooth interpolation cannot represent.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpotrf
from scipy.sparse import csr_array, vstack

from gpmpi.arrays import Floats, Indices, Ints, starts
from gpmpi.compiled import jit, jit_reordering
from gpmpi.linear.jacobian import Rows
from gpmpi.linear.normal import NormalRows
from gpmpi.parallel.collective import anywhere, mean, offsets
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest

type Singles = NDArray[np.float32]


@jit
def _gather(
    patch: Indices, names: Indices, parts: tuple[Rows, Rows], scale: Floats, matrix: Floats
) -> None:
    """Fill the lower triangle with H on the patch, whose global ``names`` rise, scaled to a unit diagonal."""
    for a in range(len(patch)):
        matrix[a, : a + 1] = 0.0
        for row_starts, columns, entries in parts:
            if patch[a] + 1 < len(row_starts):
                k, end, b = (
                    np.uint64(row_starts[patch[a]]),
                    np.uint64(row_starts[patch[a] + 1]),
                    np.uint64(0),
                )
                while k < end and b <= np.uint64(a):
                    column, name = columns[k], names[b]
                    matrix[a, b] += entries[k] if column == name else 0.0
                    k, b = k + np.uint64(column <= name), b + np.uint64(name <= column)
        for c in range(a + 1):
            matrix[a, c] *= scale[a] * scale[c]


@jit
def _pack(lower: Floats, packed: Singles) -> None:
    """Store the triangle row by row, with 1/L_ii on the diagonal and no subnormal numbers."""
    at = 0
    for a in range(len(lower)):
        row, out = lower[a, :a], packed[at : at + a]
        for b in range(len(row)):
            out[b] = row[b] if abs(row[b]) > 1e-20 else 0.0
        packed[at + a] = 1 / lower[a, a]
        at += a + 1


@jit_reordering
def _solve(
    patches: Ints, members: Indices, firsts: Ints, factors: Singles, right: Floats, sums: Floats
) -> None:
    work = np.empty(np.diff(patches).max())
    for p in range(len(patches) - 1):
        patch, at = members[patches[p] : patches[p + 1]], firsts[p]
        for a in range(len(patch)):
            row, total = factors[at : at + a], 0.0
            for b in range(len(row)):
                total += row[b] * work[b]
            work[a] = (right[patch[a]] - total) * factors[at + a]
            at += a + 1
        for a in range(len(patch) - 1, -1, -1):
            at -= a + 1
            row, value = factors[at : at + a], work[a] * factors[at + a]
            sums[patch[a]] += value
            for b in range(len(row)):
                work[b] -= row[b] * value


def _patches(cloud: Cloud, counts: Ints) -> tuple[Ints, Ints]:
    """Return runs of points along the curve, widened by neighbours, as rising lists of global unknowns."""
    several = mean(cloud.comm, counts.astype(float)) > 1.5  # Unknowns at a point.
    run, overlap = (48, 40) if several else (96, 48) if cloud.points.shape[1] < 3 else (64, 72)
    seeds = np.arange(0, len(cloud), 4)
    found = nearest(cloud, cloud.points[seeds], min(overlap, cloud.count))
    patch = np.concatenate([np.arange(len(cloud)), np.repeat(seeds, np.diff(found.starts))]) // run
    point = np.concatenate([cloud.start + np.arange(len(cloud)), found.indices])
    table = csr_array(
        (np.ones(len(patch), bool), (patch, point)), (len(cloud) // run + 1, cloud.count)
    )
    halo = cloud.ghosts(table.indices)
    first = halo.extend(
        starts(counts)[:-1] + offsets(cloud.comm, int(counts.sum()))[cloud.comm.rank]
    )[halo.sites]
    sizes = halo.extend(counts)[halo.sites]
    ends = starts(sizes)
    return ends[table.indptr], np.repeat(first - ends[:-1], sizes) + np.arange(ends[-1])


def _arrays(rows: csr_array) -> Rows:
    return (
        rows.indptr.astype(np.int32, copy=False),
        rows.indices.astype(np.int32, copy=False),
        rows.data,
    )


class Schwarz:
    """The sum over patches of the inverse of H there. Point i has ``counts[i]`` unknowns. Collective.

    Raises LinAlgError, on all ranks, if a patch is not positive definite.
    """

    def __init__(self, cloud: Cloud, counts: Ints, rows: NormalRows) -> None:
        self._patches, wanted = _patches(cloud, counts)
        self._ghosts = ghosts = Ghosts(cloud.comm, rows.own.shape[0], wanted)
        self._members, names = ghosts.localise(wanted), wanted.astype(np.int32)
        fetched = ghosts.rows(rows.own[ghosts.asked] + rows.received[ghosts.asked])
        parts = _arrays(rows.own), _arrays(vstack([rows.received, fetched], format="csr"))
        with np.errstate(all="ignore"):
            self._scale = ghosts.extend(sum(part.diagonal(ghosts.first) for part in rows) ** -0.5)
        sizes = np.diff(self._patches)
        self._firsts = starts(sizes * (sizes + 1) // 2)
        self._factors, scratch, failed = (
            np.empty(self._firsts[-1], np.float32),
            np.zeros(sizes.max() ** 2),
            False,
        )
        for p in np.flatnonzero(sizes):
            span, matrix = (
                slice(*self._patches[p : p + 2]),
                scratch[: sizes[p] ** 2].reshape(sizes[p], -1),
            )
            _gather(
                self._members[span], names[span], parts, self._scale[self._members[span]], matrix
            )
            failed |= dpotrf(matrix.T, overwrite_a=True, clean=False)[1] != 0
            _pack(matrix, self._factors[self._firsts[p] :])
        if anywhere(cloud.comm, failed):
            raise np.linalg.LinAlgError
        # This keeps the eigenvalues of S H near 1 or below, which a cycle needs of the one beneath it.
        self._scale *= np.sqrt(0.5 * ghosts.bounds[-1] / cloud.comm.allreduce(len(wanted)))

    def __call__(self, right: Floats) -> Floats:
        sums = np.zeros(len(self._scale))
        scaled = self._ghosts.extend(right) * self._scale
        _solve(self._patches, self._members, self._firsts, self._factors, scaled, sums)
        return self._ghosts.collect(sums * self._scale)
