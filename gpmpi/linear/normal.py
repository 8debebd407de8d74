"""The entries of H = JᵀJ, formed from J's dense blocks: several times quicker than row by row."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array

from gpmpi.arrays import Floats, Indices, Ints, starts
from gpmpi.compiled import jit
from gpmpi.gp.lanes import WIDTH, allocate, fma, load, spread, store
from gpmpi.linear.jacobian import DenseBlocks, Jacobian, runs
from gpmpi.parallel.collective import Route
from gpmpi.parallel.matrices import check_indices


class NormalRows(NamedTuple):
    """This rank's rows of H, with global columns, are ``own`` + ``received``; adding them up costs a copy."""

    own: csr_array
    received: csr_array

    def summed(self) -> csr_array:
        return self.own + self.received if self.received.nnz else self.own


@jit
def _count(lists: Ints, listed: Indices, uses: Indices, group_of: Indices) -> Ints:
    width = len(uses) - 1
    sizes, seen = np.zeros(width, np.int64), np.full(width, -1, np.int32)
    for i in range(width):
        size = 0
        for use in range(uses[i], uses[i + 1]):
            for k in range(lists[group_of[use]], lists[group_of[use] + 1]):
                j = np.uint32(listed[k])
                size += seen[j] != i
                seen[j] = i
        sizes[i] = size
    return sizes


@jit
def _multiply(
    blocks: DenseBlocks,
    by_column: tuple[Indices, Indices, Indices],
    names: Indices,
    order: Ints,
    ends: Ints,
    columns: Indices,
    entries: Floats,
    part: Floats,
) -> None:
    """Compute H's columns in global order. Appending each to the rows leaves those sorted."""
    uses, group_of, slot_of = by_column
    lists, listed, first, dense = blocks.lists, blocks.listed, blocks.first, blocks.entries
    flat, flat_part = dense.reshape(-1), part.reshape(-1)
    sums, seen, touched = (
        np.zeros(len(names)),
        np.full(len(names), -1, np.int32),
        np.empty(len(names) + 1, np.uint32),
    )
    for i in order:
        count = 0
        for use in range(uses[i], uses[i + 1]):
            g, slot = group_of[use], slot_of[use]
            size = lists[g + 1] - lists[g]
            length = runs(size)
            for k in range(0, length, 2):
                low = high = spread(0.0)
                other = min(k + 1, length - 1)
                for row in range(first[g], first[g + 1], length):
                    weight = spread(flat[np.uint64(row * WIDTH + slot)])
                    low, high = (
                        fma(weight, load(dense, row + k), low),
                        fma(weight, load(dense, row + other), high),
                    )
                store(part, k, low)
                store(part, other, high)
            for k in range(size):
                at = np.uint32(listed[np.uint64(lists[g] + k)])
                sums[at] += flat_part[k]
                touched[np.uint64(count)] = at
                count += seen[at] != i
                seen[at] = i
        for j in touched[:count]:
            end = np.uint64(ends[j])
            columns[end], entries[end] = names[i], sums[j]
            ends[j] += 1
            sums[j] = 0.0


def normal_rows(jacobian: Jacobian) -> NormalRows:
    """Collective."""
    blocks, ghosts, names = jacobian.blocks, jacobian.ghosts, jacobian.ghosts.names
    slots = (
        np.arange(len(blocks.listed)) - np.repeat(blocks.lists[:-1], np.diff(blocks.lists))
    ).astype(np.int32)
    table = csr_array(
        (slots, blocks.listed, blocks.lists), (len(blocks.lists) - 1, len(names))
    ).tocsc()
    by_column = table.indptr.astype(np.int32), table.indices.astype(np.int32), table.data
    row_starts = starts(_count(blocks.lists, blocks.listed, *by_column[:2]))
    check_indices(ghosts.comm, row_starts[-1])
    columns, entries = np.empty(row_starts[-1], np.int32), np.empty(row_starts[-1])
    order, part = np.argsort(names, kind="stable"), allocate(jacobian.widest)
    _multiply(blocks, by_column, names, order, row_starts[:-1].copy(), columns, entries, part)

    cut, shape = row_starts[ghosts.size], (ghosts.size, ghosts.bounds[-1])
    at = np.repeat(ghosts.indices, np.diff(row_starts[ghosts.size :]))
    route = Route(ghosts.comm, np.searchsorted(ghosts.bounds, at, side="right") - 1)
    received = (
        route.send(entries[cut:]),
        (route.send(at) - np.int32(ghosts.first), route.send(columns[cut:])),
    )
    own = entries[:cut], columns[:cut], row_starts[: ghosts.size + 1].astype(np.int32)
    return NormalRows(csr_array(own, shape), coo_array(received, shape).tocsr())
