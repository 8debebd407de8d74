"""Whether the observations of a joint fit see its constants. Collective."""

from contextlib import closing

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.inference.diagnostics import refuse_constants
from gpmpi.inference.joint.calibrate import Estimate
from gpmpi.inference.joint.misfit import before_observing
from gpmpi.solver.plan import Plan

_VAGUE = 0.1  # A deviation, relative to the constant.
_UNBOUNDED = 1e-6  # In place of the precision of a constant that only the observations hold.
_NARROWED = 2.0  # Observations that lower a variance less than so many times did not see it.


def refuse_unseen(best: Estimate, plan: Plan, spreads: Floats) -> None:
    """Refuse a constant, vague by its deviation, that is known about as well without observations.

    Its value would be the kernel's choice.
    """
    level = best.level
    keys = level.model.problem.parameters
    found = zip(keys.items(), best.state.constants, spreads, strict=True)
    vague = [
        name
        for (name, own), value, spread in found
        if not own.prior_std and spread > _VAGUE * max(abs(value), abs(own.guess))
    ]
    if not vague:
        return
    with closing(best.priors.method(level, plan)) as method:
        precision = method.step(before_observing(level, best.state)).precision
    relative = precision * spreads * spreads[:, None] + _UNBOUNDED * np.eye(len(spreads))
    narrowing = dict(zip(keys, np.diag(np.linalg.inv(relative)), strict=True))
    unseen = [name for name in vague if narrowing[name] < _NARROWED]
    if unseen:
        refuse_constants(unseen)
