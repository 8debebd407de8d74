"""How good a solution and its outputs are, and what to say if that is not enough. Collective."""

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.refinement.cycles import Reached
from gpmpi.refinement.goal import WORST_ACCEPTED, Goal, shares_of_the_rise
from gpmpi.results.outputs import Output, measured
from gpmpi.results.snapshot import Comparison, Snapshot
from gpmpi.solver.forward import Climb

_FOR_AN_OUTPUT = 2.0  # One number's error falls less surely than an RMS does.
_MOST_SHARE = 4.0  # Of a difference, which may be nothing but rounding.
_ZERO = 3.0  # Errors.
_OUTPUT_ALLOWANCE = 10.0  # Times the tolerance. Outputs take derivatives, and cancel.


def shortfall(reached: Reached, error: Floats, goal: Goal) -> str | None:
    """Return the message for a solution with this whole ``error``, if it fails the goal."""
    fine = reached.climbed.fine
    level = fine.level
    if goal.is_asked:
        shares = fine.shares(error)
        bound = goal.tolerance
        opening = f"The tolerance of {bound:g} was not met"
    elif goal.placed and not goal.count:
        shares = shares_of_the_rise(fine, error)
        bound = WORST_ACCEPTED
        opening = "The solution does not settle under refinement"
    else:
        return None
    if shares.max() <= bound:
        return None

    name = level.model.unknowns[int(shares.argmax())]
    where = ""
    if reached.trouble is not None:
        where = f" It is least resolved near {level.model.region.describe(reached.trouble)}."
    if reached.is_stuck:
        remedy = "More points stopped helping"
        if shares.max() <= WORST_ACCEPTED:
            remedy += ", as rounding or a strong singularity makes them do. Raise points.tolerance."
        else:
            remedy += ". Check the data and the conditions there: there may be no solution."
    elif goal.is_asked:
        remedy = "Raise points.tolerance, or allow more points with points.max."
    else:
        remedy = (
            "Allow more points with points.max. If the error then stays, check the data and the "
            "conditions there: there may be no solution."
        )
    return (
        f"{opening}: on {level.cloud.count:,} points the estimated error of {name} is "
        f"{shares.max():.1e} of its variation.{where} {remedy}"
    )


def comparisons(climbed: Climb) -> list[Comparison]:
    """Return the coarser solutions, each with the share of its difference that is the error.

    An output may agree with the last by chance, so the one before it counts too.
    """
    fine, coarser, error = climbed
    if error is None or fine.moved is None:
        return []
    whole = climbed.share
    found = []
    apart = 0.0
    for each, finer in zip(coarser[::-1], [fine, *coarser[:0:-1]], strict=False):
        if finer.moved is None:
            break
        apart = max(apart, fine.shares(finer.moved).max(), np.finfo(float).tiny)
        share = min(_FOR_AN_OUTPUT * whole / apart, _MOST_SHARE)
        found.append(Comparison(Snapshot(each.level.cloud, each.fields), float(share)))
    return found


def outputs_of(climbed: Climb) -> dict[str, Output]:
    """Return those of [outputs], or none if there is no solution to compare with."""
    fine = climbed.fine
    model = fine.level.model
    coarser = comparisons(climbed)
    if not model.outputs or not coarser:
        return {}
    snapshot = Snapshot(fine.level.cloud, fine.fields)
    return measured(model, snapshot, coarser, None, {"parameters": {}}, model.outputs)


def outputs_share(outputs: dict[str, Output]) -> float:
    """Return the worst error of an output, scaled to be held to the same tolerance as the RMS."""
    if not outputs:
        return 0.0
    values, errors = (
        np.array([np.abs(figure).max() for figure in figures])
        for figures in zip(*outputs.values(), strict=True)
    )
    # One that is within its error of zero, as by symmetry, has no relative accuracy to gain.
    telling = values > _ZERO * errors
    return float((errors[telling] / values[telling]).max(initial=0.0)) / _OUTPUT_ALLOWANCE
