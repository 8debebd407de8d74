"""Covariances of derivatives, written as a table of steps for one compiled routine to follow.

With k(x) = F(|x|²/2), every derivative is

    ∂^γ k = Σ_{j ≤ γ/2} F^(|γ|-|j|) Π_i γ_i! / (j_i! (γ_i - 2 j_i)! 2^j_i) x_i^(γ_i - 2 j_i).

For the Matérn kernel of order p + 1/2, F^(n) = (-1)^n g_(p-n)(s) / (2p - 1)!!, where g_0 = e^(-s),
g_(-1) = e^(-s)/s and g_(q+1) = (2q + 1) g_q + s² g_(q-1). Coefficients that vary by point are
further inputs of the table. So a new equation compiles nothing.
"""

import itertools
import math
from collections import defaultdict
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.gp.kernels import Combination, Functional, Kernel, Term

# Steps: a·b + c; constant·a + c; a^(-1/2), or 0 at 0; e^(-a).
MULTIPLY, SCALE, INVERSE_ROOT, DECAY = range(4)
# Registers that the caller fills: 0, 1, κ² for a lengthscale shortened by κ, then x_1 to x_d,
# and then the coefficients at the first point and at the second, in turn.
ZERO, ONE, SHRINK, DISPLACEMENT = range(4)

type _Powers = tuple[int, ...]
type _Polynomial = dict[_Powers, Fraction]


class Table(NamedTuple):
    """Rows (step, result, a, b, c) over so many ``registers``, with a double-double constant each.

    Afterwards register ``results[i, j]`` holds the covariance of combination i at a point with
    combination j at that point less x, for amplitudes of 1 and x stretched for the first kernel.
    The first ``known_steps`` are enough for combinations that are not mere probes.
    """

    steps: Ints
    constants: Floats
    results: Ints
    registers: int
    known_steps: int


class _Step(NamedTuple):
    operation: int
    a: int
    b: int
    c: int
    constant: tuple[float, float]


def split(number: Fraction | int) -> tuple[float, float]:
    """Return the double-double number nearest to ``number``."""
    high = float(number)
    return high, float(number - Fraction(high))


def _double_factorial(q: int) -> int:
    """Return (2q - 1)!!, which is g_q at s = 0."""
    return math.prod(range(1, 2 * q, 2))


