"""Double-double Cholesky factorisation of eight small matrices at once, one per lane."""

from gpmpi.arrays import Floats
from gpmpi.compiled import inline, jit
from gpmpi.gp.lanes import (
    Lanes,
    Wide,
    across,
    exact_sum,
    fma,
    inverse_root,
    load,
    load_wide,
    normalised,
    product,
    spread,
    store,
    store_wide,
)

# With a diagonal of at most 1, every partial sum lies in [-1, 1]. Shifted by 3 it keeps one
# exponent, so the rounding error of an update comes from one subtraction: 6 operations, not 12.
_SHIFT = 3.0
PANEL = 4  # Rows that are computed together, which share the loads of an earlier row.

type Panel = tuple[int, int, int, int]  # Where its rows start.
type Sums = tuple[Wide, Wide, Wide, Wide]


@inline
def packed(row: int) -> int:
    """Return where ``row`` starts in a lower triangle stored row by row."""
    return row * (row + 1) // 2


@inline
def _begin(matrix: Floats, index: int) -> Wide:
    high, low = load_wide(matrix, index)
    total, error = normalised(spread(_SHIFT), high)
    return total, error + low


@inline
def _less(total: Wide, a: Wide, b: Wide) -> Wide:
    high = fma(-a[0], b[0], total[0])
    error = fma(-a[0], b[0], total[0] - high)
    return high, total[1] + fma(-a[1], b[0], fma(-a[0], b[1], error))


@inline
def _end(total: Wide) -> Wide:
    return exact_sum(total[0] - spread(_SHIFT), total[1])


@inline
def _pivot(total: Wide, row: int, known: Floats, pivots: Floats, inverses: Floats) -> None:
    pivot = _end(total)
    store(pivots, row, pivot[0])
    high, low = inverse_root(pivot)
    store_wide(inverses, row, (high * load(known, row), low * load(known, row)))


@inline
def _begin_panel(matrix: Floats, rows: Panel, j: int) -> Sums:
    return (
        _begin(matrix, rows[0] + j),
        _begin(matrix, rows[1] + j),
        _begin(matrix, rows[2] + j),
        _begin(matrix, rows[3] + j),
    )


@inline
def _load_panel(matrix: Floats, rows: Panel, k: int) -> Sums:
    return (
        load_wide(matrix, rows[0] + k),
        load_wide(matrix, rows[1] + k),
        load_wide(matrix, rows[2] + k),
        load_wide(matrix, rows[3] + k),
    )


@inline
def _less_panel(sums: Sums, a: Sums, b: Wide) -> Sums:
    return (
        _less(sums[0], a[0], b),
        _less(sums[1], a[1], b),
        _less(sums[2], a[2], b),
        _less(sums[3], a[3], b),
    )


@inline
def _end_panel(matrix: Floats, rows: Panel, j: int, sums: Sums, inverse: Wide) -> None:
    store_wide(matrix, rows[0] + j, product(_end(sums[0]), inverse))
    store_wide(matrix, rows[1] + j, product(_end(sums[1]), inverse))
    store_wide(matrix, rows[2] + j, product(_end(sums[2]), inverse))
    store_wide(matrix, rows[3] + j, product(_end(sums[3]), inverse))


@inline
def _two_columns(matrix: Floats, rows: Panel, j: int, inverses: Floats) -> None:
    """Compute L in a panel's columns j and j + 1. One column alone would wait on the cache."""
    upper = packed(j)
    lower = packed(j + 1)
    left = _begin_panel(matrix, rows, j)
    right = _begin_panel(matrix, rows, j + 1)
    for k in range(j):
        earlier = _load_panel(matrix, rows, k)
        left = _less_panel(left, earlier, load_wide(matrix, upper + k))
        right = _less_panel(right, earlier, load_wide(matrix, lower + k))
    _end_panel(matrix, rows, j, left, load_wide(inverses, j))
    right = _less_panel(right, _load_panel(matrix, rows, j), load_wide(matrix, lower + j))
    _end_panel(matrix, rows, j + 1, right, load_wide(inverses, j + 1))


@inline
def _reduced(matrix: Floats, i: int, j: int, columns: int) -> Wide:
    """Return entry (i, j), less what the first ``columns`` of L account for."""
    row = packed(i)
    other = packed(j)
    total = _begin(matrix, row + j)
    for k in range(columns):
        total = _less(total, load_wide(matrix, row + k), load_wide(matrix, other + k))
    return total


@jit
def factorise(
    matrix: Floats, size: int, known_size: int, known: Floats, pivots: Floats, inverses: Floats
) -> None:
    """Overwrite the packed ``matrix``, whose diagonal is at most 1, with L below the diagonal.

    ``size`` is a multiple of PANEL. ``pivots`` gets L_ii², the variance of variable i given the
    earlier known ones, and ``inverses`` gets known_i / L_ii: where ``known`` is 0 in place of 1,
    later variables are not conditioned on this one. It is 0 from ``known_size`` on.
    """
    for top in range(0, size, PANEL):
        rows = (packed(top), packed(top + 1), packed(top + 2), packed(top + 3))
        for j in range(0, min(top, known_size), 2):
            _two_columns(matrix, rows, j, inverses)
        for i in range(top, top + PANEL):
            for j in range(top, min(i, known_size)):
                entry = product(_end(_reduced(matrix, i, j, j)), load_wide(inverses, j))
                store_wide(matrix, packed(i) + j, entry)
            _pivot(_reduced(matrix, i, i, min(i, known_size)), i, known, pivots, inverses)


@jit
def innovation(
    matrix: Floats, size: int, known_size: int, inverses: Floats, unit: Floats, weights: Floats
) -> None:
    """Set ``weights`` so that weights · z is the variable marked by ``unit`` less its mean.

    This back substitution is backward stable entry by entry, so float64 loses no more than storing
    the result does.
    """
    for i in range(size):
        store(weights, i, spread(0.0))
    for i in range(size - 1, -1, -1):
        weight: Lanes = fma(load(weights, i), load(inverses, 2 * i), load(unit, i))
        store(weights, i, weight)
        if i >= known_size and across(weight) == 0:
            continue
        row = packed(i)
        for k in range(min(i, known_size)):
            store(weights, k, fma(-weight, load(matrix, 2 * (row + k)), load(weights, k)))
