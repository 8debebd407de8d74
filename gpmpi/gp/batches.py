"""The compiled loops that regress eight blocks at once, one in each lane. Nothing is collective."""

import math
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.compiled import inline, jit
from gpmpi.gp.blocks import ABSENT, Blocks, Regressions
from gpmpi.gp.cholesky import PANEL, factorise, innovation, packed
from gpmpi.gp.covariance import DEPTH, follow
from gpmpi.gp.lanes import WIDTH, allocate, exact_sum, load, load_wide, spread, store, store_wide
from gpmpi.gp.table import DISPLACEMENT, SHRINK, Table

# Beside a unit diagonal, double-double rounding is about 1e-31. Smaller pivots than this are noise.
SMALLEST_PIVOT = 1e-29
_UNEVEN = -2  # In place of a slot's place, where the lanes differ.
_NEARLY_CANCELLED = 1e-9  # Of the largest weight. A larger sum of weights is not rounding.
_NEGLIGIBLE_WEIGHT = 1e-40  # Dropped, since products of such numbers are subnormal, and slow.


class Scaling(NamedTuple):
    """What changes when a block's lengthscales are halved h times. The first axis is h.

    Column t of the coefficients belongs to the slot ``owner[t]``. It is multiplied by
    ``gain[h, t]``, its field's amplitude beside the first field's, and its functional has the
    standard deviation ``deviation[h, t]``. Slots without coefficients have ``balance[h, slot]``.
    """

    variance: Floats  # The factor on every variance that makes up for the halvings.
    balance: Floats
    owner: Ints
    gain: Floats
    deviation: Floats
    nugget: Floats  # Of each slot.
    value_of: Ints  # For each slot, the field whose value it is, or -1.


class Batch(NamedTuple):
    """Work arrays for WIDTH blocks. A *place* is a row of a block's Gram matrix."""

    sizes: Ints  # [lane] -> number of places.
    place: Ints  # [site, slot, lane] -> place, or -1.
    shared: Ints  # [site, slot] -> that place if all lanes agree on it, else _UNEVEN.
    slot: Ints  # [lane, place]
    column: Ints  # [lane, place]
    row: Ints  # [lane, place]
    by_column: Ints  # [lane] -> the places, by rising column.
    coordinates: Floats
    coefficients: Floats
    balance: Floats  # [slot, lane] -> a power of two that brings its variance just below 1.
    scale: Floats  # [place, lane] -> all that it was multiplied by.
    known: Floats
    matrix: Floats
    pivots: Floats
    inverses: Floats
    unit: Floats
    weights: Floats
    pairs: Ints


def make_batch(blocks: Blocks, sites: int, size: int) -> Batch:
    """Return room for blocks of up to so many ``sites``, and ``size`` places."""
    size += PANEL
    slots = blocks.columns.shape[1]
    return Batch(
        sizes=np.zeros(WIDTH, np.int64),
        place=np.zeros((sites, slots, WIDTH), np.int64),
        shared=np.zeros((sites, slots), np.int64),
        slot=np.zeros((WIDTH, size), np.int64),
        column=np.zeros((WIDTH, size), np.int64),
        row=np.zeros((WIDTH, size), np.int64),
        by_column=np.zeros((WIDTH, size), np.int64),
        coordinates=allocate(sites * blocks.coordinates.shape[1]),
        coefficients=allocate(sites * blocks.coefficients.shape[1]),
        balance=allocate(slots),
        scale=allocate(size),
        known=allocate(size),
        matrix=allocate(size * (size + 1)),
        pivots=allocate(size),
        inverses=allocate(2 * size),
        unit=allocate(size),
        weights=allocate(size),
        pairs=np.column_stack(np.tril_indices(sites)),
    )


@inline
def _image(x: float, centre: float, period: float) -> float:
    if abs(x - centre) > 0.5 * period:
        return x - period if x > centre else x + period
    return x


