"""H = JᵀJ, formed from the dense blocks that supernodes make in J: several times quicker than row by row."""

import numpy as np
from scipy.sparse import coo_array, csr_array

from gpmpi.arrays import Floats, Indices, Ints, starts
from gpmpi.compiled import jit, jit_reordering
from gpmpi.parallel.collective import Comm, Route
from gpmpi.parallel.matrices import Mat, local_rows


@jit
def _pack(
    row_starts: Ints, columns: Indices, entries: Floats, groups: Ints, members: Ints, width: int
) -> tuple[Ints, Indices, Ints, Floats]:
    """Return each group's columns, and its rows as a dense block."""
    count = len(groups) - 1
    lists, blocks = np.zeros(count + 1, np.int64), np.zeros(count + 1, np.int64)
    listed, seen, slot = np.empty(len(columns), np.int32), np.full(width, -1), np.empty(width, np.int64)
    for g in range(count):
        end = lists[g]
        for row in members[groups[g] : groups[g + 1]]:
            for k in range(row_starts[row], row_starts[row + 1]):
                if seen[columns[k]] != g:
                    seen[columns[k]], listed[end] = g, columns[k]
                    end += 1
        lists[g + 1], blocks[g + 1] = end, blocks[g] + (end - lists[g]) * (groups[g + 1] - groups[g])
    dense = np.zeros(blocks[-1])
    for g in range(count):
        size = lists[g + 1] - lists[g]
        for k in range(size):
            slot[listed[lists[g] + k]] = k
        for r in range(groups[g + 1] - groups[g]):
            row = members[groups[g] + r]
            for k in range(row_starts[row], row_starts[row + 1]):
                dense[blocks[g] + r * size + slot[columns[k]]] = entries[k]
    return lists, listed[: lists[-1]].copy(), blocks, dense


@jit
def _count(lists: Ints, listed: Indices, uses: Ints, group_of: Indices) -> Ints:
    width = len(uses) - 1
    sizes, seen = np.zeros(width, np.int64), np.full(width, -1, np.int32)
    for i in range(width):
        size = 0
        for g in group_of[uses[i] : uses[i + 1]]:
            for j in listed[lists[g] : lists[g + 1]]:
                size += seen[j] != i
                seen[j] = i
        sizes[i] = size
    return sizes


@jit_reordering
def _block_column(dense: Floats, first: int, last: int, size: int, slot: int, part: Floats) -> None:
    """Set ``part`` to one column of BᵀB, for the block B in dense[first:last] with rows of ``size``."""
    part[:size] = 0.0
    for start in range(first, last, size):
        row = dense[start : start + size]
        weight = row[slot]
        if weight != 0:
            for k in range(size):
                part[k] += weight * row[k]


@jit
def _multiply(
    lists: Ints,
    listed: Indices,
    blocks: Ints,
    dense: Floats,
    uses: Ints,
    group_of: Indices,
    slot_of: Indices,
    names: Indices,
    offsets: Ints,
) -> tuple[Indices, Floats]:
    """Compute H column by column. Appending each to the rows leaves those sorted."""
    width = len(uses) - 1
    columns, entries, ends = np.empty(offsets[-1], np.int32), np.empty(offsets[-1]), offsets[:-1].copy()
    sums, seen, touched, part = (
        np.zeros(width),
        np.full(width, -1, np.int32),
        np.empty(width + 1, np.int32),
        np.empty(width),
    )
    for i in range(width):
        count = 0
        for use in range(uses[i], uses[i + 1]):
            g = group_of[use]
            own = listed[lists[g] : lists[g + 1]]
            _block_column(dense, blocks[g], blocks[g + 1], len(own), slot_of[use], part)
            for k in range(len(own)):
                at = np.uint32(own[k])
                sums[at] += part[k]
                touched[count] = at
                count += seen[at] != i
                seen[at] = i
        for j in touched[:count]:
            columns[ends[j]], entries[ends[j]] = names[i], sums[j]
            ends[j] += 1
            sums[j] = 0.0
    return columns, entries


def _local_product(
    rows: csr_array, first: int, last: int, labels: Ints
) -> tuple[Ints, Indices, Floats, Ints]:
    """Return the CSR rows of this rank's share of the sum, for its own columns and the ghosts that it touches."""
    foreign = (rows.indices < first) | (rows.indices >= last)
    ghosts = np.unique(rows.indices[foreign])
    names = np.concatenate([ghosts[ghosts < first], np.arange(first, last), ghosts[ghosts >= last]]).astype(
        np.int32
    )
    columns = rows.indices.astype(np.int32) - np.int32(first - np.searchsorted(ghosts, first))
    columns[foreign] = np.searchsorted(names, rows.indices[foreign])
    groups, members = starts(np.bincount(labels)), np.argsort(labels, kind="stable")
    lists, listed, blocks, dense = _pack(
        rows.indptr.astype(np.int64), columns, rows.data, groups, members, len(names)
    )
    del rows, columns, foreign
    slots = (np.arange(len(listed)) - np.repeat(lists[:-1], np.diff(lists))).astype(np.int32)
    by_column = csr_array((slots, listed, lists), (len(lists) - 1, len(names))).tocsc()
    uses, group_of = by_column.indptr.astype(np.int64), by_column.indices.astype(np.int32)
    offsets = starts(_count(lists, listed, uses, group_of))
    return (
        offsets,
        *_multiply(lists, listed, blocks, dense, uses, group_of, by_column.data, names, offsets),
        names,
    )


def normal_rows(comm: Comm, jacobian: Mat, labels: Ints) -> csr_array:
    """Return this rank's rows of JᵀJ. Local rows of J with the same label should share columns. Collective."""
    bounds = jacobian.getOwnershipRangesColumn()
    first, last = bounds[comm.rank], bounds[comm.rank + 1]
    offsets, columns, entries, names = _local_product(local_rows(jacobian), first, last, labels)
    low, high = np.searchsorted(names, [first, last])
    own, shape = slice(offsets[low], offsets[high]), (last - first, bounds[-1])
    row_starts = (offsets[low : high + 1] - offsets[low]).astype(
        np.int32 if offsets[-1] < 2**31 else np.int64
    )
    result = csr_array((entries[own], columns[own], row_starts), shape)
    if comm.size == 1:
        return result
    away = np.r_[: own.start, own.stop : offsets[-1]]
    at = names[np.searchsorted(offsets, away, side="right") - 1]
    route = Route(comm, np.searchsorted(bounds, at, side="right") - 1)
    arrived = route.send(entries[away]), (route.send(at) - np.int32(first), route.send(columns[away]))
    return result + coo_array(arrived, shape).tocsr()
