"""The compiled routine that follows a covariance table, and dense Gram matrices made with it."""

import itertools
import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from gpmpi.arrays import Floats, Ints
from gpmpi.compiled import inline, jit
from gpmpi.errors import InputError
from gpmpi.gp.kernels import Functional, Kernel, plain
from gpmpi.gp.lanes import (
    WIDTH,
    allocate,
    exact_sum,
    fma,
    if_positive,
    inverse_root,
    load_wide,
    multiply_add,
    product,
    rint,
    spread,
    store_wide,
    two_to,
)
from gpmpi.gp.table import (
    DISPLACEMENT,
    INVERSE_ROOT,
    MULTIPLY,
    ONE,
    SCALE,
    SHRINK,
    ZERO,
    Table,
    covariance_table,
    split,
)

# Each register holds this many pairs of points per lane: enough independent work to hide latency.
DEPTH = 8

_LOG_TWO = split(Fraction("0.6931471805599453094172321214581765680755"))
_MOST_IMAGES = 700  # Each costs as much as the whole matrix would without a period.
_GAUSSIAN_REACH = 9.0  # Where e^(-s²/2) falls below rounding,
_EXPONENTIAL_REACH = 40.0  # and where e^(-s) does.
_UNDERFLOW = 690.0  # Beyond this, e^(-s) is near the least normal number, and is taken as 0.
_HALVINGS = 3  # Of the argument, after which 16 terms of the series give 31 digits.
_TAYLOR = np.array([split(Fraction(1, math.factorial(k))) for k in range(16)])
_WIDE_TERMS = 8  # Later terms of the series are below 1e-15 and need only float64.


def workspace(table: Table) -> Floats:
    """Return registers for ``table``, and two more for the exponential, with κ = 1."""
    work = allocate(2 * DEPTH * (table.registers + 2))
    for register in (ONE, SHRINK):
        work[2 * DEPTH * register : 2 * DEPTH * (register + 1) : 2] = 1.0
    return work


@inline
def _decay(work: Floats, result: int, source: int, scratch: int) -> None:
    """e^(-a) = 2^(-k) (1 + m)^8, with m the series of e^r - 1 at r = (k log 2 - a)/8."""
    zero = spread(0.0)
    log_two = (spread(_LOG_TWO[0]), spread(_LOG_TWO[1]))
    for i in range(DEPTH):
        high, low = load_wide(work, source + i)
        beyond = high - spread(_UNDERFLOW)
        high, low = if_positive(beyond, spread(_UNDERFLOW), high), if_positive(beyond, zero, low)
        k = rint(high * spread(1 / _LOG_TWO[0]))
        high, low = multiply_add((k, zero), log_two, (-high, -low))
        r = high * spread(0.5**_HALVINGS), low * spread(0.5**_HALVINGS)
        tail = zero
        for term in range(len(_TAYLOR) - 1, _WIDE_TERMS, -1):
            tail = fma(tail, r[0], spread(_TAYLOR[term, 0]))
        store_wide(work, result + i, (tail, zero))
        store_wide(work, scratch + i, r)
        store_wide(work, scratch + DEPTH + i, (if_positive(beyond, zero, two_to(-k)), zero))
    for term in range(_WIDE_TERMS, -1, -1):
        constant = (spread(_TAYLOR[term, 0]), spread(_TAYLOR[term, 1])) if term else (zero, zero)
        for i in range(DEPTH):
            m = multiply_add(load_wide(work, result + i), load_wide(work, scratch + i), constant)
            store_wide(work, result + i, m)
    for _ in range(_HALVINGS):
        for i in range(DEPTH):
            m = load_wide(work, result + i)
            store_wide(work, result + i, multiply_add(m, m, (m[0] + m[0], m[1] + m[1])))
    for i in range(DEPTH):
        power = load_wide(work, scratch + DEPTH + i)
        store_wide(work, result + i, multiply_add(load_wide(work, result + i), power, power))


