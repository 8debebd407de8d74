"""J = Uᵀ Z, held as one small dense block for each supernode. All is collective.

In that form JᵀJ x takes one pass over memory, with no index for each entry.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from gpmpi.arrays import Floats, Indices, Ints, starts
from gpmpi.compiled import inline, jit
from gpmpi.gp.lanes import WIDTH, across, allocate, fma, load, spread, store
from gpmpi.parallel.collective import offsets
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.parallel.matrices import Mat, PETSc
from gpmpi.parallel.split import SplitMatrix

type Rows = tuple[Indices, Indices, Floats]


class DenseBlocks(NamedTuple):
    """Block g has the rows ``members[groups[g]:groups[g + 1]]`` and the columns ``listed[lists[g]:lists[g + 1]]``.

    Its rows, padded to whole runs of WIDTH, follow one another from run ``first[g]`` of ``entries``.
    """

    groups: Ints
    members: Ints
    lists: Ints
    listed: Indices
    first: Ints
    entries: Floats


@inline
def runs(count: int) -> int:
    return (count + WIDTH - 1) // WIDTH


@jit
def _list_columns(
    parts: tuple[Rows, Rows], right: Rows, groups: Ints, members: Ints, width: int
) -> tuple[Ints, Indices]:
    """Return the columns of the product in each group of rows."""
    lists, listed = np.zeros(len(groups), np.int64), np.empty(len(members) * 4 + width, np.int32)
    through, seen = np.full(len(right[0]), -1, np.int32), np.full(width, -1, np.int32)
    for g in range(len(groups) - 1):
        end = lists[g]
        if end + width > len(listed):
            listed = np.concatenate((listed, listed))
        for row_starts, columns, _ in parts:
            for row in members[groups[g] : groups[g + 1]]:
                for inner in columns[row_starts[row] : row_starts[row + 1]]:
                    if through[np.uint32(inner)] != g:
                        through[inner] = g
                        for column in right[1][right[0][inner] : right[0][inner + 1]]:
                            if seen[column] != g:
                                seen[column], listed[end] = g, column
                                end += 1
        lists[g + 1] = end
    return lists, listed[: lists[-1]].copy()


@jit
def _fill(
    parts: tuple[Rows, Rows],
    right: Rows,
    blocks: DenseBlocks,
    width: int,
    left: Floats,
    sums: Floats,
) -> None:
    """Multiply, WIDTH rows at a time: a lane holds a row."""
    groups, members, lists, listed, first, entries = blocks
    flat, slot, inners = (
        entries.reshape(-1),
        np.empty(width, np.int32),
        np.empty(len(left), np.int32),
    )
    place = np.full(len(right[0]), -1, np.int32)
    for g in range(len(groups) - 1):
        size = lists[g + 1] - lists[g]
        for k in range(size):
            slot[listed[lists[g] + k]] = k
        for top in range(groups[g], groups[g + 1], WIDTH):
            lanes, count = min(WIDTH, groups[g + 1] - top), 0
            for row_starts, columns, values in parts:
                for lane in range(lanes):
                    row = members[top + lane]
                    for k in range(row_starts[row], row_starts[row + 1]):
                        inner = np.uint32(columns[k])
                        if place[inner] < 0:
                            place[inner], inners[count] = count, inner
                            store(left, count, spread(0.0))
                            count += 1
                        left[np.uint32(place[inner]), lane] = values[k]
            for k in range(size):
                store(sums, k, spread(0.0))
            for j in range(count):
                place[inners[j]] = -1
                for k in range(right[0][inners[j]], right[0][inners[j] + 1]):
                    at = slot[np.uint32(right[1][k])]
                    store(sums, at, fma(load(left, j), spread(right[2][k]), load(sums, at)))
            for lane in range(lanes):
                at = (first[g] + (top + lane - groups[g]) * runs(size)) * WIDTH
                for k in range(size):
                    flat[at + k] = sums[k, lane]


@jit
def _apply(
    blocks: DenseBlocks, x: Floats, rows: Floats, result: Floats, gathered: Floats, sums: Floats
) -> None:
    """Add Jᵀ(J x) to ``result``; or, if x is empty, Jᵀ ``rows``."""
    groups, members, lists, listed, first, entries = blocks
    flat_in, flat_out = gathered.reshape(-1), sums.reshape(-1)
    for g in range(len(groups) - 1):
        size = lists[g + 1] - lists[g]
        length, at = runs(size), first[g]
        for k in range(length):
            store(sums, k, spread(0.0))
            store(gathered, k, spread(0.0))
        for k in range(size if len(x) else 0):
            flat_in[k] = x[np.uint32(listed[lists[g] + k])]
        for r in range(groups[g], groups[g + 1]):
            total = spread(0.0)
            for k in range(length):
                total = fma(load(entries, at + k), load(gathered, k), total)
            weight = spread(across(total) if len(x) else rows[members[r]])
            for k in range(length):
                store(sums, k, fma(weight, load(entries, at + k), load(sums, k)))
            at += length
        for k in range(size):
            result[np.uint32(listed[lists[g] + k])] += flat_out[k]


class Jacobian:
    """The product of ``left`` and the local rows ``right``, whose columns are global; this rank owns ``width``.

    Rows of ``left`` with the same label should share their columns.
    """

    def __init__(self, left: SplitMatrix, labels: Ints, right: csr_array, width: int) -> None:
        self.left, self.labels, self.right, self.comm = left, labels, right, left.ghosts.comm
        extended = vstack([right, left.ghosts.rows(right[left.ghosts.asked])], format="csr")
        self.ghosts = Ghosts(self.comm, width, extended.indices)
        rows = (
            extended.indptr.astype(np.int32),
            self.ghosts.localise(extended.indices),
            extended.data,
        )
        groups, members = starts(np.bincount(labels)), np.argsort(labels, kind="stable")
        lists, listed = _list_columns(
            (left.own, left.away), rows, groups, members, len(self.ghosts)
        )
        first = starts(np.diff(groups) * -(-np.diff(lists) // WIDTH))
        self.blocks = DenseBlocks(groups, members, lists, listed, first, allocate(first[-1]))
        self.widest = int(np.diff(lists).max(initial=0)) + 1
        longest = sum(int(np.diff(part[0]).max(initial=0)) for part in (left.own, left.away))
        self._structure, self._lanes = rows[:2], (allocate(WIDTH * longest), allocate(self.widest))
        self._scratch = allocate(self.widest), allocate(self.widest)
        _fill((left.own, left.away), rows, self.blocks, len(self.ghosts), *self._lanes)

    def refill(self, entries: Floats) -> None:
        """Change the entries of ``right``, in place, keeping the symbolic product."""
        left, self.right.data = self.left, entries
        if self.comm.size > 1:
            entries = np.concatenate(
                [entries, left.ghosts.rows(self.right[left.ghosts.asked]).data]
            )
        _fill(
            (left.own, left.away),
            (*self._structure, entries),
            self.blocks,
            len(self.ghosts),
            *self._lanes,
        )

    @classmethod
    def of_local(cls, left: SplitMatrix, labels: Ints, right: csr_array) -> "Jacobian":
        """For a block-diagonal ``right``, given with local columns."""
        comm, width = left.ghosts.comm, right.shape[1]
        bounds = offsets(comm, width)
        parts = (
            right.data,
            (right.indices + bounds[comm.rank]).astype(np.int32),
            right.indptr.astype(np.int32),
        )
        return cls(left, labels, csr_array(parts, (right.shape[0], bounds[-1])), width)

    def times(self, rows: csr_array, width: int) -> "Jacobian":
        """Return J P, given P's local rows. Z must be block diagonal."""
        local = self.right.data, self.right.indices - np.int32(self.ghosts.first), self.right.indptr
        return Jacobian(
            self.left,
            self.labels,
            csr_array(local, (self.right.shape[0], rows.shape[0])) @ rows,
            width,
        )

    def _apply(self, x: Floats, rows: Floats) -> Floats:
        result = np.zeros(len(self.ghosts))
        _apply(self.blocks, x, rows, result, *self._scratch)
        return self.ghosts.collect(result)

    def transposed(self, rows: Floats) -> Floats:
        """Return Jᵀ ``rows``."""
        return self._apply(np.empty(0), rows)

    def normal(self, x: Floats) -> Floats:
        """Return Jᵀ J x."""
        return self._apply(self.ghosts.extend(x), np.empty(0))

    def mult(self, mat: Mat, x: Any, y: Any) -> None:
        y.array_w[:] = self.normal(x.array_r)

    def operator(self) -> Mat:
        """Return JᵀJ as a PETSc shell matrix, which the caller destroys."""
        return PETSc.Mat().createPython(((self.ghosts.size, None),) * 2, self, comm=self.comm)
