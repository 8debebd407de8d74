"""The linear problem of one Gauss-Newton step, and what a method must do with it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, Ints
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field
from gpmpi.linear.border import UNDETERMINED
from gpmpi.parallel.collective import Comm, anywhere, total
from gpmpi.solver.elimination import Elimination
from gpmpi.solver.level import Tangent


class Readings(NamedTuple):
    """This rank's noisy rows, which each read a few nearby entries of z.

    Each adds (residual + on_entries · δ + on_constants · (their change))² to the objective, and has
    been divided by its ``deviation``. Columns are global. ``identity`` numbers the rows alike on
    any number of ranks. Where equations are folded, they may read only values.
    """

    on_entries: csr_array
    on_constants: Floats
    residual: Floats
    deviation: Floats
    identity: Ints


class Constraints(NamedTuple):
    """A few exact rows, which may each read all of z, as a balance or an integral does.

    They demand residual + on_entries · δ + on_constants · (their change) = 0. Every rank has all
    the rows, with its own columns of ``on_entries``. Rows that read between the points are only as
    good as their stencils, and need not be independent. Their ``interpolation`` has the rows' inner
    products on each field, shape (rows, rows, fields), by which they may be missed.
    """

    on_entries: Floats
    on_constants: Floats
    residual: Floats
    interpolation: Floats | None = None


@dataclass(frozen=True)
class Linearisation:
    """Minimise the norm of state + δ, plus the readings, under the equations and constraints.

    The constants have no prior, except in the readings. They do not move if they are ``held``.
    """

    state: State
    tangents: list[Tangent]
    readings: Readings | None = None
    constraints: Constraints | None = None
    held: bool = False

    def is_finite(self, comm: Comm) -> bool:
        """Tell whether the equations, their slopes and the rows are finite. Collective."""
        arrays = [array for tangent in self.tangents for array in tangent]
        arrays += [rows.residual for rows in (self.readings, self.constraints) if rows is not None]
        return not anywhere(comm, not all(np.isfinite(array).all() for array in arrays))


class Step(NamedTuple):
    """The answer to a linearisation.

    ``precision`` is that of the constants. ``iterations`` has a count for each Krylov solve.
    ``drift`` is the share of the equations' slopes that the step left out.
    """

    change: State
    elimination: Elimination
    precision: Floats
    iterations: list[int]
    drift: float = 0.0


class Method(Protocol):
    """A way to solve linearisations on one level: sparse or dense. All is collective."""

    amplitudes: Floats

    @property
    def nonzeros(self) -> int:
        """Those of the factor, on this rank."""

    def step(self, linearisation: Linearisation, accuracy: float = 0.0) -> Step:
        """Solve it, to an RMS ``accuracy`` in amplitudes."""

    def refresh(self) -> None:
        """Let the next step leave out nothing, whatever that costs."""

    def evidence(self, linearisation: Linearisation) -> Evidence:
        """Solve it, and return the terms of -2 log p(data) for its equations and readings."""

    def draw(self, seed: int) -> State:
        """Return a draw from the last step's Gaussian posterior, less its mean."""

    def response(self, loads: Floats) -> State:
        """Return how the last step would differ, with these added to its readings' residuals."""

    def fields(self, state: State) -> list[Field]:
        """Return what predicts each unknown between the points."""

    def roughness(self, state: State) -> Floats:
        """Return, in amplitudes, the squared misfit of each point to those before it."""

    def close(self) -> None:
        """Free the factor and the solvers."""


class PlainMethod(Method, Protocol):
    """One whose prior is the kernels' alone."""

    def objective(self, linearisation: Linearisation, step: Step) -> float:
        """Return what the last step minimised, at its minimum."""


def evidence_of(
    comm: Comm, readings: Readings | None, step: Step, objective: float, log_determinant: float
) -> Evidence:
    """Put the readings back in their own units, and integrate over the constants. Collective."""
    deviations = np.empty(0) if readings is None else readings.deviation
    own = [2 * np.log(deviations).sum(), step.elimination.fixed.sum() + len(deviations)]
    units, count = total(comm, np.array(own))
    diagonal = np.maximum(np.diag(step.precision), np.finfo(float).tiny)
    strengths = np.linalg.eigvalsh(step.precision / np.sqrt(diagonal) / np.sqrt(diagonal)[:, None])
    constants = np.log(diagonal).sum() + np.log(strengths.clip(UNDETERMINED)).sum()
    volume = float(log_determinant + units + constants)
    return Evidence(objective, volume, int(count) - len(step.precision))
