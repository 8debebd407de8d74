"""Overlapping additive Schwarz on small patches of points, each solved by a dense Cholesky factor.

H is like a biharmonic operator with a rough coefficient. Its soft spots give modes shaped like
Green's functions, which point smoothers cannot reduce and smooth interpolation cannot represent.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpotrf
from scipy.sparse import csr_array, vstack

from gpmpi.arrays import Floats, Indices, Ints, SparseRows, starts
from gpmpi.compiled import jit, jit_reordering
from gpmpi.linear.jacobian import Split
from gpmpi.linear.normal import NormalRows
from gpmpi.parallel.collective import anywhere, mean, offsets
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.neighbours import nearest

type Singles = NDArray[np.float32]


class _Shape(NamedTuple):
    """A patch is a ``run`` of points on the curve, and the ``overlap`` nearest to some of them."""

    run: int
    overlap: int


# Each gives about 250 points, or fewer where a point has several unknowns.
_IN_A_PLANE = _Shape(96, 48)
_IN_SPACE = _Shape(64, 72)
_FOR_A_SYSTEM = _Shape(48, 40)
_SEED_EVERY = 4  # Points along the curve. Those between have nearly the same neighbours.
_NEGLIGIBLE = 1e-20  # In a factor. Products of such float32 numbers are subnormal, and slow.


class _Factors(NamedTuple):
    """Patch p has the unknowns ``members[patches[p]:patches[p + 1]]``.

    Its triangle starts at ``entries[firsts[p]]``, row by row, with 1/L_ii on the diagonal.
    """

    patches: Ints
    members: Indices
    firsts: Ints
    entries: Singles


@jit
def _gather(patch: Indices, names: Indices, parts: Split, scale: Floats, matrix: Floats) -> None:
    """Fill the lower triangle with H on a patch, whose global ``names`` rise, times ``scale``."""
    for a in range(len(patch)):
        matrix[a, : a + 1] = 0.0
        for part in parts:
            if patch[a] + 1 >= len(part.starts):
                continue
            # Merge two sorted lists, without a branch.
            k = np.uint64(part.starts[patch[a]])
            end = np.uint64(part.starts[patch[a] + 1])
            b = np.uint64(0)
            while k < end and b <= np.uint64(a):
                column = part.columns[k]
                name = names[b]
                matrix[a, b] += part.entries[k] if column == name else 0.0
                k += np.uint64(column <= name)
                b += np.uint64(name <= column)
        for c in range(a + 1):
            matrix[a, c] *= scale[a] * scale[c]


@jit
def _pack(lower: Floats, packed: Singles) -> None:
    at = 0
    for a in range(len(lower)):
        row = lower[a, :a]
        out = packed[at : at + a]
        for b in range(len(row)):
            out[b] = row[b] if abs(row[b]) > _NEGLIGIBLE else 0.0
        packed[at + a] = 1 / lower[a, a]
        at += a + 1


@jit_reordering
def _solve(factors: _Factors, right: Floats, sums: Floats) -> None:
    """Add each patch's solution to ``sums``."""
    patches, members, firsts, entries = factors
    work = np.empty(np.diff(patches).max())
    for p in range(len(patches) - 1):
        patch = members[patches[p] : patches[p + 1]]
        at = firsts[p]
        for a in range(len(patch)):
            row = entries[at : at + a]
            total = 0.0
            for b in range(len(row)):
                total += row[b] * work[b]
            work[a] = (right[patch[a]] - total) * entries[at + a]
            at += a + 1
        for a in range(len(patch) - 1, -1, -1):
            at -= a + 1
            row = entries[at : at + a]
            value = work[a] * entries[at + a]
            sums[patch[a]] += value
            for b in range(len(row)):
                work[b] -= row[b] * value


def _patches(cloud: Cloud, counts: Ints) -> tuple[Ints, Ints]:
    """Return where each patch starts, and their unknowns as rising lists of global indices."""
    comm = cloud.comm
    if round(mean(comm, counts.astype(float))) > 1:
        run, overlap = _FOR_A_SYSTEM
    else:
        run, overlap = _IN_A_PLANE if cloud.points.shape[1] < 3 else _IN_SPACE
    own = np.arange(len(cloud))
    seeds = own[::_SEED_EVERY]
    found = nearest(cloud, cloud.points[seeds], min(overlap, cloud.count))
    patch = np.concatenate([own, seeds[found.queries]]) // run
    point = np.concatenate([cloud.start + own, found.indices])
    shape = (len(cloud) // run + 1, cloud.count)
    points = csr_array((np.ones(len(patch), bool), (patch, point)), shape)

    ghosts = cloud.ghosts(points.indices)
    first_unknown = starts(counts)[:-1] + offsets(comm, int(counts.sum()))[comm.rank]
    firsts = ghosts.extend(first_unknown)[ghosts.sites]
    sizes = ghosts.extend(counts)[ghosts.sites]
    ends = starts(sizes)
    return ends[points.indptr], np.repeat(firsts - ends[:-1], sizes) + np.arange(ends[-1])


def _sparse_rows(rows: csr_array) -> SparseRows:
    row_starts = rows.indptr.astype(np.int32, copy=False)
    return SparseRows(row_starts, rows.indices.astype(np.int32, copy=False), rows.data)


class Schwarz:
    """The sum over patches of the inverse of H there. Point i has ``counts[i]`` unknowns.

    All is collective. Raises LinAlgError, on all ranks, if a patch is not positive definite.
    """

    def __init__(self, cloud: Cloud, counts: Ints, rows: NormalRows) -> None:
        patches, wanted = _patches(cloud, counts)
        ghosts = self._ghosts = Ghosts(cloud.comm, rows.own.shape[0], wanted)
        names = wanted.astype(np.int32)
        fetched = ghosts.rows(rows.own[ghosts.asked] + rows.received[ghosts.asked])
        others = vstack([rows.received, fetched], format="csr")
        parts = (_sparse_rows(rows.own), _sparse_rows(others))
        with np.errstate(all="ignore"):
            scale = ghosts.extend(sum(part.diagonal(ghosts.first) for part in rows) ** -0.5)

        sizes = np.diff(patches)
        firsts = starts(sizes * (sizes + 1) // 2)
        self._factors = _Factors(patches, ghosts.sites, firsts, np.empty(firsts[-1], np.float32))
        scratch = np.zeros(sizes.max() ** 2)
        failed = False
        for p in np.flatnonzero(sizes):
            span = slice(patches[p], patches[p + 1])
            members = self._factors.members[span]
            matrix = scratch[: sizes[p] ** 2].reshape(sizes[p], sizes[p])
            _gather(members, names[span], parts, scale[members], matrix)
            _, status = dpotrf(matrix.T, overwrite_a=True, clean=False)
            failed |= status != 0
            _pack(matrix, self._factors.entries[firsts[p] :])
        if anywhere(cloud.comm, failed):
            raise np.linalg.LinAlgError
        # This keeps the eigenvalues of S H near 1 or below, which a cycle needs of the next one.
        overlap = cloud.comm.allreduce(len(wanted)) / ghosts.bounds[-1]
        self._scale = scale / np.sqrt(2 * overlap)

    def __call__(self, right: Floats) -> Floats:
        sums = np.zeros(len(self._scale))
        _solve(self._factors, self._ghosts.extend(right) * self._scale, sums)
        return self._ghosts.collect(sums * self._scale)
