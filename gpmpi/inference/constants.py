"""The unknown constants' deviations and correlations, and whether the data determine them. All is collective."""

from typing import Any, NoReturn

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Kernel
from gpmpi.inference.estimate import linearised
from gpmpi.inference.misfit import prior_rows
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.plan import Plan

_VAGUE = 0.1  # A deviation, relative to the constant.


def _refuse(names: list[str]) -> NoReturn:
    raise ConvergenceError(
        f"The data cannot determine {', '.join(names)}: it is not identifiable, since other values fit as well. "
        "Give a prior_std, fix one in [define], or observe something else."
    )


def constants_of(level: Collocation, z: Floats, precision: Floats) -> dict[str, Any]:
    """Return their part of the summary."""
    names, scale = (
        list(level.model.problem.parameters),
        np.sqrt(np.maximum(np.diag(precision), 1e-300)),
    )
    strengths, directions = np.linalg.eigh(precision / scale / scale[:, None])
    if len(names) and strengths[0] < 1e-8:
        _refuse(
            [name for name, part in zip(names, directions[:, 0], strict=True) if abs(part) > 0.1]
        )
    covariance = (directions / strengths) @ directions.T
    spread = np.sqrt(np.diag(covariance))
    found = zip(names, z[level.layout.size :].tolist(), (spread / scale).tolist(), strict=True)
    return {
        "parameters": {name: {"value": value, "std": std} for name, value, std in found},
        "correlation": (covariance / spread / spread[:, None]).tolist(),
    }


def refuse_unseen(
    level: Collocation, kernels: list[Kernel], plan: Plan, z: Floats, found: dict[str, Any]
) -> None:
    """Refuse a vague constant that is known about as well without the observations: its value is the kernel's."""
    keys = level.model.problem.parameters
    sizes = {
        name: max(abs(found[name]["value"]), abs(own.guess))
        for name, own in keys.items()
        if not own.prior_std
    }
    if not (vague := [name for name, size in sizes.items() if found[name]["std"] > _VAGUE * size]):
        return
    with linearised(level, kernels, plan, z) as (posterior, linears, reduced):
        precision = posterior.fit(z, linears, reduced, prior_rows(level, z)).precision
    spreads = np.array([each["std"] for each in found.values()])
    before = np.diag(
        np.linalg.inv(precision * spreads * spreads[:, None] + 1e-6 * np.eye(len(spreads)))
    )
    if unseen := [
        name for name, variance in zip(keys, before, strict=True) if name in vague and variance < 2
    ]:
        _refuse(unseen)
