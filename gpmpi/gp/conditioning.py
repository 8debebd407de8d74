"""Regression of functionals on a few others nearby: the one computation behind the factor's columns,
prediction between points and multigrid interpolation. Nothing here is collective.

A *site* is a point with the functionals measured there; a *block* is a short ordered list of sites.
One Cholesky factorisation of a block's Gram matrix regresses each functional on all before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices, Ints, starts
from gpmpi.compiled import inline, jit
from gpmpi.errors import ConvergenceError
from gpmpi.gp.cholesky import PANEL, factorise, innovation, packed
from gpmpi.gp.covariance import DEPTH, follow, workspace
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.lanes import WIDTH, allocate, exact_sum, load, load_wide, store, store_wide
from gpmpi.gp.table import DISPLACEMENT, SHRINK, Table, covariance_table

ABSENT = -1
PROBE = -2  # A functional that is predicted, and that nothing is conditioned on.

# Relative to a unit diagonal, double-double rounding is about 1e-31; smaller pivots than this are noise.
_SMALLEST_PIVOT = 1e-29
_MOST_HALVINGS = 24


class Blocks(NamedTuple):
    """Blocks over sites, for F functionals of which the first is the value.

    Block b lists ``sites[starts[b]:starts[b + 1]]`` in order; where ``wanted`` is set, it yields that
    site's regressions. ``columns[site, f]`` is a functional's index in z, or ABSENT or PROBE, and
    ``rows[site, f]`` is the row of the result that its regression goes to, or -1. With
    ``values_first``, functional 0 of every site precedes all others. Along an axis with a finite
    ``period``, each site stands at its image nearest to the block's last site.
    """

    starts: Ints
    sites: Indices
    wanted: Flags
    coordinates: Floats
    columns: Indices
    rows: Indices
    period: Floats
    values_first: bool = False


class Regressions(NamedTuple):
    """Sparse rows r, with sorted columns, and the variance of each r · z.

    r · z is a functional less its conditional mean. A probe is not in z, so there -r · z is its mean.
    """

    starts: Ints
    columns: Indices
    weights: Floats
    variance: Floats


class _Batch(NamedTuple):
    """Work arrays for WIDTH blocks. The last axis is the lane."""

    sizes: Ints  # Functionals in each block.
    slot: Ints  # [site, functional] -> place in the Gram matrix, or -1.
    shared: Ints  # That place, if all lanes agree on it; otherwise -2.
    column: Ints
    row: Ints
    by_column: Ints
    is_value: Flags
    coordinates: Floats
    balance: Floats  # Powers of two that bring each functional's variance just below 1.
    scale: Floats
    known: Floats
    matrix: Floats
    pivots: Floats
    inverses: Floats
    unit: Floats
    weights: Floats
    pairs: Ints


@inline
def _image(x: float, centre: float, period: float) -> float:
    if abs(x - centre) > 0.5 * period:
        return x - period if x > centre else x + period
    return x


@jit
def _measure(blocks: Blocks, lengths: Ints, sizes: Ints, width: Floats) -> None:
    """Find the length of each row, and each block's number of functionals and diameter."""
    count = blocks.columns.shape[1]
    for block in range(len(sizes)):
        first, last = blocks.starts[block], blocks.starts[block + 1]
        known = 0
        for sweep in range(2):
            cut = 1 if blocks.values_first else count
            for entry in range(first, last):
                site = blocks.sites[entry]
                for f in range(cut * sweep, count if sweep else cut):
                    if blocks.columns[site, f] != ABSENT:
                        sizes[block] += 1
                        known += blocks.columns[site, f] >= 0
                        if blocks.wanted[entry] and blocks.rows[site, f] >= 0:
                            lengths[blocks.rows[site, f]] = known
        for axis in range(blocks.coordinates.shape[1]):
            low, high, centre = np.inf, -np.inf, blocks.coordinates[blocks.sites[last - 1], axis]
            for entry in range(first, last):
                x = _image(
                    blocks.coordinates[blocks.sites[entry], axis], centre, blocks.period[axis]
                )
                low, high = min(low, x), max(high, x)
            width[block] = max(width[block], high - low)


