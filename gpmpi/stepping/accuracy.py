"""How far a stepped solution can be trusted. All is collective."""

import math
from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.prediction import predict
from gpmpi.parallel.collective import rms
from gpmpi.solver.floating import Imbalance
from gpmpi.solver.levels import unseen_error
from gpmpi.solver.newton import variation
from gpmpi.stepping.stepper import State, Stepper

_HALVING = 4.0  # Twice as many points a side lower the error at least so many times.
_UNRESOLVED = 0.04  # Of the solution's size.
_FADED = 0.1  # Of its largest size. Beside a state that has died away, any error would look large.


def resolution_checked(stepper: Stepper, state: State) -> State:
    """Note how well half as many points a side would hold the solution, and stop if hardly at all."""
    level = stepper.level
    clock = state.clock
    keep = level.tier < max(level.cloud.count // min(2**level.model.dimension, 4), 2)
    fields = [replace(field, values=field.values[keep]) for field in stepper.method.fields(state.z)]
    wanted = [field.functionals[:1] for field in fields]
    found = np.hstack(predict(level.cloud.subset(keep), fields, wanted, level.cloud.coordinates))
    errors = (
        np.array([rms(level.comm, misses) for misses in (found - level.layout.values(state.z)).T])
        / _HALVING
    )
    if stepper.in_amplitudes(errors) > _UNRESOLVED * clock.size:
        raise ConvergenceError("it varies faster than the points can follow")
    spatial = np.maximum(errors, clock.extra["spatial"]).tolist()
    return replace(state, clock=replace(clock, extra=clock.extra | {"spatial": spatial}))


def estimated_error(stepper: Stepper, state: State, imbalances: list[Imbalance]) -> Floats:
    """Return each unknown's RMS error.

    One with no time derivative inherits the others' relative error, and that of any imbalance.
    """
    level = stepper.level
    clock = state.clock
    own = np.hypot(
        np.hypot(clock.drift or 0.0, clock.extra["spatial"]), unseen_error(level, state.z)
    )
    sizes = variation(level, level.layout.values(state.z))
    size = max(stepper.in_amplitudes(sizes), _FADED * clock.size)
    shares = [stepper.in_amplitudes(own) / (size or math.inf)]
    shares += [abs(imbalance.source) / (imbalance.terms or math.inf) for imbalance in imbalances]
    return np.hypot(own, max(shares) * sizes * ~stepper.evolving)
