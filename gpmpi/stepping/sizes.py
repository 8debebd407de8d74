"""How large the solution has been, which is what its errors are measured against."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from mpi4py import MPI

from gpmpi.arrays import Flags, Floats
from gpmpi.gp.layout import State
from gpmpi.language.symbols import jets_in
from gpmpi.model.model import Model
from gpmpi.model.rules import Equation
from gpmpi.solver.level import Level

# Of an unknown's range over the run: its least size. Beside the RMS of a thin layer, or of a body
# that warms evenly, any error would look large.
_OF_THE_RANGE = 0.05
OF_A_HEIGHT = 0.3  # Likewise for a value at one place. It is about the RMS of a ramp.
_OF_THE_OTHERS = 0.1  # The least, of the size of all that evolve, in amplitudes.
_NOTHING = 1e-100  # In amplitudes: the size of a solution that is still zero.


def constraints(model: Model, equations: Iterable[Equation]) -> list[Equation]:
    """Return the equations that have no time derivative."""
    return [
        equation
        for equation in equations
        if not any(jet.orders[-1] for jet in jets_in([equation.residual], model.unknowns))
    ]


def determined(model: Model) -> Flags:
    """Tell which unknowns evolve, or are in an equation with no time derivative.

    A pressure is neither. It takes up the errors of the others, divided by the step.
    """
    assert model.evolution is not None
    own = constraints(model, model.equations)
    return model.evolution.evolving | [model.order(own, [name]) >= 0 for name in model.unknowns]


def extents(level: Level, state: State) -> Floats:
    """Return each unknown's variation, its least value negated, and its greatest. Collective."""
    values = state.values.T
    support = level.layout.support.T
    ends = np.max([-values, values], axis=2, where=support, initial=-np.inf)
    if level.comm.size > 1:
        level.comm.Allreduce(MPI.IN_PLACE, ends, MPI.MAX)
    return np.concatenate([level.variation(state)[None], ends])


@dataclass(frozen=True)
class Sizes:
    """The ``extents`` of the unknowns: the widest so far of those that are ``evolving``.

    Their variations and their ranges count as at least those that are ``foreseen``.
    """

    amplitudes: Floats
    evolving: Flags
    extents: Floats
    foreseen: Floats

    def including(self, extents: Floats) -> "Sizes":
        widest = np.where(self.evolving, np.maximum(self.extents, extents), extents)
        return self if (widest == self.extents).all() else replace(self, extents=widest)

    @cached_property
    def variations_and_ranges(self) -> Floats:
        variation, *ends = self.extents
        return np.maximum([variation, ends[0] + ends[1]], self.foreseen)

    @property
    def have_varied(self) -> bool:
        """Whether any unknown that evolves has had, or is foreseen to have, two values."""
        return bool(self.variations_and_ranges[1, self.evolving].any())

    def _own(self, of_the_range: float) -> Floats:
        variation, span = self.variations_and_ranges
        return np.maximum(variation, of_the_range * span) / self.amplitudes

    def _beside_the_others(self, own: Floats) -> Floats:
        least = max(_OF_THE_OTHERS * math.hypot(*own[self.evolving]), _NOTHING)
        return self.amplitudes * np.maximum(own, least)

    @cached_property
    def whole(self) -> float:
        """That of all the unknowns that evolve, in amplitudes."""
        return math.hypot(*self._own(_OF_THE_RANGE)[self.evolving])

    @cached_property
    def scales(self) -> Floats:
        """Each unknown's, in its own units, for an RMS over the domain."""
        return self._beside_the_others(self._own(_OF_THE_RANGE))

    @cached_property
    def heights(self) -> Floats:
        """Likewise for a value at one place."""
        return self._beside_the_others(self._own(OF_A_HEIGHT))
