"""The amplitudes, lengthscales and noise of a joint fit. No MPI of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import hadamard

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.search import Axis, Search, Spot
from gpmpi.inference.joint.priors import Priors
from gpmpi.inputs.problem import KernelKeys
from gpmpi.solver.level import Level

_EVALUATIONS_PER_KEY = 12  # Each is a factorisation, so the fit stops here even if still gaining.
_NEGLIGIBLE = 0.1  # A gain in deviance that changes the likelihood by 5 %.

# These three are in the natural logarithm of a key.
_PRECISION = 0.05  # The fit ends when no change of 5 % gains anything.
_LATTICE = 0.005  # Well below the precision, so that rounding keeps a step in a narrow valley.
_AMPLITUDE_REACH = 8.0  # Each way from the start: a factor of 3,000.

_SHORTEST = 2.0  # Lengthscale, in spacings. Below it a kernel sees each point alone.
_LONGEST = 4.0  # Lengthscale, in sides of the domain.
_HIGHEST_NU = 4.5  # Smoother kernels, the Gaussian too, are given the valley of this one.

_NARROWEST = 0.3  # Of a sought field's natural size. The readings may be blind to all the rest.
_NOISE_REACH = (-9.0, 3.0)  # From the first guess, which is a tenth of the readings' spread.
_CURVED_OVER = 0.4  # In a logarithm: the span over which the deviance's curvature is taken.
_VAGUEST = 1.0  # Likewise: the largest deviation of a key.
_OTHERS = 4  # Priors. Each costs a factorisation on all the points.

# The squared norm of a solution in a widened prior. The likelihood would make it the number of
# equations, and such a prior would pull on the parameters.
_WIDENED_NORM = 4.0


@dataclass(frozen=True)
class _FreeKey:
    """A key of one ``unknown``'s kernel, or the noise of the table of that number.

    Its factor is searched from e^``low`` to e^``high``. Its lattice
    holds the factor 1 exactly, and its two ends are cut back to those bounds.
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


class KernelFit:
    """Minimises -2 log p(data) over what ``keys`` leave open of some ``priors``, near them.

    A lengthscale keeps its shape across coordinates, and is bounded by the level's size and
    spacing. Priors with no trend are only there to interpolate. Their noise is left alone, and
    their free amplitudes are raised until they have no say in the parameters.

    Collective if ``evidence`` is, which must then give every rank the same answer. A candidate for
    which it raises ConvergenceError is dropped.
    """

    def __init__(
        self,
        level: Level,
        priors: Priors,
        keys: list[KernelKeys],
        evidence: Callable[[Priors], Evidence],
    ) -> None:
        model = level.model
        self._priors = priors
        self._keys = keys
        self._evidence = evidence
        pitch = level.cloud.count ** (-1 / model.dimension)
        self._free = _free_keys(priors.kernels, keys, level.cloud.metric.side, pitch)
        self._least = np.zeros(len(keys))
        if priors.trend is not None:
            self._least = _NARROWEST * priors.trend.sizes * np.logical_not(model.states)
            for number, (each, noise) in enumerate(
                zip(model.observations, priors.noise, strict=True)
            ):
                low, high = np.subtract(_NOISE_REACH, math.log(noise))
                self._free += [_FreeKey(number, "noise", low, high)] * each.is_learnt
        self._start = tuple(key.start for key in self._free)
        self._found: dict[Spot, Evidence] = {}

    def _at(self, spot: Spot) -> Priors:
        kernels = [
            replace(kernel, amplitude=max(kernel.amplitude, least))
            for kernel, least in zip(
                _scaled(self._priors.kernels, self._free, spot), self._least.tolist(), strict=True
            )
        ]
        noise = self._priors.noise.copy()
        for key, place in zip(self._free, spot, strict=True):
            if key.name == "noise":
                noise[key.unknown] *= key.factor(place)
        return replace(self._priors, kernels=kernels, noise=noise)

    def _deviance(self, spot: Spot) -> float:
        try:
            self._found[spot] = self._evidence(self._at(spot))
        except ConvergenceError:
            return math.inf
        return self._found[spot].losses()["bayes"]

    def best(self, stride: float) -> Priors:
        """Search with first steps of ``stride`` in the logarithms. Raise if all candidates fail."""
        free = self._free
        if not free:
            return self._priors
        steps = (round(stride / _LATTICE), round(_PRECISION / _LATTICE))
        search = Search(
            [Axis(key.size, *steps) for key in free],
            lambda batch: [self._deviance(spot) for spot in batch],
            budget=_EVALUATIONS_PER_KEY * len(free),
            tolerance=_NEGLIGIBLE,
        )
        best = search.descend(self._start, range(len(free)))
        if search.losses[best] == math.inf:
            raise ConvergenceError(
                "No kernel could be fitted, because the likelihood is singular in float64 or the "
                "solution is zero. Give kernel.amplitude and kernel.lengthscale."
            )
        priors = self._at(best)
        if priors.trend is not None:
            return priors
        return replace(priors, kernels=_widened(priors.kernels, self._keys, self._found[best].norm))

    def _moved(self, logarithms: Floats) -> Spot:
        places = self._start + (logarithms / _LATTICE).round().astype(int)
        return tuple(places.clip(0, [key.size - 1 for key in self._free]).tolist())

    def others(self) -> list[Priors]:
        """Return some that lie one deviation from these along every key, by Laplace's method."""
        count = len(self._free)
        if not count:
            return []
        middle = self._deviance(self._start)
        rises = [
            self._deviance(self._moved(step)) + self._deviance(self._moved(-step)) - 2 * middle
            for step in _CURVED_OVER * np.eye(count)
        ]
        curvatures = np.nan_to_num(rises, nan=np.inf).clip(0.0) / (2 * _CURVED_OVER**2)
        deviations = (curvatures + _VAGUEST**-2) ** -0.5
        signs = hadamard(_OTHERS)[:, 1 + np.arange(count) % (_OTHERS - 1)]
        return [self._at(self._moved(each)) for each in signs * deviations]
