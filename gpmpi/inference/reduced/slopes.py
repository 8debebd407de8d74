"""A surrogate's readings and their slopes, with the work shared among the ranks. Collective."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.inference.reduced.sensors import Sensors
from gpmpi.inference.reduced.sought import Sought
from gpmpi.parallel.collective import Comm, share, together

NUDGE = 1e-5  # Of a constant, for a difference to one side,
_TO_BOTH_SIDES = 100.0  # and times that for a central one.
_FAINT = 1e-9  # Of the readings. A smaller difference is mostly the solver's error,
_LONGER = 1e3  # so a constant of no known size is nudged so many times further,
_MOST_TRIES = 5  # again and again.
_MODES_AT_ONCE = 400


def nudged[T](sought: Sought, name: str, nudge: float, measure: Callable[[], T]) -> T:
    """Return a measure of the forward problem with one constant changed. Not collective."""
    constant = sought.constants[name]
    value = constant.value
    constant.value += nudge
    try:
        return measure()
    finally:
        constant.value = value


class Differences:
    """Gives the slopes of the readings. ``nudges`` has the last difference in each constant."""

    def __init__(self, comm: Comm, sought: Sought) -> None:
        self._comm = comm
        self._sought = sought
        self.nudges = dict.fromkeys(sought.constants, 0.0)

    def _of_a_constant(
        self, sensors: Sensors, readings: Floats, name: str, central: bool
    ) -> tuple[float, Floats]:
        sought = self._sought
        value = sought.constants[name].value
        is_sized = bool(value) and not sought.is_additive(name)
        nudge = NUDGE * abs(value) if is_sized else max(NUDGE * abs(value), self.nudges[name])
        nudge = nudge or NUDGE
        for _ in range(1 if is_sized else _MOST_TRIES):
            step = nudge * (_TO_BOTH_SIDES if central else 1.0)
            above = nudged(sought, name, step, sensors.readings)
            if is_sized or np.abs(above - readings).max() > _FAINT * np.abs(readings).max():
                break
            nudge *= _LONGER
        if not central:
            return nudge, (above - readings) / step
        return nudge, (above - nudged(sought, name, -step, sensors.readings)) / (2 * step)

    def of_the_constants(self, sensors: Sensors, readings: Floats, central: bool) -> Floats:
        """Return a column for each, by differences from these ``readings`` or ``central`` ones."""
        names = list(self._sought.constants)
        with together(self._comm):
            own = [
                self._of_a_constant(sensors, readings, name, central)
                for name in names[share(self._comm, len(names))]
            ]
        found = [each for of_rank in self._comm.allgather(own) for each in of_rank]
        self.nudges = {name: nudge for name, (nudge, _) in zip(names, found, strict=True)}
        columns = [column for _, column in found]
        return np.reshape(columns, (len(names), len(readings))).T

    def of_the_fields(self, sensors: Sensors) -> list[Floats]:
        """Return the columns of each field's modes, in blocks."""
        sought = self._sought
        own = share(self._comm, sought.modes)
        cuts = np.linspace(own.start, own.stop, (own.stop - own.start) // _MODES_AT_ONCE + 2)
        ends = np.unique(cuts.round().astype(int)).tolist()
        blocks = []
        for name in sought.fields:
            with together(self._comm):
                columns = [
                    sensors.changes(sought.unit_changes(name, slice(first, last)))
                    for first, last in pairwise(ends)
                ]
            blocks += [block for of_rank in self._comm.allgather(columns) for block in of_rank]
        return blocks
