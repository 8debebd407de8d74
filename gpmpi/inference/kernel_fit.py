"""The amplitudes and lengthscales that make some data most probable. No MPI of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpmpi.errors import ConvergenceError
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.search import Axis, Search, Spot
from gpmpi.inputs.problem import KernelKeys

_EVALUATIONS_PER_KEY = 12  # Each is a factorisation, so the fit stops here even if still gaining.
_NEGLIGIBLE = 0.1  # A gain in deviance that changes the likelihood by 5 %.

# These three are in the natural logarithm of a key.
_PRECISION = 0.05  # The fit ends when no change of 5 % gains anything.
_LATTICE = 0.005  # Well below the precision, so that rounding keeps a step in a narrow valley.
_AMPLITUDE_REACH = 8.0  # Each way from the start: a factor of 3,000.

_SHORTEST = 2.0  # Lengthscale, in spacings. Below it a kernel sees each point alone.
_LONGEST = 4.0  # Lengthscale, in sides of the domain.
_HIGHEST_NU = 4.5  # Smoother kernels, the Gaussian too, are given the valley of this one.

# The squared norm of a solution in a widened prior. The likelihood would make it the number of
# equations, and such a prior would pull on the parameters.
_WIDENED_NORM = 4.0


@dataclass(frozen=True)
class _FreeKey:
    """A key of one unknown's kernel, whose factor is searched from e^``low`` to e^``high``.

    Its lattice holds the factor 1 exactly, and its two ends are cut back to those bounds.
    """

    unknown: int
    name: str
    low: float
    high: float

    @property
    def _first(self) -> int:
        return math.floor(self.low / _LATTICE)

    @property
    def size(self) -> int:
        return math.ceil(self.high / _LATTICE) - self._first + 1

    @property
    def start(self) -> int:
        """The place whose factor is nearest to 1."""
        return min(max(-self._first, 0), self.size - 1)

    def factor(self, place: int) -> float:
        logarithm = (self._first + place) * _LATTICE
        return math.exp(min(max(logarithm, self.low), self.high))


def _free_keys(
    kernels: list[Kernel], keys: list[KernelKeys], side: float, pitch: float
) -> list[_FreeKey]:
    free = []
    for unknown, (kernel, own) in enumerate(zip(kernels, keys, strict=True)):
        if not own.given("amplitude"):
            free.append(_FreeKey(unknown, "amplitude", -_AMPLITUDE_REACH, _AMPLITUDE_REACH))
        if not own.given("lengthscale"):
            length = max(kernel.lengthscale) / side
            low = math.log(_SHORTEST * pitch / length)
            high = math.log(_LONGEST / length)
            free.append(_FreeKey(unknown, "lengthscale", low, high))
    return free


def _scaled(kernels: list[Kernel], free: list[_FreeKey], spot: Spot) -> list[Kernel]:
    """Return the kernels at a spot of the search.

    An amplitude trades off against a power of the lengthscale. So a free amplitude moves with
    its lengthscale, which turns that valley along an axis.
    """
    factors = {
        (key.unknown, key.name): key.factor(place) for key, place in zip(free, spot, strict=True)
    }
    scaled = []
    for unknown, kernel in enumerate(kernels):
        stretch = factors.get((unknown, "lengthscale"), 1.0)
        lengthscale = tuple(stretch * length for length in kernel.lengthscale)
        amplitude = kernel.amplitude
        if (unknown, "amplitude") in factors:
            power = min(kernel.nu, _HIGHEST_NU) - 1
            amplitude *= factors[unknown, "amplitude"] * stretch**power
        scaled.append(replace(kernel, lengthscale=lengthscale, amplitude=amplitude))
    return scaled


def _widened(kernels: list[Kernel], keys: list[KernelKeys], norm: float) -> list[Kernel]:
    """Raise the free amplitudes, until a solution of this squared ``norm`` has a small one."""
    factor = math.sqrt(max(norm / _WIDENED_NORM, 1.0))
    return [
        kernel if own.given("amplitude") else replace(kernel, amplitude=kernel.amplitude * factor)
        for kernel, own in zip(kernels, keys, strict=True)
    ]


def fit_kernels(
    kernels: list[Kernel],
    keys: list[KernelKeys],
    evidence: Callable[[list[Kernel]], Evidence],
    *,
    side: float,
    pitch: float,
    stride: float,
    widen: bool,
) -> list[Kernel]:
    """Minimise -2 log p(data) over the amplitudes and lengthscales that ``keys`` leave open.

    The search is local: it starts from ``kernels``, one for each unknown, with steps of
    ``stride`` in the logarithms. A lengthscale keeps its shape across coordinates, and is bounded
    by the domain's ``side`` and the points' spacing, which is ``pitch`` times that. With
    ``widen``, the prior is only there to interpolate, so its free amplitudes are then raised
    until it has no say in the parameters.

    Collective if ``evidence`` is, which must then give every rank the same answer. A candidate
    for which it raises ConvergenceError is dropped; if all are, that error is raised here.
    """
    free = _free_keys(kernels, keys, side, pitch)
    if not free:
        return kernels
    found: dict[Spot, Evidence] = {}

    def deviance(spot: Spot) -> float:
        try:
            found[spot] = evidence(_scaled(kernels, free, spot))
        except ConvergenceError:
            return math.inf
        return found[spot].losses()["bayes"]

    axes = [Axis(key.size, round(stride / _LATTICE), round(_PRECISION / _LATTICE)) for key in free]
    search = Search(
        axes,
        lambda batch: [deviance(spot) for spot in batch],
        budget=_EVALUATIONS_PER_KEY * len(free),
        tolerance=_NEGLIGIBLE,
    )
    best = search.descend(tuple(key.start for key in free), range(len(free)))
    if search.losses[best] == math.inf:
        raise ConvergenceError(
            "No kernel could be fitted, because the likelihood is singular in float64 or the "
            "solution is zero. Give kernel.amplitude and kernel.lengthscale."
        )
    fitted = _scaled(kernels, free, best)
    return _widened(fitted, keys, found[best].norm) if widen else fitted
