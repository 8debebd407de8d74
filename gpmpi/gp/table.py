"""Covariances of derivatives, written as a table of steps for one compiled routine to follow.

With k(x) = F(|x|²/2), every derivative is

    ∂^γ k = Σ_{j ≤ γ/2} F^(|γ|-|j|) Π_i γ_i! / (j_i! (γ_i - 2 j_i)! 2^j_i) x_i^(γ_i - 2 j_i).

For the Matérn kernel of order p + 1/2, F^(n) = (-1)^n g_(p-n)(s) / (2p - 1)!!, where g_0 = e^(-s),
g_(-1) = e^(-s)/s and g_(q+1) = (2q + 1) g_q + s² g_(q-1). So a new equation compiles nothing.
"""

import itertools
import math
from collections import defaultdict
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Ints
from gpmpi.gp.kernels import Functional, Kernel

# Steps: a·b + c; constant·a + c; a^(-1/2), or 0 at 0; e^(-a).
MULTIPLY, SCALE, INVERSE_ROOT, DECAY = range(4)
# Registers that the caller fills: 0, 1, κ² for a lengthscale shortened by κ, then x_1 to x_d.
ZERO, ONE, SHRINK, DISPLACEMENT = range(4)

type _Powers = tuple[int, ...]


class Table(NamedTuple):
    """Rows (step, result, a, b, c) over ``registers`` registers, with a double-double constant each.

    Afterwards register ``results[i, j]`` holds the covariance of functional i at a point with
    functional j at that point less x, for amplitude 1 and x in the kernel's stretched coordinates.
    """

    steps: Ints
    constants: Floats
    results: Ints
    registers: int


class _Writer:
    """Collects steps, giving each distinct one a number; numbers below ``inputs`` are the caller's."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.inputs = DISPLACEMENT + len(kernel.lengthscale)
        self.steps: dict[tuple[int, int, int, int, Fraction], int] = {}
        square = ZERO
        for x in range(DISPLACEMENT, self.inputs):
            square = self.multiply(x, x, square)
        self.square = self.multiply(square, SHRINK)

    def step(
        self, step: int, a: int, b: int = ZERO, c: int = ZERO, constant: Fraction | int = 0
    ) -> int:
        return self.steps.setdefault(
            (step, a, b, c, Fraction(constant)), self.inputs + len(self.steps)
        )

    def multiply(self, a: int, b: int, c: int = ZERO) -> int:
        return a * b if c == ZERO and ONE in (a, b) else self.step(MULTIPLY, a, b, c)

    def scale(self, constant: Fraction | int, a: int, c: int = ZERO) -> int:
        return a if constant == 1 and c == ZERO else self.step(SCALE, a, ZERO, c, constant)

    def monomial(self, powers: _Powers) -> int:
        result = ONE
        for axis, power in enumerate(powers):
            x = DISPLACEMENT + axis
            for factor in [self.multiply(x, x) for _ in range(power // 2)] + [x] * (power % 2):
                result = self.multiply(result, factor)
        return result

    def bessel(self, q: int) -> int:
        """Return g_q. Those of negative q are set to 0 at s = 0, where their monomials vanish faster."""
        inverse = self.step(INVERSE_ROOT, self.square)
        s = self.multiply(self.square, inverse)
        decay = self.step(DECAY, s)
        if q >= 0:
            low, high = decay, self.multiply(s, decay, decay)
            for k in range(1, q):
                low, high = high, self.scale(2 * k + 1, high, self.multiply(self.square, low))
            return high if q else low
        low, high = self.multiply(decay, inverse), decay
        for k in range(-1, q, -1):
            low, high = (
                self.multiply(self.scale(-2 * k - 1, low, high), self.multiply(inverse, inverse)),
                low,
            )
        return low

    def radial(self, n: int) -> int:
        """Return κ^(2n) F^(n) without its constant factor."""
        if self.kernel.family == "matern":
            result = self.bessel(int(self.kernel.nu) - n)
        else:
            result = self.step(DECAY, self.scale(Fraction(1, 2), self.square))
        shrink = ONE
        for _ in range(n):
            shrink = self.multiply(shrink, SHRINK)
        return self.multiply(result, shrink)

    def covariance(self, first: Functional, second: Functional) -> int:
        result = ZERO
        for n, polynomial in sorted(_expansion(self.kernel, first, second).items()):
            total = ZERO
            for powers, coefficient in sorted(polynomial.items()):
                if coefficient:
                    total = self.scale(coefficient, self.monomial(powers), total)
            result = self.multiply(self.radial(n), total, result)
        return result


def _expansion(
    kernel: Kernel, first: Functional, second: Functional
) -> dict[int, dict[_Powers, Fraction]]:
    """Return, for each n, the polynomial that multiplies ``radial(n)``, in exact arithmetic."""
    stretch = [Fraction(value) for value in kernel.stretch]
    at_zero = math.prod(range(1, 2 * int(kernel.nu), 2)) if kernel.family == "matern" else 1
    terms: dict[int, dict[_Powers, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
    for (alpha, a), (beta, b) in itertools.product(first.terms, second.terms):
        gamma = [i + j for i, j in zip(alpha, beta, strict=True)]
        weight = Fraction(a) * Fraction(b) * (-1) ** sum(beta) / at_zero
        weight *= math.prod(s**g for s, g in zip(stretch, gamma, strict=True))
        for pairs in itertools.product(*(range(g // 2 + 1) for g in gamma)):
            n = sum(gamma) - sum(pairs)
            powers = tuple(g - 2 * j for g, j in zip(gamma, pairs, strict=True))
            ways = math.prod(
                math.perm(g, 2 * j) // (math.factorial(j) * 2**j)
                for g, j in zip(gamma, pairs, strict=True)
            )
            terms[n][powers] += (-1) ** n * ways * weight
    return terms


def split(number: Fraction) -> tuple[float, float]:
    """Return the double-double number nearest to ``number``."""
    return float(number), float(number - Fraction(float(number)))


@lru_cache(maxsize=64)
def covariance_table(kernel: Kernel, functionals: tuple[Functional, ...]) -> Table:
    """Return the table for every pair of ``functionals``, reusing registers so that they stay in cache."""
    writer = _Writer(kernel)
    results = [
        [writer.covariance(first, second) for second in functionals] for first in functionals
    ]
    last_read = {source: number for step, number in writer.steps.items() for source in step[1:4]}
    kept = {*range(writer.inputs), *itertools.chain(*results)}
    register = {number: number for number in range(writer.inputs)}
    spare: list[int] = []
    rows, count = [], writer.inputs
    for (step, a, b, c, _), number in writer.steps.items():
        register[number], count = (spare.pop(), count) if spare else (count, count + 1)
        rows.append([step, register[number], register[a], register[b], register[c]])
        spare += [register[source] for source in {a, b, c} - kept if last_read[source] == number]
    return Table(
        np.array(rows, np.int64),
        np.array([split(step[4]) for step in writer.steps]),
        np.array([[register[number] for number in row] for row in results], np.int64),
        count,
    )