@jit
def survey(blocks: Blocks, lengths: Ints, sizes: Ints, width: Floats) -> None:
    """Find the length of each row, and each block's number of places and its diameter."""
    slots = blocks.columns.shape[1]
    for block in range(len(sizes)):
        first = blocks.starts[block]
        last = blocks.starts[block + 1]
        known = 0
        for begin, end in ((0, blocks.leading), (blocks.leading, slots)):
            for entry in range(first, last if end > begin else first):
                site = blocks.sites[entry]
                for slot in range(begin, end):
                    if blocks.columns[site, slot] != ABSENT:
                        sizes[block] += 1
                        known += blocks.columns[site, slot] >= 0
                        if blocks.wanted[entry] and blocks.rows[site, slot] >= 0:
                            lengths[blocks.rows[site, slot]] = known
        for axis in range(blocks.coordinates.shape[1]):
            centre = blocks.coordinates[blocks.sites[last - 1], axis]
            low = high = centre
            for entry in range(first, last):
                x = blocks.coordinates[blocks.sites[entry], axis]
                x = _image(x, centre, blocks.period[axis])
                low = min(low, x)
                high = max(high, x)
            width[block] = max(width[block], high - low)


@jit
def _arrange(blocks: Blocks, chosen: Ints, batch: Batch) -> tuple[int, int, int]:
    """Give each slot of the chosen blocks its place.

    Return the most sites, the padded size, and how many places it takes to hold all known slots.
    """
    slots = blocks.columns.shape[1]
    dimension = blocks.coordinates.shape[1]
    most = 0
    for block in chosen:
        most = max(most, blocks.starts[block + 1] - blocks.starts[block])
    batch.place[:most] = -1
    size = known_size = 0
    for lane in range(WIDTH):
        first = blocks.starts[chosen[lane]]
        last = blocks.starts[chosen[lane] + 1]
        for axis in range(dimension):
            centre = blocks.coordinates[blocks.sites[last - 1], axis]
            for p in range(most):
                x = blocks.coordinates[blocks.sites[min(first + p, last - 1)], axis]
                batch.coordinates[p * dimension + axis, lane] = _image(
                    x, centre, blocks.period[axis]
                )
        place = 0
        for begin, end in ((0, blocks.leading), (blocks.leading, slots)):
            for entry in range(first, last if end > begin else first):
                site = blocks.sites[entry]
                for slot in range(begin, end):
                    column = blocks.columns[site, slot]
                    if column == ABSENT:
                        continue
                    batch.place[entry - first, slot, lane] = place
                    batch.slot[lane, place] = slot
                    batch.column[lane, place] = column
                    batch.row[lane, place] = blocks.rows[site, slot] if blocks.wanted[entry] else -1
                    batch.known[place, lane] = column >= 0
                    batch.scale[place, lane] = batch.balance[slot, lane]
                    place += 1
                    known_size = max(known_size, place * (column >= 0))
        batch.sizes[lane] = place
        size = max(size, place)
    for p in range(most):
        for slot in range(slots):
            batch.shared[p, slot] = batch.place[p, slot, 0]
            for lane in range(1, WIDTH):
                if batch.place[p, slot, lane] != batch.place[p, slot, 0]:
                    batch.shared[p, slot] = _UNEVEN
    return most, (size + PANEL - 1) // PANEL * PANEL, known_size


@jit
def _load_coefficients(
    blocks: Blocks, chosen: Ints, halvings: Ints, scaling: Scaling, batch: Batch
) -> None:
    """Copy each site's coefficients, times a power of two that brings each variance below 1."""
    count = blocks.coefficients.shape[1]
    factors = np.empty(blocks.columns.shape[1])
    for lane in range(WIDTH):
        h = halvings[chosen[lane]]
        first = blocks.starts[chosen[lane]]
        for p in range(blocks.starts[chosen[lane] + 1] - first):
            given = blocks.coefficients[blocks.sites[first + p]]
            factors[:] = 0.0
            for t in range(count):
                factors[scaling.owner[t]] += (
                    abs(given[t]) * scaling.gain[h, t] * scaling.deviation[h, t]
                )
            for slot in range(len(factors)):
                factors[slot] = math.ldexp(1.0, -math.frexp(factors[slot])[1])
                if batch.place[p, slot, lane] >= 0:
                    batch.scale[batch.place[p, slot, lane], lane] *= factors[slot]
            for t in range(count):
                scaled = given[t] * scaling.gain[h, t] * factors[scaling.owner[t]]
                batch.coefficients[p * count + t, lane] = scaled


@inline
def _entry(a: int, b: int) -> int:
    return packed(max(a, b)) + min(a, b)


