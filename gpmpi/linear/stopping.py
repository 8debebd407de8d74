"""When a Krylov solve may stop. The user's options can ask more of it, and never less."""

import math
from typing import Any, NamedTuple

from gpmpi.parallel.matrices import PETSc, temporary

_Reason = PETSc.KSP.ConvergedReason


class Tolerances(NamedTuple):
    """As PETSc's rtol and atol: a residual is small enough if it meets either."""

    relative: float
    absolute: float

    def bound(self, first: float) -> float:
        return max(self.relative * first, self.absolute)


def _bound(first: float, needed: Tolerances, asked: Tolerances) -> float:
    """Return the largest residual that satisfies both. Tolerances of zero ask nothing."""
    if not any(asked):
        return needed.bound(first)
    return min(needed.bound(first), asked.bound(first))


class StoppingTest:
    """A KSP convergence test for both sets of tolerances. It replaces any from the options."""

    def __init__(self, needed: Tolerances, asked: Tolerances) -> None:
        self._needed = needed
        self._asked = asked
        self._first = 0.0
        self.overruled = False  # Whether the solve went on after it had met the user's tolerances.

    def __call__(self, ksp: Any, iteration: int, norm: float) -> int:
        if ksp.getNormType() == PETSc.KSP.NormType.NONE:
            return _Reason.CONVERGED_ITS if iteration >= ksp.max_it else _Reason.ITERATING
        if iteration == 0:
            self._first = norm
        if not math.isfinite(norm):
            return _Reason.DIVERGED_NANORINF
        if norm <= _bound(self._first, self._needed, self._asked):
            return _Reason.CONVERGED_RTOL
        if norm <= self._asked.bound(self._first):
            self.overruled = True
        if norm > ksp.divtol * self._first:
            return _Reason.DIVERGED_DTOL
        return _Reason.ITERATING


def has_converged(
    ksp: Any, right: Any, solution: Any, needed: Tolerances, asked: Tolerances
) -> bool:
    """Say whether the last solve met the tolerances. Collective.

    Some methods, such as preonly, report success without a look at the residual, so it is
    measured for them.
    """
    reason = ksp.getConvergedReason()
    if reason < 0:
        return False
    if reason in (
        _Reason.CONVERGED_RTOL,
        _Reason.CONVERGED_ATOL,
        _Reason.CONVERGED_HAPPY_BREAKDOWN,
    ):
        return True
    with temporary(right.duplicate(), right.duplicate()) as (residual, preconditioned):
        ksp.getPC().apply(right, preconditioned)
        first = preconditioned.norm()
        ksp.getOperators()[0].mult(solution, residual)
        residual.aypx(-1.0, right)
        ksp.getPC().apply(residual, preconditioned)
        return bool(preconditioned.norm() <= _bound(first, needed, asked))
