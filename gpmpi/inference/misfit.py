"""Observations as extra rows of the least-squares problem. All is collective.

An observation between the points reads z through its local kriging weights. Its variance is the noise's,
plus what those weights leave unexplained.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from gpmpi.arrays import Floats, Ints, uniform
from gpmpi.gp.conditioning import regress
from gpmpi.gp.kernels import Functional, Kernel
from gpmpi.gp.prediction import Stencils
from gpmpi.parallel.collective import mean, together
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.solver.collocation import Collocation


class Rows(NamedTuple):
    """This rank's terms |residual + on_z · δ + on_constants · (their change)|², each divided by its ``deviation``.

    ``identity`` numbers them alike on any number of ranks: the priors first, and then the tables in turn.
    """

    on_z: csr_array
    on_constants: Floats
    residual: Floats
    deviation: Floats
    identity: Ints


def prior_rows(level: Collocation, z: Floats) -> Rows:
    """Return the rows of the constants' priors, which rank 0 holds."""
    keys = list(level.model.problem.parameters.values())
    known = [j for j, each in enumerate(keys) if each.prior_std and level.comm.rank == 0]
    spread = np.array([keys[j].prior_std for j in known], float)
    gaps = z[level.layout.size :][known] - [keys[j].guess for j in known]
    return Rows(
        csr_array((len(known), level.comm.allreduce(level.layout.size))),
        np.eye(level.layout.constants)[known] / spread[:, None],
        gaps / spread,
        spread,
        np.array(known, np.int64),
    )


class Misfit:
    """Of all the observations, or a random sample of about the ``most`` from each table."""

    def __init__(
        self, level: Collocation, kernels: list[Kernel], reach: int, most: float = np.inf
    ) -> None:
        model, cloud, layout = level.model, level.cloud, level.layout
        self._level, self._width, self._sets = level, level.comm.allreduce(layout.size), []
        for observed in model.observations:
            drawn = uniform(np.arange(count := len(observed.values)), 0) * count < most
            mine = np.flatnonzero(
                drawn & (cloud.home(cloud.metric(observed.coordinates)) == level.comm.rank)
            )
            stencils, readers = Stencils(cloud, observed.coordinates[mine], reach), []
            for jet in observed.jets:
                k, rows = (
                    model.unknowns.index(jet.field),
                    np.arange(len(mine), dtype=np.int32)[:, None],
                )
                columns, wanted = (
                    stencils.halo.extend(layout.global_index(k)),
                    (Functional.derivative(jet.orders),),
                )
                with together(level.comm):
                    found = regress(
                        [stencils.task(kernels[k], layout.functionals[k], columns, wanted, rows)],
                        len(mine),
                    )
                readers.append(
                    (
                        csr_array(
                            (-found.weights, found.columns, found.starts), (len(mine), self._width)
                        ),
                        found.variance,
                    )
                )
            self._sets.append((observed, mine, readers))
        touched = [
            np.empty(0, np.int32),
            *(reader.indices for _, _, readers in self._sets for reader, _ in readers),
        ]
        self._ghosts = Ghosts(level.comm, layout.size, np.concatenate(touched))

    def _read(self, reader: csr_array, extended: Floats) -> Floats:
        parts = reader.data, self._ghosts.localise(reader.indices), reader.indptr
        return csr_array(parts, (reader.shape[0], len(extended))) @ extended

    def by_set(self, z: Floats, slack: float = 0.0) -> list[Rows]:
        """Linearise about z. ``slack`` times each set's RMS misfit is added to its noise, to soften early steps."""
        level, size, result = self._level, self._level.layout.size, []
        extended = self._ghosts.extend(z[:size])
        first = level.layout.constants
        for observed, mine, readers in self._sets:
            values = [*(self._read(reader, extended) for reader, _ in readers), *z[size:].tolist()]
            with together(level.comm):
                given = dict(zip(observed.symbols, values, strict=True))
                table = level.model.scope.evaluate(
                    observed.formula, observed.coordinates[mine], given
                )
            residual, slopes = table[:, 0] - observed.values[mine], table[:, 1:].T
            variance = observed.noise[mine] ** 2 + slack**2 * mean(level.comm, residual**2)
            on_z = csr_array((len(mine), self._width))
            deviation = np.sqrt(
                variance
                + sum(slope**2 * left for slope, (_, left) in zip(slopes, readers, strict=False))
            )
            for slope, (reader, _) in zip(slopes, readers, strict=False):
                on_z = on_z + diags_array(slope / deviation, shape=(len(mine),) * 2) @ reader
            on_constants = (slopes[len(readers) :] / deviation).T
            result.append(Rows(on_z, on_constants, residual / deviation, deviation, first + mine))
            first += len(observed.values)
        return result

    def rows(self, z: Floats, slack: float = 0.0) -> Rows:
        on_z, *others = zip(*self.by_set(z, slack), prior_rows(self._level, z), strict=True)
        stacked = vstack(on_z, format="csr")
        stacked.sort_indices()
        return Rows(stacked, *map(np.concatenate, others))
