"""Posterior samples of every unknown, carried through a surrogate to first order."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Functional
from gpmpi.gp.prediction import Field
from gpmpi.inference.reduced.sensors import with_errors
from gpmpi.inference.reduced.slopes import nudged
from gpmpi.inference.reduced.sought import Sought
from gpmpi.inference.reduced.surrogate import Knot, Surrogate
from gpmpi.parallel.collective import Comm, share
from gpmpi.results.recorder import Recorder
from gpmpi.results.snapshot import Snapshot
from gpmpi.spatial.cloud import Cloud

_MOST_BYTES = 60e6  # Of the samples at all times.
_FOR_A_HISTORY = 20  # Samples. They give the deviation of an output to 16 %.
_STEEP = 1.5  # Times the mean: a squared slope that a quarter of the prior's own exceed.
_MOST_ADDED = 1.5  # Times the variance there.
_AROUND = np.linspace(-1, 1, 7)  # Lengthscales, within which a steep slope counts,
_FURTHEST = 0.1  # up to this share of the domain.
_OF_THE_DETAIL = 2  # A seed.
_SLIGHT = 1e-3  # Of a sample, within which an output is linear.


class Samples(NamedTuple):
    """Each has a column of ``changes`` of what is sought, and one of the solve's two ``errors``.

    Each sought field also has the variance of its ``tails``: the modes that are not in use,
    and its ``lengthscales``, unless its prior was given.
    """

    changes: Floats
    tails: dict[str, float]
    lengthscales: dict[str, Floats]
    errors: Floats


class Draws:
    """Those on a surrogate's own points and times, which are few whatever the solution's are.

    After ``take``, ``spreads`` has each unknown's RMS deviation at the last time.
    """

    def __init__(self, sought: Sought, surrogate: Surrogate, nudges: dict[str, float]) -> None:
        self._sought = sought
        self._surrogate = surrogate
        self._nudges = nudges
        count = max(len(surrogate.times), 1)
        size = 8 * surrogate.points * len(sought.model.unknowns) * sought.model.samples
        kept = min(count, max(int(_MOST_BYTES / size), 2))
        self._kept = set(np.linspace(0, count - 1, kept).round().astype(int).tolist())

    def _values(self) -> list[Floats]:
        knots = enumerate(self._surrogate.knots())
        return [knot.values for number, knot in knots if number in self._kept]

    def take(self, samples: Samples, estimate: Floats) -> None:
        """Solve for the samples. ``estimate`` is each unknown's RMS error. Not collective."""
        sought = self._sought
        self._samples = samples
        asked = sought.changes(samples.changes) if sought.fields else None
        self._knots = []
        for number, knot in enumerate(self._surrogate.knots(asked)):
            if number in self._kept:
                changes = with_errors(knot, estimate).changes @ samples.errors
                self._knots.append(knot._replace(changes=changes + (knot.changes if asked else 0)))
        for (name, nudge), changes in zip(self._nudges.items(), samples.changes, strict=False):
            others = nudged(sought, name, nudge, self._values)
            for knot, values in zip(self._knots, others, strict=True):
                knot.changes[:] += (values - knot.values)[..., None] * changes / nudge

        last = self._knots[-1]
        self.spreads = {}
        for name, field in zip(sought.model.unknowns, self._fields(last, slice(None)), strict=True):
            assert field.samples is not None
            variances = np.square(field.samples[:, 0]).mean(axis=1)
            lives = np.isfinite(variances)
            mean = np.average(variances[lives], weights=last.level.volumes[lives])
            self.spreads[name] = math.sqrt(mean)

    def _steepness(self, name: str, places: Floats) -> Floats:
        """Return by how much the fitted field's squared slope is too steep, over its mean.

        The prior is as rough everywhere. What the readings blur into a steep slope may be a jump,
        around which the fit also rings.
        """
        if name not in self._samples.lengthscales:
            return np.zeros(len(places))
        field = self._sought.fields[name]
        region = self._sought.model.region

        def squares(at: Floats) -> Floats:
            axes = np.eye(len(region.names), dtype=int).tolist()
            slopes = [field.cosines.summed(at, tuple(own), field.coefficients) for own in axes]
            return np.square(region.unit) @ np.square(slopes)

        usual = squares(self._sought.probes).mean() or 1.0
        reaches = np.diag(
            np.minimum(self._samples.lengthscales[name], _FURTHEST * (region.high - region.low))
        )
        shifts = (share * reach for share in _AROUND for reach in reaches)
        near = (np.clip(places + shift, region.low, region.high) for shift in shifts)
        steepest = np.max([squares(at) for at in near], axis=0)
        return (steepest / usual - _STEEP).clip(0.0, _MOST_ADDED)

    def _of_a_sought_field(self, name: str, places: Floats) -> tuple[Floats, Floats]:
        sought = self._sought
        changes = sought.changes(self._samples.changes).of
        orders = sought.model.value(name).orders
        samples = changes(name, orders, places)
        levels = changes(name, orders, sought.probes).mean(axis=0)
        variances = (samples - levels).var(axis=1) + self._samples.tails[name]
        unresolved = self._samples.tails[name] + variances * self._steepness(name, places)

        # The next modes stand for all that are left out, since the points can still follow those.
        finer = sought.fields[name].cosines.modes(
            places, orders, slice(sought.modes, 2 * sought.modes)
        )
        finer *= np.sqrt(unresolved / np.square(finer).sum(axis=1))[:, None]
        random = np.random.default_rng([_OF_THE_DETAIL, sought.model.unknowns.index(name)])
        samples += finer @ random.normal(size=(sought.modes, samples.shape[1]))
        return sought.values(name, places), samples

    def _fields(self, knot: Knot, rows: slice) -> list[Field]:
        model = self._sought.model
        level = knot.level
        value = (Functional.value(model.dimension),)
        fields = []
        for k, name in enumerate(model.unknowns):
            if name in self._sought.fields:
                values, samples = self._of_a_sought_field(name, level.cloud.coordinates)
            else:
                own = level.model.unknowns.index(name)
                values, samples = knot.values[:, own], knot.changes[:, own]
            kernel = replace(knot.kernel, amplitude=float(values.std()) or 1e-300)
            absent = np.where(model.lives[level.cloud.own_zones[rows], k], 0.0, np.nan)[:, None]
            table = values[rows, None] + absent
            fields.append(
                Field(kernel, value, table, knot.reach, samples=(samples[rows] + absent)[:, None])
            )
        return fields

    def snapshots(self, comm: Comm) -> list[Snapshot]:
        """Return them with the model's unknowns, shared out among the ranks. Collective."""
        snapshots = []
        whole = None
        for knot in self._knots:
            if knot.level.cloud is not whole:
                whole = knot.level.cloud
                rows = share(comm, whole.count)
                zones = None if whole.zones is None else whole.zones[rows]
                cloud = Cloud(comm, whole.metric, whole.coordinates[rows], zones=zones)
            snapshots.append(Snapshot(cloud, self._fields(knot, rows), knot.time))
        return snapshots

    def of_the_outputs(self) -> tuple[Floats, Floats]:
        """Return times, and the deviation of each entry of [outputs] at them. Not collective."""
        sought = self._sought
        best = sought.vector
        deviations = []
        level = None
        for knot in self._knots:
            assert knot.time is not None
            if knot.level is not level:
                level = knot.level
                record = Recorder(level.model, level.cloud, level.spacing, knot.kernel, knot.reach)
            table = [record(knot.values, knot.time)]
            for k in range(min(_FOR_A_HISTORY, knot.changes.shape[2])):
                sought.vector = best + _SLIGHT * self._samples.changes[:, k]
                table.append(record(knot.values + _SLIGHT * knot.changes[..., k], knot.time))
            sought.vector = best
            deviations.append(np.sqrt(np.square(table[1:] - table[0]).mean(axis=0)) / _SLIGHT)
        return np.array([knot.time for knot in self._knots]), np.array(deviations)