@jit
def _arrange(blocks: Blocks, chosen: Ints, batch: _Batch) -> tuple[int, int]:
    """Give each functional of the chosen blocks its place; return the most sites and the padded size."""
    count, dimension = blocks.columns.shape[1], blocks.coordinates.shape[1]
    slot, columns, sites = batch.slot, blocks.columns, blocks.sites
    most = 0
    for block in chosen:
        most = max(most, blocks.starts[block + 1] - blocks.starts[block])
    slot[:most] = -1
    cut = 1 if blocks.values_first else count
    size = 0
    for lane in range(WIDTH):
        first, last = blocks.starts[chosen[lane]], blocks.starts[chosen[lane] + 1]
        for axis in range(dimension):
            centre = blocks.coordinates[sites[last - 1], axis]
            for p in range(most):
                x = blocks.coordinates[sites[min(first + p, last - 1)], axis]
                batch.coordinates[p * dimension + axis, lane] = _image(
                    x, centre, blocks.period[axis]
                )
        place = 0
        for sweep in range(2):
            for entry in range(first, last):
                site = sites[entry]
                for f in range(cut * sweep, count if sweep else cut):
                    if columns[site, f] != ABSENT:
                        slot[entry - first, f, lane] = place
                        batch.column[lane, place] = columns[site, f]
                        batch.row[lane, place] = (
                            blocks.rows[site, f] if blocks.wanted[entry] else -1
                        )
                        batch.known[place, lane] = columns[site, f] >= 0
                        batch.is_value[lane, place] = f == 0
                        batch.scale[place, lane] = batch.balance[f, lane]
                        place += 1
        batch.sizes[lane] = place
        size = max(size, place)
    for p in range(most):
        for f in range(count):
            batch.shared[p, f] = slot[p, f, 0]
            for lane in range(1, WIDTH):
                if slot[p, f, lane] != slot[p, f, 0]:
                    batch.shared[p, f] = -2
    return most, (size + PANEL - 1) // PANEL * PANEL


@jit
def _balance(table: Table, work: Floats, shrink: Floats, dimension: int, balance: Floats) -> None:
    for i in range(DEPTH):
        for lane in range(WIDTH):
            work[2 * (SHRINK * DEPTH + i), lane] = shrink[lane] ** 2
    work[2 * DISPLACEMENT * DEPTH : 2 * (DISPLACEMENT + dimension) * DEPTH] = 0.0
    follow(table, work)
    for f in range(len(table.results)):
        for lane in range(WIDTH):
            variance = work[2 * table.results[f, f] * DEPTH, lane]
            balance[f, lane] = 2.0 ** -np.ceil(0.5 * np.log2(variance))


@inline
def _entry(a: int, b: int) -> int:
    return packed(max(a, b)) + min(a, b)


@jit
def _assemble(
    table: Table, work: Floats, batch: _Batch, sites: int, size: int, dimension: int, nugget: float
) -> None:
    """Fill the balanced Gram matrices, padded with the identity."""
    matrix, slot, shared, pairs, balance = (
        batch.matrix,
        batch.slot,
        batch.shared,
        batch.pairs,
        batch.balance,
    )
    coordinates, results, spare = batch.coordinates, table.results, batch.unit
    total = packed(sites)
    for start in range(0, total, DEPTH):
        depth = min(DEPTH, total - start)
        for i in range(depth):
            p, q = pairs[start + i, 0], pairs[start + i, 1]
            for axis in range(dimension):
                x, y = (
                    load(coordinates, p * dimension + axis),
                    load(coordinates, q * dimension + axis),
                )
                store_wide(work, (DISPLACEMENT + axis) * DEPTH + i, exact_sum(x, -y))
        follow(table, work)
        for f in range(len(results)):
            for g in range(len(results)):
                both = load(balance, f) * load(balance, g)
                for i in range(depth):
                    p, q = pairs[start + i, 0], pairs[start + i, 1]
                    a, b = shared[p, f], shared[q, g]
                    if a == -1 or b == -1:
                        continue
                    high, low = load_wide(work, results[f, g] * DEPTH + i)
                    if a >= 0 and b >= 0:
                        store_wide(matrix, _entry(a, b), (high * both, low * both))
                        continue
                    store(spare, 0, high * both)
                    store(spare, 1, low * both)
                    for lane in range(WIDTH):
                        a, b = slot[p, f, lane], slot[q, g, lane]
                        if a >= 0 and b >= 0:
                            at = 2 * _entry(a, b)
                            matrix[at, lane], matrix[at + 1, lane] = spare[0, lane], spare[1, lane]
    for lane in range(WIDTH):
        for a in range(batch.sizes[lane], size):
            for at in range(2 * packed(a), 2 * packed(a + 1)):
                matrix[at, lane] = 0.0
            batch.known[a, lane] = 0.0
        if nugget > 0:
            for a in range(batch.sizes[lane]):
                at = 2 * _entry(a, a)
                extra = nugget * matrix[at, lane] * batch.known[a, lane]
                high = matrix[at, lane] + extra
                matrix[at + 1, lane] += extra - (high - matrix[at, lane])
                matrix[at, lane] = high


