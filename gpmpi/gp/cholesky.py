"""Double-double Cholesky factorisation of eight small matrices at once, one per lane."""

from gpmpi.arrays import Floats
from gpmpi.compiled import inline, jit
from gpmpi.gp.lanes import (
    Lanes,
    Wide,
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

# With a diagonal of at most 1, every partial sum lies in [-1, 1]. Shifted by 3 it keeps one exponent,
# so the rounding error of each update comes out of a single subtraction: 6 operations in place of 12.
_SHIFT = 3.0
PANEL = 4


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


@jit
def factorise(matrix: Floats, size: int, known: Floats, pivots: Floats, inverses: Floats) -> None:
    """Overwrite the packed ``matrix``, whose diagonal is at most 1, with L below the diagonal.

    ``size`` is a multiple of PANEL. ``pivots`` gets L_ii², the variance of variable i given the
    earlier known ones, and ``inverses`` gets known_i / L_ii: where ``known`` is 0 in place of 1,
    later variables are not conditioned on this one.
    """
    for top in range(0, size, PANEL):
        r0, r1, r2, r3 = packed(top), packed(top + 1), packed(top + 2), packed(top + 3)
        for j in range(top):
            rj = packed(j)
            s0, s1 = _begin(matrix, r0 + j), _begin(matrix, r1 + j)
            s2, s3 = _begin(matrix, r2 + j), _begin(matrix, r3 + j)
            for k in range(j):
                b = load_wide(matrix, rj + k)
                s0, s1 = (
                    _less(s0, load_wide(matrix, r0 + k), b),
                    _less(s1, load_wide(matrix, r1 + k), b),
                )
                s2, s3 = (
                    _less(s2, load_wide(matrix, r2 + k), b),
                    _less(s3, load_wide(matrix, r3 + k), b),
                )
            inverse = load_wide(inverses, j)
            store_wide(matrix, r0 + j, product(_end(s0), inverse))
            store_wide(matrix, r1 + j, product(_end(s1), inverse))
            store_wide(matrix, r2 + j, product(_end(s2), inverse))
            store_wide(matrix, r3 + j, product(_end(s3), inverse))
        for i in range(top, top + PANEL):
            ri = packed(i)
            for j in range(top, i + 1):
                rj, total = packed(j), _begin(matrix, ri + j)
                for k in range(j):
                    total = _less(total, load_wide(matrix, ri + k), load_wide(matrix, rj + k))
                if j < i:
                    store_wide(matrix, ri + j, product(_end(total), load_wide(inverses, j)))
                else:
                    _pivot(total, i, known, pivots, inverses)


@jit
def innovation(matrix: Floats, size: int, inverses: Floats, unit: Floats, weights: Floats) -> None:
    """Set ``weights`` so that weights · z is the variable marked by ``unit`` less its conditional mean.

    This back substitution is backward stable entry by entry, so float64 loses no more than storing
    the result does.
    """
    for i in range(size):
        store(weights, i, spread(0.0))
    for i in range(size - 1, -1, -1):
        weight: Lanes = fma(load(weights, i), load(inverses, 2 * i), load(unit, i))
        store(weights, i, weight)
        row = packed(i)
        for k in range(i):
            store(weights, k, fma(-weight, load(matrix, 2 * (row + k)), load(weights, k)))
