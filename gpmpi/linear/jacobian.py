"""J = Uᵀ Z, held as one small dense block for each supernode. All is collective.

In that form JᵀJ x takes one pass over memory, with no index for each entry. Indices are cast to
unsigned in the hot loops, which spares Numba's test for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from gpmpi.arrays import Floats, Indices, Ints, SparseRows, starts
from gpmpi.compiled import inline, jit
from gpmpi.gp.lanes import WIDTH, across, allocate, fma, load, spread, store
from gpmpi.parallel.collective import offsets
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.parallel.matrices import Mat, PETSc
from gpmpi.parallel.split import SplitMatrix

type Split = tuple[SparseRows, SparseRows]  # The same rows, in own and in ghost columns.


class DenseBlocks(NamedTuple):
    """Block g has the rows ``members[groups[g]:groups[g + 1]]``.

    Its columns are ``listed[lists[g]:lists[g + 1]]``. Its rows, padded to whole runs of WIDTH,
    follow one another from run ``first[g]`` of ``entries``.
    """

    groups: Ints
    members: Ints
    lists: Ints
    listed: Indices
    first: Ints
    entries: Floats


@inline
def runs(count: int) -> int:
    """Return how many runs of WIDTH hold so many numbers."""
    return (count + WIDTH - 1) // WIDTH


@jit
def _list_columns(
    left: Split, right: SparseRows, groups: Ints, members: Ints, width: int
) -> tuple[Ints, Indices]:
    """Return the columns of the product in each group of rows."""
    lists = np.zeros(len(groups), np.int64)
    listed = np.empty(4 * len(members) + width, np.int32)  # It doubles when it is nearly full.
    passed = np.full(len(right.starts), -1, np.int32)  # The last group to read each row of right.
    seen = np.full(width, -1, np.int32)
    for g in range(len(groups) - 1):
        end = lists[g]
        if end + width > len(listed):
            listed = np.concatenate((listed, listed))
        for part in left:
            for row in members[groups[g] : groups[g + 1]]:
                for inner in part.columns[part.starts[row] : part.starts[row + 1]]:
                    if passed[np.uint32(inner)] == g:
                        continue
                    passed[inner] = g
                    for column in right.columns[right.starts[inner] : right.starts[inner + 1]]:
                        if seen[column] != g:
                            seen[column] = g
                            listed[end] = column
                            end += 1
        lists[g + 1] = end
    return lists, listed[: lists[-1]].copy()


@inline
def _gather_rows(left: Split, rows: Ints, place: Indices, inners: Indices, lanes: Floats) -> int:
    """Put each row in a lane, list the columns that they have in ``inners``, and count those."""
    count = 0
    for part in left:
        for lane in range(len(rows)):
            for k in range(part.starts[rows[lane]], part.starts[rows[lane] + 1]):
                inner = np.uint32(part.columns[k])
                if place[inner] < 0:
                    place[inner] = count
                    inners[count] = inner
                    store(lanes, count, spread(0.0))
                    count += 1
                lanes[np.uint32(place[inner]), lane] = part.entries[k]
    return count


@jit
def _fill(
    left: Split, right: SparseRows, blocks: DenseBlocks, width: int, lanes: Floats, sums: Floats
) -> None:
    """Multiply, WIDTH rows at a time."""
    groups, members, lists, listed, first, entries = blocks
    flat = entries.reshape(-1)
    slot = np.empty(width, np.int32)
    inners = np.empty(len(lanes), np.int32)
    place = np.full(len(right.starts), -1, np.int32)
    for g in range(len(groups) - 1):
        size = lists[g + 1] - lists[g]
        for k in range(size):
            slot[listed[lists[g] + k]] = k
        for top in range(groups[g], groups[g + 1], WIDTH):
            rows = members[top : min(top + WIDTH, groups[g + 1])]
            count = _gather_rows(left, rows, place, inners, lanes)
            for k in range(size):
                store(sums, k, spread(0.0))
            for j in range(count):
                place[inners[j]] = -1
                for k in range(right.starts[inners[j]], right.starts[inners[j] + 1]):
                    at = slot[np.uint32(right.columns[k])]
                    store(sums, at, fma(load(lanes, j), spread(right.entries[k]), load(sums, at)))
            for lane in range(len(rows)):
                at = (first[g] + (top + lane - groups[g]) * runs(size)) * WIDTH
                for k in range(size):
                    flat[at + k] = sums[k, lane]


@jit
def _apply(
    blocks: DenseBlocks, x: Floats, rows: Floats, result: Floats, gathered: Floats, sums: Floats
) -> None:
    """Add Jᵀ(J x) to ``result``; or, if x is empty, Jᵀ ``rows``."""
    groups, members, lists, listed, first, entries = blocks
    flat_in = gathered.reshape(-1)
    flat_out = sums.reshape(-1)
    for g in range(len(groups) - 1):
        size = lists[g + 1] - lists[g]
        length = runs(size)
        at = first[g]
        for k in range(length):
            store(sums, k, spread(0.0))
            store(gathered, k, spread(0.0))
        for k in range(size if len(x) else 0):
            flat_in[k] = x[np.uint32(listed[lists[g] + k])]
        for r in range(groups[g], groups[g + 1] if size else groups[g]):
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
    """The product of ``left`` and the local rows ``right``, whose columns are global.

    This rank owns ``width`` of those. Rows of ``left`` with the same label should share their
    columns.
    """

    def __init__(self, left: SplitMatrix, labels: Ints, right: csr_array, width: int) -> None:
        self.left = left
        self.labels = labels
        self.right = right
        self.comm = left.ghosts.comm
        extended = vstack([right, left.ghosts.rows(right[left.ghosts.asked])], format="csr")
        self.ghosts = Ghosts(self.comm, width, extended.indices)
        rows = SparseRows(extended.indptr.astype(np.int32), self.ghosts.sites, extended.data)
        groups = starts(np.bincount(labels))
        members = np.argsort(labels, kind="stable")
        lists, listed = _list_columns(left.parts, rows, groups, members, len(self.ghosts))
        first = starts(np.diff(groups) * ((np.diff(lists) + WIDTH - 1) // WIDTH))
        self.blocks = DenseBlocks(groups, members, lists, listed, first, allocate(first[-1]))
        self.widest = int(np.diff(lists).max(initial=0)) + 1
        longest = sum(int(part.lengths.max(initial=0)) for part in left.parts)
        self._lanes = allocate(WIDTH * longest)
        self._gathered = allocate(self.widest)
        self._sums = allocate(self.widest)
        self._rows = rows
        self._multiply()

    def _multiply(self) -> None:
        _fill(self.left.parts, self._rows, self.blocks, len(self.ghosts), self._lanes, self._sums)

    def refill(self, entries: Floats) -> None:
        """Change the entries of ``right``, in place, keeping the symbolic product."""
        self.right.data = entries
        if self.comm.size > 1:
            ghosts = self.left.ghosts
            entries = np.concatenate([entries, ghosts.rows(self.right[ghosts.asked]).data])
        self._rows = self._rows._replace(entries=entries)
        self._multiply()

    @classmethod
    def of_local(cls, left: SplitMatrix, labels: Ints, right: csr_array) -> "Jacobian":
        """Return the product with a block-diagonal ``right``, which is given with local columns."""
        comm = left.ghosts.comm
        height, width = right.shape
        bounds = offsets(comm, width)
        columns = (right.indices + bounds[comm.rank]).astype(np.int32)
        parts = (right.data, columns, right.indptr.astype(np.int32))
        return cls(left, labels, csr_array(parts, (height, bounds[-1])), width)

    def times(self, rows: csr_array, width: int) -> "Jacobian":
        """Return J P, given P's local ``rows`` and ``width``. Z must be block diagonal."""
        columns = self.right.indices - np.int32(self.ghosts.first)
        shape = (self.right.shape[0], rows.shape[0])
        local = csr_array((self.right.data, columns, self.right.indptr), shape)
        return Jacobian(self.left, self.labels, local @ rows, width)

    def _apply(self, x: Floats, rows: Floats) -> Floats:
        result = np.zeros(len(self.ghosts))
        _apply(self.blocks, x, rows, result, self._gathered, self._sums)
        return self.ghosts.collect(result)

    def transposed(self, rows: Floats) -> Floats:
        """Return Jᵀ ``rows``."""
        return self._apply(np.empty(0), rows)

    def normal(self, x: Floats) -> Floats:
        """Return Jᵀ J x."""
        return self._apply(self.ghosts.extend(x), np.empty(0))

    def mult(self, mat: Mat, x: Any, y: Any) -> None:
        """Set y to Jᵀ J x, for PETSc."""
        y.array_w[:] = self.normal(x.array_r)

    def operator(self) -> Mat:
        """Return JᵀJ as a PETSc shell matrix, which the caller destroys."""
        return PETSc.Mat().createPython(((self.ghosts.size, None),) * 2, self, comm=self.comm)