@lru_cache(maxsize=4096)
def _radial_expansion(orders: _Powers) -> list[tuple[int, _Powers, int]]:
    """Return ∂^orders k as terms (n, powers, factor) of factor · (-1)^n F^(n) · x^powers."""
    terms = []
    for pairs in itertools.product(*(range(order // 2 + 1) for order in orders)):
        n = sum(orders) - sum(pairs)
        by_axis = list(zip(orders, pairs, strict=True))
        powers = tuple(order - 2 * j for order, j in by_axis)
        ways = math.prod(math.perm(g, 2 * j) // (math.factorial(j) * 2**j) for g, j in by_axis)
        terms.append((n, powers, (-1) ** n * ways))
    return terms


@lru_cache(maxsize=4096)
def _expansion(
    nu: float, stretch: tuple[Fraction, ...], first: Functional, second: Functional
) -> dict[int, _Polynomial]:
    """Return, for each n, the polynomial that multiplies ``radial(n)``, in exact arithmetic."""
    at_zero = 1 if math.isinf(nu) else _double_factorial(int(nu))
    polynomials: dict[int, _Polynomial] = defaultdict(lambda: defaultdict(Fraction))
    for (alpha, a), (beta, b) in itertools.product(first.terms, second.terms):
        gamma = tuple(i + j for i, j in zip(alpha, beta, strict=True))
        weight = Fraction(a) * Fraction(b) * (-1) ** sum(beta) / at_zero
        weight *= math.prod(s**g for s, g in zip(stretch, gamma, strict=True) if g)
        for n, powers, factor in _radial_expansion(gamma):
            polynomials[n][powers] += factor * weight
    return polynomials


def deviation(kernel: Kernel, functional: Functional, shrink: Floats) -> Floats:
    """Return the functional's standard deviation, for amplitude 1 and each κ in ``shrink``."""
    stretch = tuple(map(Fraction, kernel.stretch))
    origin = (0,) * len(stretch)
    variance = np.zeros(len(shrink))
    for n, polynomial in _expansion(kernel.nu, stretch, functional, functional).items():
        if origin in polynomial:
            radial = 1 if math.isinf(kernel.nu) else _double_factorial(int(kernel.nu) - n)
            variance += float(polynomial[origin] * radial) * shrink ** (2 * n)
    return np.sqrt(variance)


class _Program:
    """Collects steps, and numbers each distinct one. Those below ``inputs`` are the caller's."""

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.steps: dict[_Step, int] = {}

    def step(
        self, operation: int, a: int, b: int = ZERO, c: int = ZERO, constant: Fraction | int = 0
    ) -> int:
        step = _Step(operation, a, b, c, split(constant) if constant else (0.0, 0.0))
        return self.steps.setdefault(step, self.inputs + len(self.steps))

    def multiply(self, a: int, b: int, c: int = ZERO) -> int:
        if ZERO in (a, b):
            return c
        if c == ZERO and ONE in (a, b):
            return b if a == ONE else a
        return self.step(MULTIPLY, a, b, c)

    def scale(self, constant: Fraction | int, a: int, c: int = ZERO) -> int:
        return a if constant == 1 and c == ZERO else self.step(SCALE, a, ZERO, c, constant)

    def table(self, results: list[list[int]], known_steps: int) -> Table:
        """Give the steps registers, reusing those that are free, so that they stay in cache."""
        last_read = {source: number for step, number in self.steps.items() for source in step[1:4]}
        kept = {*range(self.inputs), *itertools.chain(*results)}
        register = {number: number for number in range(self.inputs)}
        unused = itertools.count(self.inputs)
        spare: list[int] = []
        rows = []
        for (operation, a, b, c, _), number in self.steps.items():
            register[number] = spare.pop() if spare else next(unused)
            rows.append([operation, register[number], register[a], register[b], register[c]])
            spare += [register[each] for each in {a, b, c} - kept if last_read[each] == number]
        return Table(
            steps=np.array(rows, np.int64),
            constants=np.array([step.constant for step in self.steps]),
            results=np.array([[register[number] for number in row] for row in results], np.int64),
            registers=next(unused),
            known_steps=known_steps,
        )


class _KernelWriter:
    """Writes the steps for one kernel, given displacements that are stretched for ``first``."""

    def __init__(self, program: _Program, kernel: Kernel, first: Kernel) -> None:
        self._program = program
        self._kernel = kernel
        ratios = list(map(Fraction, kernel.stretch / first.stretch))
        self._stretch = tuple(r * Fraction(s) for r, s in zip(ratios, first.stretch, strict=True))
        self._axes = [program.scale(r, DISPLACEMENT + axis) for axis, r in enumerate(ratios)]
        square = ZERO
        for x in self._axes:
            square = program.multiply(x, x, square)
        self._square = program.multiply(square, SHRINK)
        self._monomial = cache(self._write_monomial)
        self._radial = cache(self._write_radial)
        self.covariance = cache(self._write_covariance)

    def _write_monomial(self, powers: _Powers) -> int:
        multiply = self._program.multiply
        result = ONE
        for x, power in zip(self._axes, powers, strict=True):
            for _ in range(power // 2):
                result = multiply(result, multiply(x, x))
            if power % 2:
                result = multiply(result, x)
        return result

    def _bessel(self, q: int) -> int:
        """Return g_q. For negative q it is set to 0 at s = 0, where its monomials vanish faster."""
        program = self._program
        inverse = program.step(INVERSE_ROOT, self._square)
        s = program.multiply(self._square, inverse)
        decay = program.step(DECAY, s)
        if q == 0:
            return decay
        if q > 0:
            low = decay
            high = program.multiply(s, decay, decay)
            for k in range(1, q):
                higher = program.scale(2 * k + 1, high, program.multiply(self._square, low))
                low, high = high, higher
            return high
        low = program.multiply(decay, inverse)
        high = decay
        for k in range(-1, q, -1):
            difference = program.scale(-2 * k - 1, low, high)
            lower = program.multiply(difference, program.multiply(inverse, inverse))
            low, high = lower, low
        return low

    def _write_radial(self, n: int) -> int:
        """Return κ^(2n) F^(n) without its constant factor."""
        program = self._program
        if self._kernel.family == "matern":
            result = self._bessel(int(self._kernel.nu) - n)
        else:
            result = program.step(DECAY, program.scale(Fraction(1, 2), self._square))
        shrink = ONE
        for _ in range(n):
            shrink = program.multiply(shrink, SHRINK)
        return program.multiply(result, shrink)

    def _write_covariance(self, first: Functional, second: Functional) -> int:
        result = ZERO
        expansion = _expansion(self._kernel.nu, self._stretch, first, second)
        for n, polynomial in sorted(expansion.items()):
            total = ZERO
            for powers, coefficient in sorted(polynomial.items()):
                if coefficient:
                    total = self._program.scale(coefficient, self._monomial(powers), total)
            result = self._program.multiply(self._radial(n), total, result)
        return result


@lru_cache(maxsize=64)
def covariance_table(
    shapes: tuple[Kernel, ...],
    combinations: tuple[Combination, ...],
    coefficients: int = 0,
    probes: frozenset[int] = frozenset(),
) -> Table:
    """Return the table for every pair of ``combinations`` of independent fields.

    ``shapes`` has each field's kernel, and each point has so many ``coefficients``. Nothing is
    conditioned on the combinations numbered in ``probes``, so two different ones get covariance 0.
    """
    first_coefficient = DISPLACEMENT + len(shapes[0].lengthscale)
    program = _Program(first_coefficient + 2 * coefficients)
    writers = {shape: _KernelWriter(program, shape, shapes[0]) for shape in dict.fromkeys(shapes)}
    by_field = [writers[shape] for shape in shapes]

    def coefficient(term: Term, point: int) -> int:
        return ONE if term.coefficient is None else first_coefficient + 2 * term.coefficient + point

    @cache
    def with_term(i: int, other: Term) -> int:
        result = ZERO
        for term in combinations[i]:
            if term.field == other.field:
                both = by_field[term.field].covariance(term.functional, other.functional)
                result = program.multiply(coefficient(term, 0), both, result)
        return result

    def covariance(i: int, j: int) -> int:
        result = ZERO
        for term in combinations[j]:
            partial = with_term(i, Term(term.field, term.functional))
            result = program.multiply(coefficient(term, 1), partial, result)
        return result

    results = [[ZERO] * len(combinations) for _ in combinations]
    pairs = list(itertools.product(range(len(combinations)), repeat=2))
    for i, j in pairs:
        if i not in probes and j not in probes:
            results[i][j] = covariance(i, j)
    known_steps = len(program.steps)
    for i, j in pairs:
        if len({i, j} & probes) == 1:
            results[i][j] = covariance(i, j)
    return program.table(results, known_steps)