@jit
def follow(table: Table, work: Floats, count: int) -> None:
    """Carry out the first ``count`` steps in double-double, for DEPTH × WIDTH pairs of points."""
    steps = table.steps
    constants = table.constants
    for row in range(count):
        step = steps[row, 0]
        result = steps[row, 1] * DEPTH
        a, b, c = steps[row, 2] * DEPTH, steps[row, 3] * DEPTH, steps[row, 4] * DEPTH
        if step == MULTIPLY and c == ZERO:
            for i in range(DEPTH):
                store_wide(
                    work, result + i, product(load_wide(work, a + i), load_wide(work, b + i))
                )
        elif step == MULTIPLY:
            for i in range(DEPTH):
                value = multiply_add(
                    load_wide(work, a + i), load_wide(work, b + i), load_wide(work, c + i)
                )
                store_wide(work, result + i, value)
        elif step == SCALE:
            constant = spread(constants[row, 0]), spread(constants[row, 1])
            for i in range(DEPTH):
                value = multiply_add(constant, load_wide(work, a + i), load_wide(work, c + i))
                store_wide(work, result + i, value)
        elif step == INVERSE_ROOT:
            for i in range(DEPTH):
                store_wide(work, result + i, inverse_root(load_wide(work, a + i)))
        else:
            _decay(work, result, a, table.registers * DEPTH)


@jit
def _fill_gram(
    table: Table, work: Floats, left: Floats, rows: Ints, right: Floats, columns: Ints, gram: Floats
) -> None:
    count = len(right)
    for start in range(0, count, DEPTH * WIDTH):
        size = min(DEPTH * WIDTH, count - start)
        for i in range(len(left)):
            for axis in range(left.shape[1]):
                for k in range(size):
                    at = 2 * ((DISPLACEMENT + axis) * DEPTH + k // WIDTH)
                    work[at, k % WIDTH] = right[start + k, axis]
                for k in range((size + WIDTH - 1) // WIDTH):
                    at = (DISPLACEMENT + axis) * DEPTH + k
                    store_wide(work, at, exact_sum(spread(left[i, axis]), -load_wide(work, at)[0]))
            follow(table, work, len(table.steps))
            for f in range(rows.shape[1]):
                if rows[i, f] < 0:
                    continue
                for g in range(columns.shape[1]):
                    for k in range(size):
                        if columns[start + k, g] >= 0:
                            at = 2 * (table.results[f, g] * DEPTH + k // WIDTH)
                            value = work[at, k % WIDTH] + work[at + 1, k % WIDTH]
                            gram[rows[i, f], columns[start + k, g]] += value


def _images(kernel: Kernel, period: float) -> Floats:
    """Return the shifts along one axis, as far as the kernel is above rounding."""
    if math.isinf(period):
        return np.zeros(1)
    reach = _GAUSSIAN_REACH if kernel.family == "gaussian" else _EXPONENTIAL_REACH + 2 * kernel.nu
    most = math.ceil(reach / period)
    return period * np.arange(-most, most + 1.0)


def gram_matrix(
    kernel: Kernel,
    functionals: tuple[Functional, ...],
    left: Floats,
    rows: NDArray[np.integer],
    right: Floats,
    columns: NDArray[np.integer],
    period: Floats | float = math.inf,
) -> Floats:
    """Return the dense covariances, without the nugget, between two sets of functionals.

    ``rows[i, f]`` is the row of functional f at the point ``left[i]``, or -1 if it is not measured
    there; ``columns`` does the same for ``right``. The kernel is summed over its images along
    each axis with a finite ``period``. Not collective.
    """
    table = covariance_table((kernel.shape,), plain(functionals))
    gram = np.zeros((rows.max(initial=-1) + 1, columns.max(initial=-1) + 1))
    origin = right[:1] if len(right) else 0.0
    left, right = (np.ascontiguousarray((x - origin) * kernel.stretch) for x in (left, right))
    row_of, column_of = (np.ascontiguousarray(each, np.int64) for each in (rows, columns))
    shifts = [_images(kernel, step) for step in period * kernel.stretch]
    if math.prod(map(len, shifts)) > _MOST_IMAGES:
        raise InputError(
            "kernel.lengthscale is too long for the dense method on a periodic domain. Shorten it."
        )
    for shift in itertools.product(*shifts):
        _fill_gram(table, workspace(table), left + shift, row_of, right, column_of, gram)
    gram *= kernel.amplitude**2
    return gram
