"""How far a stepped solution can be trusted. All is collective."""

import math
from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.prediction import predict
from gpmpi.solver.extrapolation import unseen_error
from gpmpi.solver.floating import Imbalance
from gpmpi.solver.grading import coarser_count
from gpmpi.stepping.moment import Moment
from gpmpi.stepping.stepper import Stepper

_HALVING = 4.0  # Twice as many points a side lower the error at least so many times.
_UNRESOLVED = 0.04  # Of the solution's size.
_FADED = 0.1  # Of its largest size. Beside a state that has died away, any error would look large.


def resolution_checked(stepper: Stepper, moment: Moment) -> Moment:
    """Note how well a coarser level would hold the solution. Raise ConvergenceError if hardly."""
    level = stepper.level
    clock = moment.clock
    keep = level.grading.tier < max(coarser_count(level.cloud.count, level.model.dimension), 2)
    fields = stepper.method.fields(moment.state)
    fields = [replace(field, values=field.values[keep]) for field in fields]
    wanted = [field.functionals[:1] for field in fields]
    cloud = level.cloud
    found = np.hstack(
        predict(cloud.subset(keep), fields, wanted, cloud.coordinates, zones=cloud.zones)
    )
    errors = level.rms(found - moment.state.values) / _HALVING
    if stepper.in_amplitudes(errors) > _UNRESOLVED * clock.size:
        raise ConvergenceError("it varies faster than the points can follow")
    spatial = np.maximum(errors, clock.extra["spatial"]).tolist()
    return replace(moment, clock=replace(clock, extra=clock.extra | {"spatial": spatial}))


def estimated_error(stepper: Stepper, moment: Moment, imbalances: list[Imbalance]) -> Floats:
    """Return each unknown's RMS error.

    One with no time derivative inherits the others' relative error, and that of any imbalance.
    """
    level = stepper.level
    clock = moment.clock
    discretisation = np.hypot(clock.drift or 0.0, clock.extra["spatial"])
    own = np.hypot(discretisation, unseen_error(level, moment.state))
    sizes = level.variation(moment.state)
    size = max(stepper.in_amplitudes(sizes), _FADED * clock.size)
    shares = [stepper.in_amplitudes(own) / (size or math.inf)]
    shares += [abs(imbalance.source) / (imbalance.terms or math.inf) for imbalance in imbalances]
    return np.hypot(own, max(shares) * sizes * ~stepper.evolving)
