"""The ways in which Gauss-Newton can fail."""

from gpmpi.errors import ConvergenceError

REMEDY = "The problem may have no solution; if it has one, give a closer [guess] or more points."


class NewtonFailure(ConvergenceError):
    """Gauss-Newton failed from this start, and might not from another."""


class BadStart(NewtonFailure):
    """The equations cannot be linearised about this state."""


class OutOfReach(ConvergenceError):
    """Gauss-Newton found the solution, but rounding keeps it from the tolerance."""
