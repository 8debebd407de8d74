"""Whether the equations that have no time derivative still have a solution. All is collective.

Collocation meets them at the points even if they have none. It then needs a constant source for a floating unknown,
or makes an unknown ever larger with more points. Either shows when one step is taken on several numbers of points.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.language.symbols import jets_in, symbols_in
from gpmpi.model.model import Model
from gpmpi.model.rules import Equation
from gpmpi.parallel.collective import total
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.floating import NEGLIGIBLE, Imbalance, NoSolution, imbalances
from gpmpi.solver.levels import CLOSE_LEVEL, UNSETTLED, make_method
from gpmpi.solver.plan import Plan
from gpmpi.stepping.stage import Stages
from gpmpi.stepping.stepper import State, Stepper
from gpmpi.stepping.timetable import Timetable

_STEP = (
    0.01  # Of the run. A shorter trial leaves layers at the boundary that few points cannot hold.
)
_ACCURACY = 1e-4
_FEWEST = 16  # Points, in the coarsest trial,
_WIDEST = 32  # and at most so many along a side, since the nugget ends the growth on many more.
_AGAIN = (
    4.0  # A quantity that has passed the check is checked again once it has grown so many times.
)
_GROWTH = 4.0  # Of a gain, with four times the points. If a solution exists it hardly grows at all.
_LARGE_GAIN = (
    100.0  # Weak cooling or a near resonance can give one, which then settles on more points.
)
_ENORMOUS_GAIN = 1e6  # More points cannot tell, since the nugget and rounding end the growth.
_DRIFT = 0.02  # Of an equation's terms. Errors of discretisation add up in the state, and can unbalance it so much.


def _constraints(model: Model, equations: Sequence[Equation]) -> list[Equation]:
    """Return the equations that have no time derivative."""
    return [
        each
        for each in equations
        if not any(jet.orders[-1] for jet in jets_in([each.residual], model.unknowns))
    ]


class Trial(NamedTuple):
    """The end of a backward Euler step on some of the points."""

    level: Collocation
    z: Floats

    def size(self, unknown: int) -> float:
        return float(self.level.norms(self.z)[unknown])

    def gain(self, unknown: int) -> float:
        """Return the unknown's size, over what a smooth one would need to answer the rest of the constraints."""
        level = self.level
        labels = [each.label for each in _constraints(level.model, level.model.everything)]
        alone = np.arange(len(level.model.unknowns)) == unknown
        smooth = level.sizes(level.cloud.metric.side / np.pi, 1.0 * alone)
        rest = level.linearise(np.where(smooth > 0, 0.0, self.z))
        needed = np.finfo(float).eps * self.size(unknown)
        for group, index, linear in zip(level.groups, level.indices, rest, strict=True):
            reach = linear.reach(smooth[index])
            drives, reaches = np.sqrt(
                total(level.comm, np.square([linear.residual, reach]).sum(axis=1))
            )
            counted = np.isin(group.rule.labels, labels) & (reaches > 0)
            needed = (drives[counted] / reaches[counted]).max(initial=needed)
        return self.size(unknown) / needed


def _runs_away(trials: Iterator[Trial], unknown: int) -> bool:
    coarse = list(islice(trials, 2))
    if len(coarse) < 2 or not 0 < _GROWTH * coarse[0].size(unknown) < coarse[1].size(unknown):
        return False
    gains = [trial.gain(unknown) for trial in coarse]
    if not gains[1] > max(
        _GROWTH * gains[0], _LARGE_GAIN
    ):  # The fewest points only missed a narrow source.
        return False
    if gains[1] > _ENORMOUS_GAIN:
        return True
    gains += [trial.gain(unknown) for trial in trials]
    return abs(gains[-1] - gains[-2]) > UNSETTLED * gains[-1] or gains[-1] < gains[1] / _GROWTH


