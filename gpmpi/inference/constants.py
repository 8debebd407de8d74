"""The unknown constants' deviations and correlations, and whether the data determine them."""

from contextlib import closing
from typing import Any, NoReturn

import numpy as np

from gpmpi.errors import ConvergenceError
from gpmpi.inference.misfit import before_observing
from gpmpi.progress import QUIET
from gpmpi.solver.forward import make_method
from gpmpi.solver.plan import Plan
from gpmpi.solver.solved import Solved

_SINGULAR = 1e-8  # An eigenvalue of the precision, scaled to a unit diagonal.
_INVOLVED = 0.1  # A constant's part in the eigenvector of such a one.
_VAGUE = 0.1  # A deviation, relative to the constant.
_UNBOUNDED = 1e-6  # In place of the precision of a constant that only the observations hold.
_NARROWED = 2.0  # Observations that lower a variance less than so many times did not see it.


def _refuse(names: list[str]) -> NoReturn:
    raise ConvergenceError(
        f"The data cannot determine {', '.join(names)}: it is not identifiable, since other values "
        "fit as well. Give a prior_std, fix one in [define], or observe something else."
    )


def constants_of(solved: Solved) -> dict[str, Any]:
    """Return their part of the summary. Raises ConvergenceError if their precision is singular."""
    names = list(solved.level.model.problem.parameters)
    precision = solved.outcome.step.precision
    scale = np.sqrt(np.maximum(np.diag(precision), np.finfo(float).tiny))
    strengths, directions = np.linalg.eigh(precision / scale / scale[:, None])
    if names and strengths[0] < _SINGULAR:
        _refuse([names[j] for j in np.flatnonzero(np.abs(directions[:, 0]) > _INVOLVED)])
    covariance = (directions / strengths) @ directions.T
    spread = np.sqrt(np.diag(covariance))
    found = zip(names, solved.state.constants.tolist(), (spread / scale).tolist(), strict=True)
    return {
        "parameters": {name: {"value": value, "std": std} for name, value, std in found},
        "correlation": (covariance / spread / spread[:, None]).tolist(),
    }


def refuse_unseen(solved: Solved, plan: Plan, found: dict[str, Any]) -> None:
    """Refuse a vague constant that is known about as well without the observations. Collective.

    Its value would be the kernel's choice. ``found`` has each one's value and std.
    """
    level = solved.level
    keys = level.model.problem.parameters
    vague = [
        name
        for name, own in keys.items()
        if not own.prior_std
        and found[name]["std"] > _VAGUE * max(abs(found[name]["value"]), abs(own.guess))
    ]
    if not vague:
        return
    with closing(make_method(level, solved.kernels, plan, QUIET)) as method:
        precision = method.step(before_observing(level, solved.state)).precision
    spreads = np.array([each["std"] for each in found.values()])
    relative = precision * spreads * spreads[:, None] + _UNBOUNDED * np.eye(len(spreads))
    narrowing = dict(zip(keys, np.diag(np.linalg.inv(relative)), strict=True))
    unseen = [name for name in vague if narrowing[name] < _NARROWED]
    if unseen:
        _refuse(unseen)
