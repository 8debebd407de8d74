"""The priors of a reduced fit, with their amplitudes, lengthscales, ν and noise. Not collective.

A field's prior has three parts: a Matérn kernel whose keys are fitted, a smooth one of the field's
natural size, and a wide mean. The last two are never fitted, since the readings may be blind to a
whole class of changes, and their absence from the fit would then pass for evidence.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.inference.reduced.regression import Belief, Posterior
from gpmpi.inference.reduced.sought import Sought
from gpmpi.inputs.problem import KernelKeys
from gpmpi.model.priors import make_kernel
from gpmpi.solver.plan import Plan, domain_sizes

WIDE = 100.0  # Times a constant's size: its prior deviation, unless one is given.
# These are in units of a field's size, and of the domain's.
_WIDE_MEAN = 10.0  # Or of its mean's distance from the guess, if that is more.
_SMOOTH_SOURCE = 0.5
_SMOOTH_COEFFICIENT = 2.0  # Its layers may follow the flow, and so be wholly unseen.
_SMOOTH_LENGTH = 0.5
_SMOOTH_NU = 6.5

_LEAST_VARIANCE = 1e-30  # Of the largest mode's, so that its inverse stays finite.
_NUDGE = 1e-5  # Of a logarithm, for slopes.
_MOST_SCORINGS = 12
_LONGEST_STEP = 1.5  # In the logarithms.
_NEGLIGIBLE = 0.05  # A gain in deviance.


class _Key(NamedTuple):
    """What is believed of a key: a log-normal prior, between two bounds."""

    centre: float
    spread: float
    low: float
    high: float

    def unless(self, given: float | None) -> "_Key":
        return self if given is None else _Key(given, self.spread, given, given)

    def times(self, unit: float) -> "_Key":
        return _Key(unit * self.centre, self.spread, unit * self.low, unit * self.high)


_AMPLITUDE = _Key(0.5, 1.5, 1e-4, 1e3)  # Of the field's size.
_LENGTH = _Key(0.3, 1.5, 0.01, 100.0)  # Of the domain's. Its spread is that between the axes,
_ALL_LENGTHS = 0.5  # and they share this one.
_NU = _Key(1.1, 0.55, 0.5, 8.5)  # Rough, until the readings show otherwise.
# Factors on the noise. One that is stated only grows, where the readings plainly demand it.
_STATED_NOISE = _Key(1.0, 0.25, 1.0, 1e12)
_LEARNT_NOISE = _Key(1.0, 10.0, 1e-7, 1e12)


class Beliefs:
    """For a fit whose constants and fields have these natural ``sizes``, by name.

    It is a function of the keys' logarithms: for each field the amplitude, the lengthscales and ν,
    and then a factor on each table's noise, which is ``least_noise`` or more.
    """

    def __init__(
        self, sought: Sought, plan: Plan, sizes: dict[str, float], least_noise: Floats
    ) -> None:
        model = sought.model
        self._sought = sought
        self._sizes = sizes
        self._lengths = domain_sizes(model)
        self._given = dict.fromkeys(sought.fields, KernelKeys())
        self._given.update(zip(model.unknowns, plan.keys, strict=True))
        self._offsets = {name: abs(own.coefficients[0]) for name, own in sought.fields.items()}
        self._width = model.dimension + 2
        by_field = [self._keys_of(name) for name in sought.fields]
        noise = [_LEARNT_NOISE if each.is_learnt else _STATED_NOISE for each in model.observations]
        keys = np.array([key for own in [*by_field, noise] for key in own])
        self.centre, self._low, self._high = np.log(keys[:, [0, 2, 3]].T)
        self._noise = slice(len(keys) - len(noise), None)
        self._low[self._noise] = np.maximum(self._low[self._noise], np.log(least_noise))
        self._is_sampled = self._low < self._high
        self._is_sampled[self._noise] = [each.is_learnt for each in model.observations]
        shared = np.pad(np.full((model.dimension,) * 2, _ALL_LENGTHS**2), 1)
        between = block_diag(*[shared] * len(by_field), np.zeros((len(noise),) * 2))
        self._precision = np.linalg.inv(np.diag(keys[:, 1] ** 2) + between)

    def _keys_of(self, name: str) -> list[_Key]:
        given = self._given[name]
        names = self._sought.model.region.names
        stated = make_kernel(given, names, np.zeros(len(names)), math.inf, 0.0).lengthscale
        lengths = zip(self._lengths.tolist(), stated, strict=True)
        return [
            _AMPLITUDE.times(self._sizes[name]).unless(given.given("amplitude")),
            *(_LENGTH.times(unit).unless(own or None) for unit, own in lengths),
            _NU.unless(given.given("nu")),
        ]

    def _of_field(self, name: str, keys: Floats) -> Floats:
        first = self._width * list(self._sought.fields).index(name)
        return np.exp(keys[first : first + self._width])

    def kernel(self, name: str, keys: Floats) -> Kernel:
        """Return the fitted part of a field's prior, with the nearest ν that [kernel] takes."""
        amplitude, *lengthscale, nu = self._of_field(name, keys).tolist()
        return Kernel("matern", tuple(lengthscale), max(math.floor(nu), 1) + 0.5, amplitude)

    def spectrum(self, name: str, keys: Floats) -> Floats:
        """Return the prior variance of every mode of a field, whether it is in use or not."""
        cosines = self._sought.fields[name].cosines
        amplitude, *lengthscale, nu = self._of_field(name, keys)
        variances = amplitude**2 * cosines.spectrum(np.array(lengthscale), nu)
        if not self._given[name].given("amplitude"):
            size = self._sizes[name]
            smooth = cosines.spectrum(_SMOOTH_LENGTH * self._lengths, _SMOOTH_NU)
            part = _SMOOTH_SOURCE if self._sought.is_additive(name) else _SMOOTH_COEFFICIENT
            variances += (part * size) ** 2 * smooth
            variances[0] += (_WIDE_MEAN * max(size, self._offsets[name])) ** 2
        return variances.clip(_LEAST_VARIANCE * variances.max())

    def __call__(self, keys: Floats) -> Belief:
        sought = self._sought
        parameters = sought.model.problem.parameters.items()
        constants = [own.prior_std or WIDE * self._sizes[name] for name, own in parameters]
        fields = [self.spectrum(name, keys)[: sought.modes] for name in sought.fields]
        return Belief(np.concatenate([np.square(constants), *fields]), np.exp(keys[self._noise]))

    def offsets(self, vector: Floats) -> Floats:
        """Return a vector less the priors' centres. A constant with no prior is at its own."""
        offsets = vector.copy()
        for j, keys in enumerate(self._sought.model.problem.parameters.values()):
            offsets[j] = vector[j] - keys.guess if keys.prior_std else 0.0
        return offsets

    def _penalty(self, keys: Floats) -> float:
        return float((keys - self.centre) @ self._precision @ (keys - self.centre))

    def _score(self, keys: Floats, posterior: Posterior) -> tuple[Floats, Floats]:
        """Return half the slope of deviance and penalty, and the information (Fisher's)."""
        belief = posterior.belief
        nudged = (self(keys + _NUDGE * unit).variances for unit in np.eye(len(keys)))
        rates = np.array([np.log(each / belief.variances) / _NUDGE for each in nudged])
        slope = rates @ (posterior.informed - posterior.offsets**2 / belief.variances) / 2
        deviations = np.sqrt(belief.variances)
        taken = np.eye(len(deviations)) - posterior.covariance / deviations / deviations[:, None]
        information = rates @ np.square(taken) @ rates.T / 2
        design = posterior.design
        tables = zip(design.tables, design.grams, belief.noise, strict=True)
        for k, (rows, gram, noise) in enumerate(tables, self._noise.start):
            spare = rows.stop - rows.start - np.vdot(posterior.covariance, gram) / noise**2
            slope[k] = spare - np.square(posterior.residuals[rows] / noise).sum()
            information[k, k] = 2 * max(spare, 0.0)
        return slope + self._precision @ (keys - self.centre), information + self._precision

    def fitted(
        self, keys: Floats, posterior_for: Callable[[Belief], Posterior]
    ) -> tuple[Floats, Posterior]:
        """Return the most probable keys, found by Fisher's scoring, and the posterior with them."""
        keys = keys.clip(self._low, self._high)
        posterior = posterior_for(self(keys))
        for _ in range(_MOST_SCORINGS):
            slope, information = self._score(keys, posterior)
            is_free = np.where(slope > 0, keys > self._low, keys < self._high)
            step = np.zeros(len(keys))
            step[is_free] = -np.linalg.solve(information[is_free][:, is_free], slope[is_free])
            step /= max(1.0, np.abs(step).max() / _LONGEST_STEP)
            bar = posterior.deviance + self._penalty(keys)
            while -slope @ step > _NEGLIGIBLE:
                trial = (keys + step).clip(self._low, self._high)
                following = posterior_for(self(trial))
                if following.deviance + self._penalty(trial) < bar:
                    break
                step /= 3
            else:
                break
            keys, posterior = trial, following
        return keys, posterior

    def others(
        self, keys: Floats, posterior: Posterior, normals: Floats
    ) -> list[tuple[Floats, float]]:
        """Return keys around the best, one for each row of ``normals``, by Laplace's method.

        Each comes with what its deviance must be raised by, to give its importance weight.
        """
        is_free = self._is_sampled
        if not is_free.any():
            return [(keys, 0.0)]
        information = self._score(keys, posterior)[1][is_free][:, is_free]
        root = np.linalg.cholesky(np.linalg.inv(information))
        found = []
        for normal in normals[:, is_free]:
            other = keys.copy()
            other[is_free] += root @ normal
            other = other.clip(self._low, self._high)
            found.append((other, self._penalty(other) - float(normal @ normal)))
        return found
