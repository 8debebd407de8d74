"""The entries of H = JᵀJ, formed from J's dense blocks: several times quicker than row by row."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array

from gpmpi.arrays import Floats, Indices, Ints, SparseRows, starts
from gpmpi.compiled import inline, jit
from gpmpi.gp.lanes import WIDTH, allocate, fma, load, spread, store
from gpmpi.linear.jacobian import DenseBlocks, Jacobian, runs
from gpmpi.parallel.collective import Route
from gpmpi.parallel.matrices import check_indices


class NormalRows(NamedTuple):
    """This rank's rows of H, with global columns, are ``own`` + ``received`` from other ranks."""

    own: csr_array
    received: csr_array

    def summed(self) -> csr_array:
        """Add them up, which costs a copy."""
        return self.own + self.received if self.received.nnz else self.own


class _Uses(NamedTuple):
    """Column i of J is column ``slot[k]`` of ``block[k]``, for k from ``starts[i]`` on."""

    starts: Indices
    block: Indices
    slot: Indices


@jit
def _count(blocks: DenseBlocks, uses: _Uses) -> Ints:
    """Return the length of each row of H."""
    width = len(uses.starts) - 1
    sizes = np.zeros(width, np.int64)
    seen = np.full(width, -1, np.int32)
    for i in range(width):
        size = 0
        for g in uses.block[uses.starts[i] : uses.starts[i + 1]]:
            for column in blocks.listed[blocks.lists[g] : blocks.lists[g + 1]]:
                size += seen[np.uint32(column)] != i
                seen[np.uint32(column)] = i
        sizes[i] = size
    return sizes


@inline
def _block_column(blocks: DenseBlocks, g: int, slot: int, flat: Floats, part: Floats) -> None:
    """Set ``part`` to one column of BᵀB for block g. Two runs at a time hide the latency."""
    length = runs(blocks.lists[g + 1] - blocks.lists[g])
    for k in range(0, length, 2):
        other = min(k + 1, length - 1)
        low = high = spread(0.0)
        for row in range(blocks.first[g], blocks.first[g + 1], length):
            weight = spread(flat[np.uint64(row * WIDTH + slot)])
            low = fma(weight, load(blocks.entries, row + k), low)
            high = fma(weight, load(blocks.entries, row + other), high)
        store(part, k, low)
        store(part, other, high)


@jit
def _multiply(
    blocks: DenseBlocks, uses: _Uses, names: Indices, order: Ints, result: SparseRows, part: Floats
) -> None:
    """Compute H's columns in global ``order``. Appending each to the rows leaves those sorted."""
    flat = blocks.entries.reshape(-1)
    flat_part = part.reshape(-1)
    ends = result.starts[:-1].copy()
    sums = np.zeros(len(names))
    seen = np.full(len(names), -1, np.int32)
    touched = np.empty(len(names) + 1, np.uint32)
    for i in order:
        count = 0
        for use in range(uses.starts[i], uses.starts[i + 1]):
            g = uses.block[use]
            _block_column(blocks, g, uses.slot[use], flat, part)
            first = blocks.lists[g]
            for k in range(blocks.lists[g + 1] - first):
                at = np.uint32(blocks.listed[np.uint64(first + k)])
                sums[at] += flat_part[k]
                touched[np.uint64(count)] = at
                count += seen[at] != i
                seen[at] = i
        for j in touched[:count]:
            end = np.uint64(ends[j])
            result.columns[end] = names[i]
            result.entries[end] = sums[j]
            ends[j] += 1
            sums[j] = 0.0


def _uses(blocks: DenseBlocks, width: int) -> _Uses:
    slots = np.arange(len(blocks.listed)) - np.repeat(blocks.lists[:-1], np.diff(blocks.lists))
    parts = (slots.astype(np.int32), blocks.listed, blocks.lists)
    table = csr_array(parts, (len(blocks.lists) - 1, width)).tocsc()
    return _Uses(table.indptr.astype(np.int32), table.indices.astype(np.int32), table.data)


def normal_rows(jacobian: Jacobian) -> NormalRows:
    """Return this rank's rows of JᵀJ. Collective."""
    ghosts = jacobian.ghosts
    names = ghosts.names
    uses = _uses(jacobian.blocks, len(names))
    row_starts = starts(_count(jacobian.blocks, uses))
    check_indices(ghosts.comm, row_starts[-1])
    rows = SparseRows(row_starts, np.empty(row_starts[-1], np.int32), np.empty(row_starts[-1]))
    order = np.argsort(names, kind="stable")
    _multiply(jacobian.blocks, uses, names, order, rows, allocate(jacobian.widest))

    # The rows of the ghosts, which follow this rank's own, go to their owners.
    cut = row_starts[ghosts.size]
    at = np.repeat(ghosts.indices, rows.lengths[ghosts.size :])
    route = Route(ghosts.comm, np.searchsorted(ghosts.bounds, at, side="right") - 1)
    places = (route.send(at) - np.int32(ghosts.first), route.send(rows.columns[cut:]))
    shape = (ghosts.size, ghosts.bounds[-1])
    received = coo_array((route.send(rows.entries[cut:]), places), shape)
    own = (rows.entries[:cut], rows.columns[:cut], row_starts[: ghosts.size + 1].astype(np.int32))
    return NormalRows(csr_array(own, shape), received.tocsr())