@inline
def _load_pairs(
    batch: Batch, work: Floats, start: int, depth: int, dimension: int, count: int
) -> None:
    """Put the displacements and the ``count`` coefficients of some pairs of sites in registers."""
    for i in range(depth):
        p = batch.pairs[start + i, 0]
        q = batch.pairs[start + i, 1]
        for axis in range(dimension):
            x = load(batch.coordinates, p * dimension + axis)
            y = load(batch.coordinates, q * dimension + axis)
            store_wide(work, (DISPLACEMENT + axis) * DEPTH + i, exact_sum(x, -y))
        for t in range(count):
            at = (DISPLACEMENT + dimension + 2 * t) * DEPTH + i
            store(work, 2 * at, load(batch.coefficients, p * count + t))
            store(work, 2 * (at + DEPTH), load(batch.coefficients, q * count + t))


@inline
def _store_pairs(batch: Batch, work: Floats, results: Ints, start: int, depth: int) -> None:
    """Copy the covariances of some pairs of sites from the registers into the Gram matrices."""
    matrix = batch.matrix
    spare = batch.unit
    for f in range(len(results)):
        for g in range(len(results)):
            both = load(batch.balance, f) * load(batch.balance, g)
            for i in range(depth):
                p = batch.pairs[start + i, 0]
                q = batch.pairs[start + i, 1]
                a = batch.shared[p, f]
                b = batch.shared[q, g]
                if a == -1 or b == -1:
                    continue
                high, low = load_wide(work, results[f, g] * DEPTH + i)
                if a >= 0 and b >= 0:
                    store_wide(matrix, _entry(a, b), (high * both, low * both))
                    continue
                store_wide(spare, 0, (high * both, low * both))
                for lane in range(WIDTH):
                    a = batch.place[p, f, lane]
                    b = batch.place[q, g, lane]
                    if a >= 0 and b >= 0:
                        at = 2 * _entry(a, b)
                        matrix[at, lane] = spare[0, lane]
                        matrix[at + 1, lane] = spare[1, lane]


@jit
def _assemble(
    table: Table, work: Floats, blocks: Blocks, batch: Batch, sites: int, first_probe: int
) -> None:
    """Fill the balanced Gram matrices. No site before ``first_probe`` holds a probe."""
    dimension = blocks.coordinates.shape[1]
    total = packed(sites)
    for start in range(0, total, DEPTH):
        depth = min(DEPTH, total - start)
        _load_pairs(batch, work, start, depth, dimension, blocks.coefficients.shape[1])
        known_only = start + depth <= packed(first_probe)
        follow(table, work, table.known_steps if known_only else len(table.steps))
        _store_pairs(batch, work, table.results, start, depth)


@jit
def _first_probe(batch: Batch, sites: int) -> int:
    for p in range(sites):
        for slot in range(batch.place.shape[1]):
            for lane in range(WIDTH):
                place = batch.place[p, slot, lane]
                if place >= 0 and batch.column[lane, place] < 0:
                    return p
    return sites


@jit
def _pad(batch: Batch, size: int, nugget: Floats) -> None:
    """Clear the rows that a lane does not use, and add the nuggets to the others."""
    matrix = batch.matrix
    has_nugget = nugget.max() > 0
    for lane in range(WIDTH):
        for a in range(batch.sizes[lane], size):
            for at in range(2 * packed(a), 2 * packed(a + 1)):
                matrix[at, lane] = 0.0
            batch.known[a, lane] = 0.0
        for a in range(batch.sizes[lane] if has_nugget else 0):
            at = 2 * _entry(a, a)
            extra = nugget[batch.slot[lane, a]] * matrix[at, lane] * batch.known[a, lane]
            high = matrix[at, lane] + extra
            matrix[at + 1, lane] += extra - (high - matrix[at, lane])
            matrix[at, lane] = high


@inline
def _cancel_constants(batch: Batch, field_of: Ints, lane: int, own: int) -> None:
    """Make the weights on each field's values add up to zero.

    They would, to rounding, had the kernel not been shortened. The solve multiplies what they
    leave of a constant by h⁻², at every point with the same sign.
    """
    for field in range(field_of.max() + 1):
        high = low = largest = 0.0
        heaviest = -1
        for a in range(own + 1):
            if field_of[batch.slot[lane, a]] == field:
                high, error = exact_sum(high, batch.weights[a, lane])
                low += error
                if batch.known[a, lane] and abs(batch.weights[a, lane]) > largest:
                    largest = abs(batch.weights[a, lane])
                    heaviest = a
        if abs(high + low) < _NEARLY_CANCELLED * largest:
            batch.weights[heaviest, lane] -= high + low


