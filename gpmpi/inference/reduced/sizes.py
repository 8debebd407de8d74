"""The natural size of each thing that is sought, which scales its prior and its steps.

Not collective.
"""

import math

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.inference.reduced.slopes import NUDGE
from gpmpi.inference.reduced.sought import Sought
from gpmpi.inference.reduced.targets import Targets

_SMOOTH_MODES = 3  # Along each axis. A field is sized by the one that the readings answer most.
_NATURAL = 2.0  # The size of a field that stands in a function such as exp.


def _reach(targets: Targets, misses: Floats, columns: Floats) -> float:
    """Return the change that moves the readings by their spread, in the likeliest of some columns.

    The tables that it moves at all count by their rows.
    """
    logarithms = []
    counts = []
    for rows in targets.tables:
        spread = targets.values[rows].var() + np.mean(misses[rows] ** 2)
        if response := np.square(columns[rows]).mean(axis=0).max():
            logarithms.append(math.log((spread + targets.noise[rows].min() ** 2) / response) / 2)
            counts.append(rows.stop - rows.start)
    return math.exp(np.average(logarithms, weights=counts)) if counts else math.inf


def _of_a_constant(sought: Sought, name: str, reach: float, nudge: float) -> float:
    guess = sought.model.problem.parameters[name].guess
    size = max(abs(guess), nudge / NUDGE)
    is_sized = guess and not sought.is_additive(name)
    return size if is_sized or math.isinf(reach) else max(size, reach)


def _of_a_field(sought: Sought, name: str, reach: float) -> float:
    own = math.sqrt(np.mean(sought.values(name, sought.probes) ** 2))
    if sought.is_nonlinear(name):
        return min(reach, max(own, _NATURAL))
    if sought.is_additive(name) or name not in sought.model.guess:
        return reach if math.isfinite(reach) else own or 1.0
    return min(reach, own or 1.0)


def natural_sizes(
    sought: Sought, targets: Targets, misses: Floats, slopes: Floats, nudges: dict[str, float]
) -> dict[str, float]:
    """Return them by name, given the readings' ``slopes`` and the ``nudges`` that those took."""
    sizes = {}
    for number, name in enumerate(sought.constants):
        reach = _reach(targets, misses, slopes[:, number, None])
        sizes[name] = _of_a_constant(sought, name, reach, nudges[name])
    for name in sought.fields:
        smooth = slopes[:, sought.block(name)][:, : _SMOOTH_MODES**sought.model.dimension]
        sizes[name] = _of_a_field(sought, name, _reach(targets, misses, smooth))
    return sizes
