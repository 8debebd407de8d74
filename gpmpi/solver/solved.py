"""A solution on one level, and how its errors are measured. All is collective."""

from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field
from gpmpi.solver.level import Level
from gpmpi.solver.newton import Outcome
from gpmpi.timing import phase


@dataclass(frozen=True)
class Solved:
    """A solution on one level, with the ``fields`` that predict it anywhere.

    ``nonzeros`` counts this rank's entries of the factor.
    """

    level: Level
    outcome: Outcome
    fields: list[Field]
    nonzeros: int

    @property
    def state(self) -> State:
        return self.outcome.state

    @property
    def kernels(self) -> list[Kernel]:
        return [field.kernel for field in self.fields]

    def on(self, level: Level, derivatives: bool = True) -> State:
        """Return the state that this solution predicts on another level, or only its values."""
        if level is self.level:
            return self.state
        with phase("transfer"):
            return level.predicted(self.level.cloud, self.fields, self.state.constants, derivatives)

    def relative(self, error: Floats) -> float:
        """Return an error's size beside the solution's."""
        firm = self.level.model.firm
        amplitudes = np.array([kernel.amplitude for kernel in self.kernels])
        size = np.linalg.norm((self.level.variation(self.state) / amplitudes)[firm])
        return float(np.linalg.norm((error / amplitudes)[firm]) / max(size, np.finfo(float).tiny))

    def shares(self, error: Floats) -> Floats:
        """Return each unknown's error as a share of its variation, which a tolerance bounds.

        Beside other unknowns, one that floats counts for nothing, and one that is all but zero is
        measured by its amplitude. With no tolerance given, a vector's components count alike.
        """
        model = self.level.model
        sizes = self.level.variation(self.state)
        if len(sizes) > 1:
            keys = [model.problem.kernel.for_unknown(name) for name in model.unknowns]
            is_own = [each.given("amplitude") is None for each in keys]
            amplitudes = np.array([kernel.amplitude for kernel in self.kernels])
            sizes = np.maximum(sizes, amplitudes * is_own)
        for components in [] if model.problem.points.tolerance else model.vectors:
            sizes[components] = sizes[components].max()
        shares = error / np.maximum(sizes, np.finfo(float).tiny)
        if len(model.floating) < len(sizes):
            shares[model.floating] = 0.0
        return shares


@dataclass(frozen=True)
class Refined(Solved):
    """``limit`` is the state at which Gauss-Newton ends, even if it was stopped before.

    ``moved`` is each unknown's RMS difference there from the coarser solution, if there was one.
    """

    limit: State
    moved: Floats | None
    roughness: Floats  # Of each point, as ``Method.roughness`` gives it.
    imbalance: dict[int, float]  # By the number of each equation that has a flux, if measured.
