"""All that a run needs in order to go on from one time."""

from dataclasses import dataclass, field
from typing import Any

from gpmpi.arrays import Floats
from gpmpi.gp.layout import State


@dataclass(frozen=True)
class Clock:
    """The numbers that are the same on every rank. Checkpoints store them by these names."""

    time: float
    step: float  # The next.
    last: float = 0.0  # The step that led here, or 0 at a start.
    steps: int = 0
    size: float = 0.0  # The largest that the solution has been, in amplitudes.
    drift: list[float] = field(default_factory=list)  # Each unknown's local errors, added up.
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Moment:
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
