"""All that a run needs in order to go on from one time."""

from typing import NamedTuple

from gpmpi.arrays import Floats
from gpmpi.gp.layout import State


class Clock(NamedTuple):
    """Where a run is in time. It is the same on every rank."""

    time: float
    step: float  # The next.
    last: float = 0.0  # The step that led here, or 0 at a start.
    steps: int = 0


class Moment(NamedTuple):
    """The arrays have a row for each point.

    ``values`` has a column for each level of the evolution, and so have their ``slopes`` and the
    ``earlier`` slopes of one step back. ``rates`` has the rate of transport of each unknown.
    """

    clock: Clock
    state: State
    values: Floats
    slopes: Floats
    earlier: Floats
    rates: Floats
