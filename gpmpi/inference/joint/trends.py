"""A centre and a linear trend with a wide prior, for the fields of a joint fit. Collective."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array, vstack

from gpmpi.arrays import Floats
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field
from gpmpi.parallel.collective import total
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.solver.level import Level
from gpmpi.solver.method import Linearisation, Method, Readings, Step
from gpmpi.solver.start import from_expression

_WIDE_MEAN = 10.0  # Times a field's size,
_WIDE_SLOPE = 3.0  # and likewise its rise across the domain.
_FIRST_IDENTITY = 2**40  # Of the rows of those priors: beyond any reading's.


@dataclass(frozen=True)
class Trend:
    """Each field is centred on its [guess] and an ``offset``. One whose size is 0 has no trend."""

    offsets: Floats
    sizes: Floats

    def centre(self, level: Level) -> Floats:
        model = level.model
        tables = [from_expression(level, model.centre_of(name), name) for name in model.unknowns]
        return level.state(level.layout.entries(tables)).shifted(self.offsets).entries

    def columns(self, level: Level) -> Floats:
        """Return the entries of each term, in units of its prior deviation: (entries, terms)."""
        region = level.model.region
        extents = region.high - region.low
        places = (level.cloud.coordinates - (region.low + region.high) / 2) / extents
        units = np.eye(len(extents), dtype=int)
        layout = level.layout
        columns = []
        for k in np.flatnonzero(self.sizes).tolist():
            functionals = [dict(each.terms) for each in layout.functionals[k]]
            tables = [np.zeros(index.shape) for index in layout.index]
            tables[k][:, 0] = _WIDE_MEAN * self.sizes[k]
            columns.append(layout.entries(tables))
            for axis in np.flatnonzero(~region.periodic).tolist():
                along = tuple(units[axis].tolist())
                tables[k][:] = [each.get(along, 0.0) / extents[axis] for each in functionals]
                tables[k][:, 0] = places[:, axis]
                columns.append(_WIDE_SLOPE * self.sizes[k] * layout.entries(tables))
        return np.reshape(columns, (len(columns), layout.size)).T


class Trended:
    """A method whose kernels are those of the fields less their trends.

    The trend's terms are further constants of the ``inner`` method, found anew in each step.
    """

    def __init__(self, level: Level, inner: Method, trend: Trend) -> None:
        self._level = level
        self._inner = inner
        self._centre = trend.centre(level)
        self._columns = trend.columns(level)
        self._count = len(level.model.constants)
        self.amplitudes = inner.amplitudes

    @property
    def nonzeros(self) -> int:
        return self._inner.nonzeros

    def _with_priors(self, readings: Readings) -> Readings:
        level = self._level
        terms = self._columns.shape[1]
        rows = readings.on_entries
        ghosts = Ghosts(level.comm, level.layout.size, rows.indices)
        local = csr_array((rows.data, ghosts.sites, rows.indptr), (rows.shape[0], len(ghosts)))
        on_terms = local @ ghosts.extend(np.ascontiguousarray(self._columns))
        own = terms if level.comm.rank == 0 else 0
        priors = np.eye(own, self._count + terms, self._count)
        self._own_priors = own
        return Readings(
            on_entries=vstack([rows, csr_array((own, rows.shape[1]))], format="csr"),
            on_constants=np.vstack([np.hstack([readings.on_constants, on_terms]), priors]),
            residual=np.append(readings.residual, np.zeros(own)),
            deviation=np.append(readings.deviation, np.ones(own)),
            identity=np.append(readings.identity, _FIRST_IDENTITY + np.arange(own)),
        )

    def _extended(self, linearisation: Linearisation) -> Linearisation:
        """The residuals stay as they are, since only the prior sees the state less its centre."""
        level = self._level
        state = linearisation.state
        constants = np.append(state.constants, np.zeros(self._columns.shape[1]))
        tangents = []
        for tangent, index in zip(linearisation.tangents, level.indices, strict=True):
            on_terms = tangent.jacobian @ self._columns[index]
            on_constants = np.concatenate([tangent.on_constants, on_terms], axis=2)
            tangents.append(tangent._replace(on_constants=on_constants))
        constraints = linearisation.constraints
        if constraints is not None:
            on_terms = total(level.comm, constraints.on_entries @ self._columns)
            constraints = constraints._replace(
                on_constants=np.hstack([constraints.on_constants, on_terms])
            )
        assert linearisation.readings is not None
        return replace(
            linearisation,
            state=State(state.layout, state.entries - self._centre, constants),
            tangents=tangents,
            readings=self._with_priors(linearisation.readings),
            constraints=constraints,
        )

    def _whole(self, change: State) -> State:
        constants, terms = np.split(change.constants, [self._count])
        return State(change.layout, change.entries + self._columns @ terms, constants)

    def step(self, linearisation: Linearisation, accuracy: float = 0.0) -> Step:
        step = self._inner.step(self._extended(linearisation), accuracy)
        count = self._count
        between = step.precision[:count, count:]
        lost = between @ np.linalg.pinv(step.precision[count:, count:]) @ between.T
        precision = step.precision[:count, :count] - lost
        return step._replace(change=self._whole(step.change), precision=precision)

    def refresh(self) -> None:
        self._inner.refresh()

    def evidence(self, linearisation: Linearisation) -> Evidence:
        return self._inner.evidence(self._extended(linearisation))

    def draw(self, seed: int) -> State:
        return self._whole(self._inner.draw(seed))

    def response(self, loads: Floats) -> State:
        return self._whole(self._inner.response(np.append(loads, np.zeros(self._own_priors))))

    def fields(self, state: State) -> list[Field]:
        return self._inner.fields(state)

    def roughness(self, state: State) -> Floats:
        return self._inner.roughness(state)

    def close(self) -> None:
        self._inner.close()