class Solvability:
    """Trials cost a few stages, so they are made only at the start, at a switch, or once something has grown."""

    def __init__(self, model: Model, plan: Plan, end: float) -> None:
        assert model.evolution is not None
        self._evolving = model.evolution.evolving
        constraints = _constraints(model, model.equations)
        self._constrained = [
            k
            for k, name in enumerate(model.unknowns)
            if not self._evolving[k]
            and k not in model.floating
            and model.order(constraints, [name]) >= 0
        ]
        self._plan = plan
        self._end = end
        self._step = _STEP * end
        self._passed: dict[str, float] = {}

    def _trials(self, stepper: Stepper, state: State, time: float) -> Iterator[Trial]:
        """Yield a step from the state on ever more points. The cheap ones mostly end the suspicion."""
        level = stepper.level
        count = level.cloud.count
        fewest = max(min(count // 16, _WIDEST**level.model.dimension), _FEWEST)
        fields = stepper.method.fields(state.z)
        close = int(CLOSE_LEVEL * count)
        for points in [*(each for each in (fewest, 4 * fewest) if each < close), close, count]:
            coarse = level.coarsened(points)
            z = None
            method = make_method(coarse, stepper.kernels, self._plan, Progress(rank=-1))
            with closing(method), suppress(ConvergenceError):
                start = coarse.predicted(level.cloud, fields)
                stages = Stages(coarse, method, None, _ACCURACY)
                z = stages.solve(start, time, 1 / self._step, state.values[level.tier < points])
            if z is not None:
                yield Trial(coarse, z)

    def _due(self, unknown: str, size: float) -> bool:
        due = size > _AGAIN * self._passed.get(unknown, -1.0)
        if due:
            self._passed[unknown] = size
        return due

    def _check_balance(
        self, stepper: Stepper, state: State, imbalance: Imbalance, time: float
    ) -> None:
        model = stepper.level.model
        assert model.evolution is not None
        carried = {model.evolution.jet(k, j).symbol for k, j in model.evolution.levels}
        drifts = state.clock.steps > 0 and carried & symbols_in(
            [model.equations[imbalance.row].residual]
        )
        negligible = _DRIFT if drifts else NEGLIGIBLE
        if not self._due(
            imbalance.unknown, abs(imbalance.source) * imbalance.stands([], negligible)
        ):
            return
        coarser: list[Floats] = []
        for trial in self._trials(stepper, state, time):
            imbalance = imbalance._replace(source=float(trial.z[imbalance.column]))
            if coarser and not imbalance.stands(coarser, negligible):
                return
            coarser.append(trial.z[trial.level.layout.size :])
        if len(coarser) > 1:
            raise imbalance.error(model)

    def _check_bounded(self, stepper: Stepper, state: State, unknown: int, time: float) -> None:
        name = stepper.level.model.unknowns[unknown]
        due = self._due(name, stepper.level.norms(state.z)[unknown])
        if due and _runs_away(self._trials(stepper, state, time), unknown):
            raise NoSolution(
                f"The problem has no solution, or is ill-posed, or needs far more points: {name} grows with their "
                "number. Check that the equations without a time derivative are compatible with the initial state "
                "and the boundary conditions."
            )

    def imbalances(self, stepper: Stepper, state: State) -> list[Imbalance]:
        """In their terms an evolving unknown counts by the most that it has varied, so an offset hides nothing."""
        level = stepper.level
        if not level.model.floating:
            return []
        sizes = np.abs(state.z)
        for k in np.flatnonzero(self._evolving):
            sizes[level.layout.index[k][:, 0]] = 0.0
        usual = level.sizes(
            level.cloud.metric.side, state.clock.size * stepper.method.amplitudes * self._evolving
        )
        return imbalances(level, state.z, np.maximum(sizes, usual))

    def check(self, stepper: Stepper, state: State, timetable: Timetable) -> None:
        """Raise NoSolution if the equations have none at the time of ``state``, or soon after and before a switch."""
        if self._evolving.all():
            return
        now = state.clock.time
        if timetable.switches_at(now):
            self._passed.clear()
        time = timetable.leg(now, self._end).clamp(min(now + self._step, self._end))
        for imbalance in self.imbalances(stepper, state):
            self._check_balance(stepper, state, imbalance, time)
        for unknown in self._constrained:
            self._check_bounded(stepper, state, unknown, time)