@inline
def _cancel_constants(batch: _Batch, lane: int, own: int) -> None:
    """Make the weights on values add up to zero, as they would to rounding had the kernel not been shortened.

    The solve multiplies what they leave of a constant by h⁻², at every point with the same sign.
    """
    high, low, nearest = 0.0, 0.0, -1
    for a in range(own + 1):
        if batch.is_value[lane, a]:
            high, error = exact_sum(high, batch.weights[a, lane])
            low += error
            if batch.known[a, lane] and (
                nearest < 0 or abs(batch.weights[a, lane]) > abs(batch.weights[nearest, lane])
            ):
                nearest = a
    if nearest >= 0 and abs(high + low) < 1e-9 * abs(batch.weights[nearest, lane]):
        batch.weights[nearest, lane] -= high + low


@jit
def _emit(batch: _Batch, size: int, variance_factor: Floats, result: Regressions) -> None:
    """Write the wanted rows of the factorised blocks."""
    column, row, by_column, scale, weights = (
        batch.column,
        batch.row,
        batch.by_column,
        batch.scale,
        batch.weights,
    )
    for lane in range(WIDTH):
        for a in range(batch.sizes[lane]):
            own, before = column[lane, a], 0
            for b in range(batch.sizes[lane]):
                before += (column[lane, b] < own) | ((column[lane, b] == own) & (b < a))
            by_column[lane, before] = a
    place = batch.sizes.copy()
    while True:
        batch.unit[:size] = 0.0
        top = 0
        for lane in range(WIDTH):
            place[lane] -= 1
            while place[lane] >= 0 and row[lane, place[lane]] < 0:
                place[lane] -= 1
            if place[lane] >= 0:
                batch.unit[place[lane], lane] = 1.0
                top = max(top, place[lane] + 1)
        if top == 0:
            return
        innovation(batch.matrix, top, batch.inverses, batch.unit, weights)
        for lane in range(WIDTH):
            own = place[lane]
            if own < 0:
                continue
            if variance_factor[lane] < 1:
                _cancel_constants(batch, lane, own)
            unscale, at = 1.0 / scale[own, lane], result.starts[row[lane, own]]
            variance = max(batch.pivots[own, lane], 0.0) * unscale**2 * variance_factor[lane]
            result.variance[row[lane, own]] = variance
            for k in range(batch.sizes[lane]):
                a = by_column[lane, k]
                if a <= own and column[lane, a] >= 0:
                    result.columns[at] = column[lane, a]
                    weight = (
                        weights[a, lane] if abs(weights[a, lane]) > 1e-40 else 0.0
                    )  # Subnormals are slow.
                    result.weights[at] = weight * scale[a, lane] * unscale
                    at += 1


@jit
def _regress(
    table: Table,
    work: Floats,
    blocks: Blocks,
    queue: Ints,
    shrink: Floats,
    nu: float,
    nugget: float,
    batch: _Batch,
    result: Regressions,
    failed: Flags,
) -> None:
    dimension = blocks.coordinates.shape[1]
    chosen, kappa, variance_factor = np.empty(WIDTH, np.int64), np.zeros(WIDTH), np.ones(WIDTH)
    for start in range(0, len(queue), WIDTH):
        changed = False
        for lane in range(WIDTH):
            chosen[lane] = queue[min(start + lane, len(queue) - 1)]
            if kappa[lane] != shrink[chosen[lane]]:
                kappa[lane], changed = shrink[chosen[lane]], True
                variance_factor[lane] = kappa[lane] ** (-2 * nu)
        if changed:
            _balance(table, work, kappa, dimension, batch.balance)
            if nugget > 0:  # Room for it below a diagonal of 1.
                batch.balance[:] *= 0.5
        sites, size = _arrange(blocks, chosen, batch)
        _assemble(table, work, batch, sites, size, dimension, nugget)
        factorise(batch.matrix, size, batch.known, batch.pivots, batch.inverses)
        for lane in range(WIDTH):
            for a in range(batch.sizes[lane]):
                if batch.known[a, lane] and not batch.pivots[a, lane] > _SMALLEST_PIVOT:
                    failed[chosen[lane]] = True
        _emit(batch, size, variance_factor, result)


