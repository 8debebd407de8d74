"""Observations and the constants' priors, as readings for least squares. All is collective.

An observation between the points reads z through its local kriging weights. Its variance is the
noise's, plus what those weights leave unexplained.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from gpmpi.arrays import Floats, Ints, uniform
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Stencils
from gpmpi.model.observations import Observed
from gpmpi.parallel.collective import mean, together
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.solver.level import Level
from gpmpi.solver.method import Linearisation, Readings
from gpmpi.solver.newton import Amendment


def prior_readings(level: Level, state: State) -> Readings:
    """Return the rows of the constants' priors, which rank 0 holds."""
    keys = list(level.model.problem.parameters.values())
    known = [j for j, each in enumerate(keys) if each.prior_std and level.comm.rank == 0]
    spread = np.array([keys[j].prior_std for j in known], float)
    gaps = state.constants[known] - [keys[j].guess for j in known]
    return Readings(
        on_entries=csr_array((len(known), level.comm.allreduce(level.layout.size))),
        on_constants=np.eye(len(state.constants))[known] / spread[:, None],
        residual=gaps / spread,
        deviation=spread,
        identity=np.array(known, np.int64),
    )


def before_observing(level: Level, state: State, held: bool = False) -> Linearisation:
    """Return the equations about a state, with the constants' priors and no observations."""
    return Linearisation(state, level.tangents(state), prior_readings(level, state), held=held)


class _Table(NamedTuple):
    """This rank's ``rows`` of a table. For each jet that it reads: weights, and their variance."""

    observed: Observed
    rows: Ints
    weights: list[csr_array]
    variances: list[Floats]


class Misfit:
    """Of all the observations, or of a random sample of about the ``most`` from each table.

    Each table's noise is multiplied by its entry of ``noise``.
    """

    def __init__(
        self, level: Level, kernels: list[Kernel], reach: int, noise: Floats, most: float = np.inf
    ) -> None:
        self._level = level
        self._noise = noise
        self._width = level.comm.allreduce(level.layout.size)
        self._tables = [
            self._table(each, kernels, reach, most) for each in level.model.observations
        ]
        read = [weights.indices for table in self._tables for weights in table.weights]
        columns = np.concatenate([np.empty(0, np.int32), *read])
        self._ghosts = Ghosts(level.comm, level.layout.size, columns)

    def _table(self, observed: Observed, kernels: list[Kernel], reach: int, most: float) -> _Table:
        level = self._level
        cloud = level.cloud
        count = len(observed.values)
        drawn = uniform(np.arange(count), 0) * count < most
        at_home = cloud.home(cloud.metric(observed.coordinates)) == level.comm.rank
        table = _Table(observed, np.flatnonzero(drawn & at_home), [], [])
        stencils = Stencils(cloud, observed.coordinates[table.rows], reach)
        for jet in observed.jets:
            k = level.model.unknowns.index(jet.field)
            columns = stencils.ghosts.extend(level.layout.global_index(k))
            wanted = (Functional.derivative(jet.orders),)
            with together(level.comm):
                weights, variance = stencils.weights(
                    kernels[k], level.layout.functionals[k], columns, wanted, self._width
                )
            table.weights.append(weights)
            table.variances.append(variance)
        return table

    def _read(self, weights: csr_array, extended: Floats) -> Floats:
        parts = (weights.data, self._ghosts.localise(weights.indices), weights.indptr)
        return csr_array(parts, (weights.shape[0], len(extended))) @ extended

    def changes(self, readings: Readings, change: State) -> Floats:
        """Return what a change of the state does to its own ``readings``, to first order."""
        on_entries = self._read(readings.on_entries, self._ghosts.extend(change.entries))
        return on_entries + readings.on_constants @ change.constants

    def by_table(self, state: State, slack: float = 0.0) -> list[Readings]:
        """Linearise about a state. ``slack`` times a table's RMS misfit is added to its noise."""
        level = self._level
        extended = self._ghosts.extend(state.entries)
        first = len(state.constants)  # The priors come first in the numbering.
        result = []
        for (observed, rows, weights, variances), factor in zip(
            self._tables, self._noise, strict=True
        ):
            values = [*(self._read(each, extended) for each in weights), *state.constants.tolist()]
            given = dict(zip(observed.symbols, values, strict=True))
            with together(level.comm):
                at = observed.coordinates[rows]
                found = level.model.scope.evaluate(observed.formula, at, given).T
            residual = found[0] - observed.values[rows]
            on_jets, on_constants = np.split(found[1:], [len(weights)])
            variance = (factor * observed.noise[rows]) ** 2 + slack**2 * mean(
                level.comm, residual**2
            )
            for slope, unexplained in zip(on_jets, variances, strict=True):
                variance = variance + slope**2 * unexplained
            deviation = np.sqrt(variance)
            on_entries = csr_array((len(rows), self._width))
            for slope, each in zip(on_jets, weights, strict=True):
                on_entries += diags_array(slope / deviation, shape=(len(rows),) * 2) @ each
            scaled = ((on_constants / deviation).T, residual / deviation)
            result.append(Readings(on_entries, *scaled, deviation, first + rows))
            first += len(observed.values)
        return result

    def amendment(self, slack: float = 0.0, held: bool = False) -> Amendment:
        """Return what adds the observations, and the constants' priors, to a linearisation."""

        def amended(linearisation: Linearisation) -> Linearisation:
            state = linearisation.state
            parts = [*self.by_table(state, slack), prior_readings(self._level, state)]
            on_entries, *others = zip(*parts, strict=True)
            stacked = vstack(on_entries, format="csr")
            stacked.sort_indices()
            readings = Readings(stacked, *map(np.concatenate, others))
            return replace(linearisation, readings=readings, held=held)

        return amended