@jit
def _sort_columns(batch: Batch, known_size: int) -> None:
    for lane in range(WIDTH):
        columns = batch.column[lane, : min(batch.sizes[lane], known_size)]
        for a in range(len(columns)):
            before = 0
            for b in range(len(columns)):
                before += (columns[b] < columns[a]) | ((columns[b] == columns[a]) & (b < a))
            batch.by_column[lane, before] = a


@jit
def _emit(
    batch: Batch, size: int, known_size: int, halvings: Ints, scaling: Scaling, result: Regressions
) -> None:
    """Write the wanted rows of the factorised blocks: one row of every lane at a time."""
    rows = result.rows
    _sort_columns(batch, known_size)
    place = batch.sizes.copy()
    while True:
        for a in range(size):
            store(batch.unit, a, spread(0.0))
        top = 0
        for lane in range(WIDTH):
            place[lane] -= 1
            while place[lane] >= 0 and batch.row[lane, place[lane]] < 0:
                place[lane] -= 1
            if place[lane] >= 0:
                batch.unit[place[lane], lane] = 1.0
                top = max(top, place[lane] + 1)
        if top == 0:
            return
        innovation(batch.matrix, top, known_size, batch.inverses, batch.unit, batch.weights)
        for lane in range(WIDTH):
            own = place[lane]
            if own < 0:
                continue
            if halvings[lane]:
                _cancel_constants(batch, scaling.value_of, lane, own)
            row = batch.row[lane, own]
            unscale = 1.0 / batch.scale[own, lane]
            pivot = max(batch.pivots[own, lane], 0.0)
            result.variance[row] = pivot * unscale**2 * scaling.variance[halvings[lane]]
            at = rows.starts[row]
            for k in range(min(batch.sizes[lane], known_size)):
                a = batch.by_column[lane, k]
                if a <= own and batch.column[lane, a] >= 0:
                    weight = batch.weights[a, lane]
                    weight = weight if abs(weight) > _NEGLIGIBLE_WEIGHT else 0.0
                    rows.columns[at] = batch.column[lane, a]
                    rows.entries[at] = weight * batch.scale[a, lane] * unscale
                    at += 1


@jit
def regress_blocks(
    table: Table,
    work: Floats,
    blocks: Blocks,
    queue: Ints,
    halvings: Ints,
    scaling: Scaling,
    batch: Batch,
    result: Regressions,
) -> Flags:
    """Regress the blocks in ``queue`` into ``result``, and tell for which of them rounding won."""
    failed = np.zeros(len(queue), np.bool_)
    chosen = np.empty(WIDTH, np.int64)
    halved = np.full(WIDTH, -1)
    for start in range(0, len(queue), WIDTH):
        for lane in range(WIDTH):
            chosen[lane] = queue[min(start + lane, len(queue) - 1)]
            if halved[lane] != halvings[chosen[lane]]:
                halved[lane] = halvings[chosen[lane]]
                for slot in range(len(batch.balance)):
                    batch.balance[slot, lane] = scaling.balance[halved[lane], slot]
                for i in range(DEPTH):
                    work[2 * (SHRINK * DEPTH + i), lane] = 4.0 ** halved[lane]
        sites, size, known_size = _arrange(blocks, chosen, batch)
        if blocks.coefficients.shape[1]:
            _load_coefficients(blocks, chosen, halvings, scaling, batch)
        has_probes = table.known_steps < len(table.steps)
        first_probe = _first_probe(batch, sites) if has_probes else sites
        _assemble(table, work, blocks, batch, sites, first_probe)
        _pad(batch, size, scaling.nugget)
        factorise(batch.matrix, size, known_size, batch.known, batch.pivots, batch.inverses)
        for lane in range(min(WIDTH, len(queue) - start)):
            for a in range(batch.sizes[lane]):
                if batch.known[a, lane] and not batch.pivots[a, lane] > SMALLEST_PIVOT:
                    failed[start + lane] = True
        _emit(batch, size, known_size, halved, scaling, result)
    return failed
