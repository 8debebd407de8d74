"""The potentials of a point source in free space, as expressions. Not collective."""

import math
from typing import NamedTuple

import numpy as np
from sympy import Expr, Matrix, Rational, S, cos, erf, log, sqrt

from gpmpi.language.symbols import Jet, exp, exp1


class Operator(NamedTuple):
    """size × div(inverse⁻¹ grad) + drift · grad + reaction, with constant coefficients."""

    size: Expr
    inverse: Matrix
    drift: Matrix
    reaction: Expr

    @classmethod
    def principal(cls, terms: dict[Jet, Expr], dimension: int) -> Matrix:
        """Return the symmetric matrix of the second derivatives' coefficients."""
        matrix = Matrix.zeros(dimension)
        for jet, slope in terms.items():
            if sum(jet.orders) == 2:
                i, j = np.repeat(np.arange(dimension), jet.orders[:dimension]).tolist()
                matrix[i, j] += slope / 2
                matrix[j, i] += slope / 2
        return matrix

    @classmethod
    def of(cls, terms: dict[Jet, Expr], dimension: int) -> "Operator":
        """Return it, given the coefficients of one unknown's derivatives in space."""
        principal = cls.principal(terms, dimension)
        size = principal.trace() / dimension
        drift = Matrix.zeros(dimension, 1)
        for jet in (jet for jet in terms if sum(jet.orders) == 1):
            drift[jet.orders.index(1)] = terms[jet]
        reaction = next((slope for jet, slope in terms.items() if not any(jet.orders)), S.Zero)
        return cls(size, (principal / size).inv(), drift, reaction)

    @property
    def tilt(self) -> Matrix:
        return -self.inverse * self.drift / (2 * self.size)

    @property
    def squared_decay(self) -> Expr:
        """The square of the rate at which the potential falls off. A wave has a negative one."""
        return -(self.drift.dot(self.tilt) / 2 + self.reaction) / self.size

    def _square(self, offsets: Matrix) -> Expr:
        return (offsets.T * self.inverse * offsets)[0]

    @property
    def _scale(self) -> Expr:
        return sqrt(self.inverse.det()) / (4 * math.pi * self.size)

    def potential(self, offsets: Matrix, core: float, is_a_wave: bool) -> Expr:
        """Return what it maps to -δ, rounded off within the ``core``.

        In 2-D that leaves out the drift and the reaction, which give only a mild singularity.
        """
        square = self._square(offsets) + core**2
        if len(offsets) == 2:
            return self._scale * (core**2 / square - log(square))
        exponent = self.tilt.dot(offsets)
        scale = self._scale * (square + core**2 / 2) * square ** Rational(-3, 2)
        if is_a_wave:
            scale *= cos(sqrt(-self.squared_decay * square))
        else:
            exponent -= sqrt(self.squared_decay) * sqrt(square)
        return scale * exp(exponent) if exponent else scale

    def split(self, offsets: Matrix, core: float, width: float) -> tuple[Expr, Expr]:
        """Return a smooth source of this ``width``, and the potential of δ less that source.

        The source has δ's moments up to the third. So the potential is confined to a few widths,
        and has no integral.
        """
        dimension = len(offsets)
        reach = (self._square(offsets) + core**2) / (2 * width**2)
        height = sqrt(self.inverse.det()) / (math.sqrt(2 * math.pi) * width) ** dimension
        source = height * (dimension / 2 + 1 - reach) * exp(-reach)
        return source, self.spread(offsets, core, width, None)

    def spread(self, offsets: Matrix, core: float, width: float, variance: Expr | None) -> Expr:
        """Return the potential of ``split`` once diffusion has added any ``variance``."""
        square = self._square(offsets) + core**2

        def beyond(gaussians: Expr) -> Expr:
            """Return the potential of δ, less that of a Gaussian of this variance."""
            reach = square / (2 * gaussians)
            return exp1(reach) if len(offsets) == 2 else (1 - erf(sqrt(reach))) / sqrt(square)

        wider = width**2 + (S.Zero if variance is None else variance)
        dip = width**2 / wider * exp(-square / (2 * wider))
        if len(offsets) == 3:
            dip /= sqrt(2 * math.pi * wider)
        return self._scale * (beyond(wider) - dip - (0 if variance is None else beyond(variance)))
