"""Two slow but sure ways toward a solution, for when Gauss-Newton fails. All is collective.

Each is a sequence of easier problems, of which every one starts from the last.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.kernels import Functional
from gpmpi.gp.layout import State
from gpmpi.parallel.collective import anywhere, total
from gpmpi.progress import Progress
from gpmpi.solver.failures import NewtonFailure
from gpmpi.solver.globalisers import whole_steps
from gpmpi.solver.level import Level, Tangent
from gpmpi.solver.method import Linearisation
from gpmpi.solver.newton import Amendment, Discretisation, Stride, gauss_newton

_TOLERANCE = 3e-3  # Of each problem on the way, whose solution only starts the next.
_MOST_STEPS = 8  # Of Gauss-Newton, on each. A problem that needs more was too far ahead.
_EASY = 4  # After so few, the next problem can be twice as far ahead.
_MOST_PROBLEMS = 80
_MOST_FAILURES = 12  # Enough to close in on a fold, or to find a first problem that is easy.

_FIRST_SHARE = 0.1
_SHORTEST_SHARE = 2e-3  # Of the way so far. Continuation that can go no further has met a fold.

# Reciprocals of a step in pseudo-time, beside the rate at which the smoothest wave changes.
_FIRST_RATE = 100.0
_STEADY_RATE = 0.05  # Such a step is all but Gauss-Newton's own.


class _Nearby:
    """The stopping rule for a problem that should be close: a step that grows ends the attempt."""

    def accuracy(self, strides: Sequence[Stride], scale: float) -> float:
        return 0.01 * _TOLERANCE * scale

    def remaining(self, strides: Sequence[Stride]) -> Floats | None:
        last = strides[-1]
        if last.size <= _TOLERANCE and (last.number > 1 or last.size == 0):
            return last.change
        if last.number == _MOST_STEPS or (last.number > 2 and last.rate > 1):
            raise NewtonFailure
        return None


def _solved(system: Discretisation, amended: Amendment, start: State) -> tuple[State, int] | None:
    """Return the solution of an amended problem and the steps it took, if it is within reach."""
    try:
        outcome = gauss_newton(replace(system, amended=amended), start, whole_steps, _Nearby())
    except ConvergenceError:
        return None
    return outcome.state, len(outcome.strides)


class Way(NamedTuple):
    """The last ``state`` that continuation reached, and what ``share`` of the way that is."""

    state: State
    share: float


def _less(residuals: list[Floats], share: float) -> Amendment:
    def amended(linearisation: Linearisation) -> Linearisation:
        pairs = zip(linearisation.tangents, residuals, strict=True)
        tangents = [each._replace(residual=each.residual - share * rest) for each, rest in pairs]
        return replace(linearisation, tangents=tangents)

    return amended


def by_continuation(system: Discretisation, start: State, progress: Progress) -> Way:
    """Follow the solutions of F(z) = (1 - s) F(start), as s rises from 0 to 1.

    From a state of rest, that turns up the sources and the boundary values by degrees.
    """
    way = Way(start, 0.0)
    first = system.linearise(start)
    if not first.is_finite(system.level.comm):
        return way
    residuals = [tangent.residual for tangent in first.tangents]
    slope = start * 0.0
    ahead = _FIRST_SHARE
    failures = 0
    for _ in range(_MOST_PROBLEMS):
        if way.share == 1 or ahead < _SHORTEST_SHARE * way.share or failures > _MOST_FAILURES:
            break
        goal = min(way.share + ahead, 1.0)
        ahead = goal - way.share
        found = _solved(system, _less(residuals, 1 - goal), way.state + slope * ahead)
        if found is None:
            failures += 1
            ahead /= 4
            continue
        state, steps = found
        slope = (state - way.state) * (1 / ahead)
        way = Way(state, goal)
        ahead *= 2 if steps <= _EASY else 1
        progress.say(f"  continuation: {100 * goal:.3g} % of the way")
    return way


def _on_a_wave(functional: Functional, level: Level) -> complex:
    """Return what its pure derivatives multiply the smoothest wave by.

    The real part is from diffusion and the imaginary part from transport.
    """
    wavenumbers = np.pi / (level.cloud.metric.side * level.cloud.metric.unit)
    pure = [(orders, c) for orders, c in functional.terms if np.count_nonzero(orders) == 1]
    return sum(c * np.prod((1j * wavenumbers) ** orders) for orders, c in pure)


def _masses(system: Discretisation, state: State, direction: int) -> list[Floats]:
    """Return, in the shape of the Jacobians, a coefficient for each equation's time derivative.

    It belongs to the unknown that the equation diffuses most, and has the sign that makes that
    diffusion stable. Conditions get none, nor do equations without diffusion, such as continuity.
    With a ``direction`` of 1 or -1, transport counts instead, and runs along the axes or against.
    """
    level = system.level
    masses = []
    for group, tangent in zip(level.groups, level.tangents(state), strict=True):
        variables = group.rule.variables
        owner = np.eye(len(level.model.unknowns))[[variable.unknown for variable in variables]]
        factors = np.array([_on_a_wave(variable.functional, level) for variable in variables])
        terms = tangent.jacobian * (factors.imag if direction else factors.real)
        rates = np.abs(terms) @ owner
        signs = np.sign(total(level.comm, terms.sum(axis=0) @ owner)) * (direction or 1)
        strengths = total(level.comm, rates.sum(axis=0)) * system.method.amplitudes
        mass = np.zeros(tangent.jacobian.shape)
        for row in range(group.rule.conditions, len(strengths)):
            unknown = strengths[row].argmax()
            twin = variables[total(level.comm, np.abs(terms[:, row]).sum(axis=0)).argmax()].twin
            value = (owner[:, unknown] * [each.twin == twin for each in variables]).argmax()
            mass[:, row, value] = signs[row, unknown] * rates[:, row, unknown]
        masses.append(mass)
    return masses


def _with_inertia(level: Level, masses: list[Floats], rate: float, past: State) -> Amendment:
    def amended(linearisation: Linearisation) -> Linearisation:
        moved = (linearisation.state - past).entries
        tangents = []
        for tangent, mass, index in zip(linearisation.tangents, masses, level.indices, strict=True):
            residual = tangent._replace(jacobian=rate * mass).applied(moved[index])
            tangents.append(Tangent(residual, tangent.jacobian + rate * mass, tangent.on_constants))
        return replace(linearisation, tangents=tangents)

    return amended


def _evolved(
    system: Discretisation, state: State, direction: int, progress: Progress
) -> State | None:
    level = system.level
    rate = _FIRST_RATE
    failures = 0
    for _ in range(_MOST_PROBLEMS):
        if rate < _STEADY_RATE:
            return state
        masses = _masses(system, state, direction)
        if failures > _MOST_FAILURES or not anywhere(
            level.comm, any(mass.any() for mass in masses)
        ):
            break
        found = _solved(system, _with_inertia(level, masses, rate, state), state)
        if found is None:
            failures += 1
            rate *= 4
            continue
        state, steps = found
        progress.say(f"  pseudo-time: a step of {1 / rate:.2g}")
        rate /= 2 if steps <= _EASY else 1
    return None


def by_pseudo_time(system: Discretisation, start: State, progress: Progress) -> State | None:
    """Let the state evolve by backward Euler steps that grow until it is steady, if it ever is.

    First-order equations do not say which way time runs, so both are tried.
    """
    model = system.level.model
    for direction in (0,) if model.order(model.equations) > 1 else (1, -1):
        steady = _evolved(system, start, direction, progress)
        if steady is not None:
            return steady
    return None
