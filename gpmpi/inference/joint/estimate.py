"""The most probable unknowns given the data: Gauss-Newton with readings. All is collective."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.layout import State
from gpmpi.inference.joint.misfit import Misfit
from gpmpi.parallel.collective import total
from gpmpi.progress import Progress
from gpmpi.solver.failures import NewtonFailure
from gpmpi.solver.globalisers import halved
from gpmpi.solver.level import Level
from gpmpi.solver.method import Linearisation, Method, Step
from gpmpi.solver.newton import Amendment, Discretisation, Outcome, Stride, gauss_newton
from gpmpi.solver.stopping import NO_LONGER_SHRINKING

_NOISE = 2e-3  # Steps below this that stop shrinking are rounding, and small beside the error bars,
_PATIENCE = 4  # once so many in a row have been no shorter than earlier ones.
_STUCK = 20  # Steps, of which none was clearly shorter than all before them.
_FAINTEST = 1e-2  # Of its amplitude: the least that counts as an unknown's size.
_MORE_STEPS = 4  # Times solver.max_steps, since noisy data leave only linear convergence.
_MEMORY = 6  # Earlier steps that are mixed in.
_MIXED_BELOW = 0.3  # Of the solution. Larger steps say little of the slopes near the end.
_REPEATED = 1e-8  # Of the steps' Gram matrix: weaker directions in it only repeat others.
# A table's noise, in units of its misfit, in each step from a cold start. The first all but
# ignores the data, and so makes the equations hold. Without the others, a permeability that varies
# a hundredfold takes nine times the steps.
_SLACKS = (1e3, 0.3, 0.1, 0.03)


def _sizes(stride: Stride, amplitudes: Floats) -> Floats:
    return np.maximum(stride.variation, _FAINTEST * amplitudes)


def _largest_change(stride: Stride, amplitudes: Floats) -> float:
    return float(np.max(stride.change / _sizes(stride, amplitudes)))


def _limited(system: Discretisation, state: State, change: State, cautious: bool) -> float:
    """Return the share of a change that moves no field by more than its amplitude.

    If ``cautious``, it also takes no constant to less than half, or to more than twice, its value.
    """
    if system.level.is_linear:
        return 1.0
    excess = list(system.level.norms(change) / system.method.amplitudes)
    if cautious:
        shares = change.constants / np.where(state.constants, state.constants, np.inf)
        excess += list(np.maximum(-2 * shares, shares))
    return 1 / max(1.0, *excess)


class _Anderson:
    """A globaliser that mixes each step with the last few, since noisy data make them overshoot."""

    def __init__(self) -> None:
        self._history: deque[tuple[State, State]] = deque(maxlen=_MEMORY + 1)

    def _mixed(self, level: Level, sizes: Floats) -> State:
        *earlier, (state, change) = self._history
        if not earlier:
            return change
        differences = [(state - then, change - its_change) for then, its_change in earlier]
        changes = [*(difference for _, difference in differences), change]
        seen = np.array([(each.values / sizes).ravel() for each in changes])
        gram = total(level.comm, seen @ seen.T)
        shares = np.linalg.pinv(gram[:-1, :-1], _REPEATED, hermitian=True) @ gram[:-1, -1]
        for share, (moved, changed) in zip(shares, differences, strict=True):
            change -= (moved + changed) * share
        return change

    def __call__(
        self, system: Discretisation, about: Linearisation, step: Step, stride: Stride
    ) -> tuple[Linearisation, float]:
        amplitudes = system.method.amplitudes
        change = step.change
        if _largest_change(stride, amplitudes) > _MIXED_BELOW:
            self._history.clear()
        else:
            self._history.append((about.state, change))
            change = self._mixed(system.level, _sizes(stride, amplitudes))
        share = _limited(system, about.state, change, cautious=False)
        linearisation, damping = halved(system, about, change * share)
        return linearisation, share * damping


@dataclass(frozen=True)
class _Settled:
    """Stop at a step below ``tolerance`` times each unknown's size, or below ``enough``."""

    tolerance: float
    enough: Floats | float
    amplitudes: Floats
    fewest_steps: int
    most_steps: int

    def accuracy(self, strides: Sequence[Stride], scale: float) -> float:
        return 0.0

    def remaining(self, strides: Sequence[Stride]) -> Floats | None:
        last = strides[-1]
        changes = [_largest_change(stride, self.amplitudes) for stride in strides]
        shortest = min(changes[:-_PATIENCE], default=np.inf)
        noisy = NO_LONGER_SHRINKING * shortest < changes[-1] < _NOISE
        bounds = np.maximum(self.tolerance * _sizes(last, self.amplitudes), self.enough)
        if last.number >= self.fewest_steps and (noisy or (last.change < bounds).all()):
            return last.change
        is_stuck = NO_LONGER_SHRINKING * min(changes[:-_STUCK], default=np.inf) < min(
            changes[-_STUCK:]
        )
        if is_stuck or last.number == self.most_steps:
            raise NewtonFailure(
                f"it stopped improving after {last.number} steps, the last of which changed the "
                f"solution by {changes[-1]:.1e} of its size"
            )
        return None


def _warmed(system: Discretisation, misfit: Misfit, state: State) -> State:
    """Let the data in by degrees, with one step for each slack."""
    for slack in _SLACKS:
        ignores_data = slack > 1
        softened = replace(system, amended=misfit.amendment(slack, held=ignores_data))
        about = softened.linearise(state)
        if not about.is_finite(system.level.comm):
            raise NewtonFailure("the model is not finite at its start")
        change = system.method.step(about).change
        share = 1.0 if ignores_data else _limited(system, state, change, cautious=True)
        state = halved(softened, about, change * share)[0].state
    return state


def most_probable(
    level: Level,
    method: Method,
    misfit: Misfit,
    start: State,
    progress: Progress,
    tolerance: float,
    enough: Floats | float = 0.0,
    cold: bool = False,
    balance: Amendment | None = None,
) -> Outcome:
    """Return the maximum of the posterior, from a start that is close to it unless ``cold``.

    It stops at a step below ``tolerance`` times each unknown's size, or below its RMS change
    ``enough``. Raises ConvergenceError if there is none.
    """
    observed = misfit.amendment()
    balanced = balance or (lambda linearisation: linearisation)
    system = Discretisation(level, method, lambda linearisation: balanced(observed(linearisation)))
    # The constants' precision means nothing until the equations hold, which takes a step.
    fewest_steps = 2 if len(start.constants) and not cold else 1
    most_steps = _MORE_STEPS * level.model.problem.solver.max_steps
    rule = _Settled(tolerance, enough, method.amplitudes, fewest_steps, most_steps)
    try:
        start = _warmed(system, misfit, start) if cold else start
        return gauss_newton(system, start, _Anderson(), rule, progress)
    except NewtonFailure as failure:
        raise ConvergenceError(
            f"Gauss-Newton did not converge on the inverse problem: {str(failure).rstrip('.')}. "
            "The model may not explain the data, or they may leave too much open. Check the model "
            "and the noise, give closer guesses, or give more conditions."
        ) from failure
