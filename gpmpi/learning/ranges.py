"""The bounded lattice for each key that is to be learnt."""

import math

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.inputs.problem import Learning
from gpmpi.learning.search import Range, key_of

_STEPS = 8  # To a doubling of the lengthscale, which finds it to within 9 %.
_COARSEST_PITCH = 0.1  # However few the points, the search reaches down to this spacing.
_WIDEST_SPAN = 1e9  # Of a range of lengthscales, whose scan has a candidate for each doubling.

_NUGGET_OCTAVES = 48  # Down from 1, to a few times the rounding of float64.
_FIRST_NUGGET = 1e-6  # While the lengthscale is scanned.

_HIGHEST_NU = 10.5  # That [kernel] takes.


def geometric(path: str, low: float, high: float, count: int, start: float, stride: int) -> Range:
    """Return ``count`` values in equal ratios, to six digits, starting nearest to ``start``."""
    values = np.array([float(f"{value:.6g}") for value in np.geomspace(low, high, count)])
    nearest = int(np.argmin(np.abs(np.log(values / start))))
    return Range(path, values.tolist(), nearest, stride)


def pitch_of(shares: Floats, count: int) -> float:
    """Return the spacing of ``count`` points in a box whose sides are these ``shares`` of 1."""
    return float((np.prod(shares) / count) ** (1 / len(shares)))


def _nuggets(path: str) -> Range:
    """Two values to a doubling, of which a scan tries one in four doublings."""
    count = 2 * _NUGGET_OCTAVES + 1
    return geometric(path, 2.0**-_NUGGET_OCTAVES, 1.0, count, _FIRST_NUGGET, stride=8)


def _regularities(path: str, keys: Learning, order: int) -> Range:
    """By default, four or more half-integers from the second that admits the ``order``."""
    usual_low = min(order + 1.5, _HIGHEST_NU)
    usual_high = min(max(order + 4.5, 6.5), _HIGHEST_NU)
    low, high = keys.nu or (usual_low, usual_high)
    if low < order:
        raise InputError(
            f"learning.nu must start above {order}, the order of the equations. Raise it."
        )
    return Range(path, np.arange(low, high + 0.5).tolist())


def _lengthscales(path: str, keys: Learning, size: float, pitch: float, gaussian: bool) -> Range:
    """Start at a spacing or two, below which a kernel sees each point alone.

    With zero boundary data the likelihood would rise without limit there. The Gaussian kernel is
    singular sooner at long lengthscales, and has sharper minima, so its scan is shorter and finer.
    """
    spacing = min(pitch, _COARSEST_PITCH) * size
    usual = (spacing, 2 * size) if gaussian else (2 * spacing, 8 * size)
    low, high = keys.lengthscale or usual
    if high > _WIDEST_SPAN * low:
        raise InputError(
            "learning.lengthscale spans more than the limit of nine decades. Narrow it."
        )
    count = 1 + math.ceil(_STEPS * math.log2(high / low))
    stride = _STEPS // 2 if gaussian else _STEPS
    return geometric(path, low, high, count, size / 2, stride)


def range_of(
    path: str,
    keys: Learning,
    sizes: dict[str, float],
    pitch: float,
    gaussian: bool,
    orders: list[int],
) -> Range:
    """Return the range of a lengthscale, nu or nugget, for derivatives of these ``orders``.

    ``sizes`` has the domain's size in the unit of each coordinate, and the spacing is ``pitch``
    times that. Raises InputError if ``keys`` give a range that cannot be searched.
    """
    if key_of(path) == "nugget":
        return _nuggets(path)
    if key_of(path) == "nu":
        return _regularities(path, keys, max(orders))
    coordinate = path.split(".")[-1]
    size = sizes.get(coordinate, max(sizes.values()))
    return _lengthscales(path, keys, size, pitch, gaussian)
