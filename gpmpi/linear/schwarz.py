"""Overlapping additive Schwarz on small patches of points, each solved by a dense Cholesky factor.

H is like a biharmonic operator with a rough coefficient. Its soft spots give modes shaped like Green's
functions, which point smoothers cannot reduce and smooth interpolation cannot represent.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, Indices, Ints, starts
from gpmpi.compiled import jit, jit_reordering
from gpmpi.parallel.collective import Route, anywhere, mean, offsets
from gpmpi.parallel.matrices import PETSc, temporary
from gpmpi.spatial.cloud import Cloud, Halo
from gpmpi.spatial.neighbours import nearest


@jit
def _gather(rows: tuple[Ints, Indices, Floats], row: int, slot: Indices, block: Floats, at: int) -> None:
    row_starts, columns, entries = rows
    for k in range(row_starts[row], row_starts[row + 1]):
        block[at, slot[np.uint32(columns[k])]] = entries[k]


@jit
def _factorise(
    patches: Ints,
    members: Indices,
    own: tuple[Ints, Indices, Floats],
    ghosts: tuple[Ints, Indices, Floats],
    scale: Floats,
    factor_starts: Ints,
) -> NDArray[np.float32]:
    """Return each patch's packed Cholesky factor, after scaling to a unit diagonal, with 1/L_ii on the diagonal."""
    local, most = len(own[0]) - 1, np.diff(patches).max()
    factors = np.empty(factor_starts[-1], np.float32)
    slot = np.full(len(scale) + 1, most, np.int32)  # What is outside the patch goes to a spare column.
    block = np.empty((most, most + 1))
    for p in range(len(patches) - 1):
        patch = members[patches[p] : patches[p + 1]]
        size = len(patch)
        if size == 0:
            continue
        for a in range(size):
            slot[patch[a]] = a
        matrix = np.empty((size, size))
        for a in range(size):
            block[a, :size] = 0.0
            if patch[a] < local:
                _gather(own, patch[a], slot, block, a)
            else:
                _gather(ghosts, patch[a] - local, slot, block, a)
            for b in range(size):
                matrix[a, b] = block[a, b] * scale[patch[a]] * scale[patch[b]]
        lower, at = np.linalg.cholesky(matrix), factor_starts[p]
        for a in range(size):
            for b in range(a):
                factors[at + b] = lower[a, b] if abs(lower[a, b]) > 1e-20 else 0.0
            factors[at + a], slot[patch[a]] = 1 / lower[a, a], most
            at += a + 1
    return factors


@jit_reordering
def _solve(
    patches: Ints,
    members: Indices,
    factor_starts: Ints,
    factors: NDArray[np.float32],
    right: Floats,
    sums: Floats,
) -> None:
    work = np.empty(np.diff(patches).max())
    for p in range(len(patches) - 1):
        patch, at = members[patches[p] : patches[p + 1]], factor_starts[p]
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
    """Return runs of points along the curve, widened by neighbours, as lists of global unknowns."""
    several = mean(cloud.comm, counts.astype(float)) > 1.5  # Unknowns at a point.
    run, overlap = (48, 40) if several else (96, 48) if cloud.points.shape[1] < 3 else (64, 72)
    seeds = np.arange(0, len(cloud), 4)
    found = nearest(cloud, cloud.points[seeds], min(overlap, cloud.count))
    patch = np.concatenate([np.arange(len(cloud)), np.repeat(seeds, np.diff(found.starts))]) // run
    point = np.concatenate([cloud.start + np.arange(len(cloud)), found.indices])
    shape = (len(cloud) // run + 1, cloud.count)
    table = csr_array((np.ones(len(patch), bool), (patch, point)), shape)
    halo = Halo(cloud, table.indices)
    first = halo.extend(starts(counts)[:-1] + offsets(cloud.comm, int(counts.sum()))[cloud.comm.rank])[
        halo.sites
    ]
    sizes = halo.extend(counts)[halo.sites]
    ends = starts(sizes)
    return ends[table.indptr], np.repeat(first - ends[:-1], sizes) + np.arange(ends[-1])


class Schwarz:
    """The sum over patches of the inverse of H there. Point i has ``counts[i]`` unknowns. Collective.

    Raises LinAlgError, on all ranks, if a patch is not positive definite.
    """

    def __init__(self, cloud: Cloud, counts: Ints, rows: csr_array) -> None:
        comm, size = cloud.comm, rows.shape[0]
        bounds = offsets(comm, size)
        self._patches, wanted = _patches(cloud, counts)
        first = bounds[comm.rank]
        ghosts = np.unique(wanted[(wanted < first) | (wanted >= first + size)])
        route = Route(comm, np.searchsorted(bounds, ghosts, side="right") - 1)
        asked = route.send(ghosts) - first
        given = rows[asked]
        back = Route(comm, np.repeat(route.senders, np.diff(given.indptr)))
        fetched = starts(route.answer(np.diff(given.indptr))), back.send(given.indices), back.send(given.data)

        def local(indices: NDArray[np.integer]) -> Indices:
            """Number our unknowns, then the ghosts; all others get one number past those."""
            result = (indices - np.int32(first)).astype(np.int32, copy=False)
            away = np.flatnonzero(result.view(np.uint32) >= size)
            place = np.searchsorted(ghosts, indices[away])
            result[away] = size + np.where(np.append(ghosts, -1)[place] == indices[away], place, len(ghosts))
            return result

        with np.errstate(all="ignore"):
            scale = rows.diagonal(first) ** -0.5
        self._scale, self._members = np.concatenate([scale, route.answer(scale[asked])]), local(wanted)
        self._factor_starts = starts(np.diff(self._patches) * (np.diff(self._patches) + 1) // 2)
        own = rows.indptr.astype(np.int64), local(rows.indices), rows.data
        try:
            arguments = own, (fetched[0], local(fetched[1]), fetched[2]), self._scale, self._factor_starts
            self._factors, failed = _factorise(self._patches, self._members, *arguments), False
        except np.linalg.LinAlgError:
            failed = True
        if anywhere(comm, failed):
            raise np.linalg.LinAlgError
        # This keeps the eigenvalues of S H near 1 or below, which a cycle needs of the one beneath it.
        self._weight = 0.5 * bounds[-1] / comm.allreduce(len(wanted))
        self._wide = PETSc.Vec().createSeq(len(self._scale), comm=PETSc.COMM_SELF)
        indices = np.concatenate([first + np.arange(size), ghosts]).astype(PETSc.IntType)
        with temporary(
            PETSc.Vec().createMPI((size, None), comm=comm),
            PETSc.IS().createGeneral(indices, comm=PETSc.COMM_SELF),
        ) as (like, chosen):
            self._scatter = PETSc.Scatter().create(like, chosen, self._wide, None)

    def add(self, right: PETSc.Vec, result: PETSc.Vec) -> None:
        """Add the smoother's answer for ``right`` to ``result``."""
        self._scatter.scatter(right, self._wide)
        sums = np.zeros(len(self._scale))
        _solve(
            self._patches,
            self._members,
            self._factor_starts,
            self._factors,
            self._wide.array * self._scale,
            sums,
        )
        self._wide.array[:] = sums * self._scale * self._weight
        self._scatter.scatter(self._wide, result, addv=True, mode=True)

    def destroy(self) -> None:
        self._scatter.destroy()
        self._wide.destroy()
        del self._factors