def _batch(sites: int, size: int, functionals: int, dimension: int) -> _Batch:
    size += PANEL
    return _Batch(
        sizes=np.zeros(WIDTH, np.int64),
        slot=np.zeros((sites, functionals, WIDTH), np.int64),
        shared=np.zeros((sites, functionals), np.int64),
        column=np.zeros((WIDTH, size), np.int64),
        row=np.zeros((WIDTH, size), np.int64),
        by_column=np.zeros((WIDTH, size), np.int64),
        is_value=np.zeros((WIDTH, size), bool),
        coordinates=allocate(sites * dimension),
        balance=allocate(functionals),
        scale=allocate(size),
        known=allocate(size),
        matrix=allocate(size * (size + 1)),
        pivots=allocate(size),
        inverses=allocate(2 * size),
        unit=allocate(size),
        weights=allocate(size),
        pairs=np.column_stack(np.tril_indices(sites)),
    )


@dataclass
class Task:
    """Blocks whose coordinates are already stretched for ``kernel``."""

    kernel: Kernel
    functionals: tuple[Functional, ...]
    blocks: Blocks


def _first_shrink(task: Task, width: Floats) -> Floats:
    """Guess the power of two κ by which each block's lengthscale must be shortened.

    Pivots fall like h^(2ν) with the spacing h. Shortening, and dividing variances by κ^(2ν), keeps
    the kernel's leading odd term, which is all that the regression sees at such spacings.
    """
    if task.kernel.nugget > 100 * _SMALLEST_PIVOT:
        return np.ones(len(width))
    spacing = width / np.diff(task.blocks.starts) ** (1 / task.blocks.coordinates.shape[1])
    least = 1e-23 ** (0.5 / task.kernel.nu)
    return 2.0 ** np.ceil(np.log2(np.maximum(least / np.where(spacing > 0, spacing, least), 1.0)))


def _by_functionals(task: Task) -> Iterator[tuple[Task, Ints]]:
    """Split the blocks by the functionals they hold, so that most do not pay for those on the boundary."""
    blocks, bits = task.blocks, 1 << np.arange(len(task.functionals))
    masks = ((blocks.columns != ABSENT) @ bits).astype(np.min_scalar_type(2 * bits[-1]))
    held = np.bitwise_or.reduceat(masks[blocks.sites], blocks.starts[:-1]) | blocks.values_first
    for mask in np.unique(held):
        kept = np.flatnonzero(mask & bits)
        columns, rows = (
            np.ascontiguousarray(array[:, kept]) for array in (blocks.columns, blocks.rows)
        )
        functionals = tuple(task.functionals[f] for f in kept)
        yield (
            Task(task.kernel, functionals, blocks._replace(columns=columns, rows=rows)),
            np.flatnonzero(held == mask),
        )


def _complete(task: Task, queue: Ints, sizes: Ints, shrink: Floats, result: Regressions) -> None:
    kernel, blocks = task.kernel, task.blocks
    table = covariance_table(kernel, task.functionals)
    work, sites = workspace(table), np.diff(blocks.starts)[queue].max()
    batch = _batch(sites, int(sizes[queue].max()), len(task.functionals), len(kernel.stretch))
    queue = queue[np.lexsort((shrink[queue], sizes[queue]))]
    for _ in range(_MOST_HALVINGS):
        failed = np.zeros(len(sizes), bool)
        _regress(
            table, work, blocks, queue, shrink, kernel.nu, kernel.nugget, batch, result, failed
        )
        queue = queue[failed[queue]]
        if len(queue) == 0:
            return
        shrink[queue] *= 2
    raise ConvergenceError(
        f"The kernel matrix is singular around {len(queue)} points even in double-double arithmetic: "
        "some points coincide, or nearly. Spread the points, lower kernel.nu or set kernel.nugget."
    )


def regress(tasks: list[Task], rows: int) -> Regressions:
    """Return the ``rows`` regressions that the tasks' blocks want between them."""
    lengths = np.zeros(rows, np.int64)
    tasks = [task for task in tasks if len(task.blocks.starts) > 1]
    measures = []
    for task in tasks:
        count = len(task.blocks.starts) - 1
        measures.append((np.zeros(count, np.int64), np.zeros(count)))
        _measure(task.blocks, lengths, *measures[-1])
    offsets = starts(lengths)
    result = Regressions(
        offsets, np.empty(offsets[-1], np.int32), np.empty(offsets[-1]), np.zeros(rows)
    )
    for task, (sizes, width) in zip(tasks, measures, strict=True):
        shrink = _first_shrink(task, width)
        for part, queue in _by_functionals(task):
            _complete(part, queue, sizes, shrink, result)
        own = task.blocks.rows[task.blocks.rows >= 0]
        result.variance[own] *= task.kernel.amplitude**2
    return result
