"""The bounded lattice for each key that is to be learnt."""

import math

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.inputs.problem import Learning
from gpmpi.learning.search import Range

_STEPS = 8  # To a doubling of the lengthscale.


def geometric(path: str, low: float, high: float, count: int, start: float, stride: int) -> Range:
    values = np.array([float(f"{value:.6g}") for value in np.geomspace(low, high, count)])
    return Range(path, values.tolist(), int(np.argmin(np.abs(np.log(values / start)))), stride)


def pitch_of(shares: Floats, count: int) -> float:
    """Return the spacing of ``count`` points in a box whose sides are these ``shares`` of 1."""
    return float((np.prod(shares) / count) ** (1 / len(shares)))


def range_of(
    path: str,
    keys: Learning,
    sizes: dict[str, float],
    pitch: float,
    gaussian: bool,
    orders: list[int],
) -> Range:
    """Return the range of a lengthscale, nu or nugget, for derivatives of these ``orders``.

    ``sizes`` has the domain's size in the unit of each coordinate, and the spacing is ``pitch`` times that. Below a
    spacing or two a kernel sees each point alone, and with zero boundary data the likelihood rises without limit.
    """
    key, last = Range(path, []).key, path.split(".")[-1]
    if key == "nugget":
        return geometric(path, 2.0**-48, 1.0, 97, 1e-6, 8)
    if key == "nu":
        low, high = keys.nu or (
            min(max(orders) + 1.5, 10.5),
            min(max(max(orders) + 4.5, 6.5), 10.5),
        )
        if low < max(orders):
            raise InputError(
                f"learning.nu must start above {max(orders)}, the order of the equations. Raise it."
            )
        return Range(path, np.arange(low, high + 0.5).tolist())
    size = sizes.get(last, max(sizes.values()))
    low, high = keys.lengthscale or (
        (1 if gaussian else 2) * min(pitch, 0.1) * size,
        (2 if gaussian else 8) * size,
    )
    if high > 1e9 * low:
        raise InputError(
            "learning.lengthscale spans more than the limit of nine decades. Narrow it."
        )
    return geometric(
        path,
        low,
        high,
        1 + math.ceil(_STEPS * math.log2(high / low)),
        size / 2,
        _STEPS // (1 + gaussian),
    )
