"""Whether the equations that have no time derivative still have a solution. All is collective.

Collocation meets them at the points even if they have none. It then needs a constant source for a
floating unknown, or makes an unknown ever larger with more points. Either shows when one step is
taken on several numbers of points.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError
from gpmpi.gp.layout import State
from gpmpi.language.symbols import symbols_in
from gpmpi.model.model import Model
from gpmpi.parallel.collective import total
from gpmpi.progress import QUIET
from gpmpi.solver.floating import NEGLIGIBLE, Imbalance, NoSolution, imbalances
from gpmpi.solver.forward import CLOSE_LEVEL, UNSETTLED
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.sparse import SparseMethod
from gpmpi.stepping.moment import Moment
from gpmpi.stepping.sizes import Sizes, constraints, determined
from gpmpi.stepping.stage import Effort, Stages
from gpmpi.stepping.stepper import Stepper
from gpmpi.stepping.timetable import Timetable

_STEP = 0.01  # Of the run. A shorter trial leaves boundary layers that few points cannot hold.
_ACCURACY = 1e-4  # As NEGLIGIBLE.
_FAINT = 1e-6  # Of an amplitude: the size of an unknown that is still zero.
_FEWEST = 16  # Points, in the coarsest trial,
_WIDEST = 32  # and at most so many along a side, since the nugget ends the growth on many more.
_MORE = 4  # The second trial has so many times the points of the first.
_AGAIN = 4.0  # A quantity that has passed is checked again once it has grown so many times.
_GROWTH = 4.0  # Of a gain, from the first trial to the second. With a solution it hardly grows.
_LARGE_GAIN = 100.0  # Weak cooling or a near resonance can give one, which then settles.
_ENORMOUS_GAIN = 1e6  # More points cannot tell, since the nugget and rounding end the growth.
_BUILT_UP = 0.02  # Of an equation's terms: how far errors that add up in time can unbalance it.


class Trial(NamedTuple):
    """The end of a backward Euler step on some of the points, and that step's ``level``."""

    level: Level
    state: State

    def size(self, unknown: int) -> float:
        return float(self.level.norms(self.state)[unknown])

    def gain(self, unknown: int) -> float:
        """Return the unknown's size, over what a smooth one would need to meet the constraints."""
        level = self.level
        labels = [each.label for each in constraints(level.model, level.model.everything)]
        smooth = level.smooth_sizes(np.eye(len(level.model.unknowns))[unknown])
        without = level.state(np.where(smooth > 0, 0.0, self.state.entries), self.state.constants)
        needed = np.finfo(float).eps * self.size(unknown)
        tangents = level.tangents(without)
        for group, index, tangent in zip(level.groups, level.indices, tangents, strict=True):
            squares = np.square([tangent.residual, tangent.reach(smooth[index])]).sum(axis=1)
            drives, reaches = np.sqrt(total(level.comm, squares))
            counted = np.isin(group.rule.labels, labels) & (reaches > 0)
            needed = (drives[counted] / reaches[counted]).max(initial=needed)
        return self.size(unknown) / needed


def _runs_away(trials: Iterator[Trial], unknown: int) -> bool:
    coarse = list(islice(trials, 2))
    if len(coarse) < 2 or not 0 < _GROWTH * coarse[0].size(unknown) < coarse[1].size(unknown):
        return False
    gains = [trial.gain(unknown) for trial in coarse]
    if not gains[1] > max(_GROWTH * gains[0], _LARGE_GAIN):
        return False  # The fewest points only missed a narrow source.
    if gains[1] > _ENORMOUS_GAIN:
        return True
    gains += [trial.gain(unknown) for trial in trials]
    return abs(gains[-1] - gains[-2]) > UNSETTLED * gains[-1] or gains[-1] < gains[1] / _GROWTH


class Solvability:
    """Trials cost a few stages, so they are made at the start, at a switch, and after growth."""

    def __init__(self, model: Model, plan: Plan, end: float) -> None:
        assert model.evolution is not None
        self._evolving = model.evolution.evolving
        self._constrained = [
            k
            for k in np.flatnonzero(determined(model) & ~self._evolving).tolist()
            if k not in model.floating
        ]
        self._plan = plan
        self._end = end
        self._step = _STEP * end
        self._passed: dict[str, float] = {}

    def _trials(self, stepper: Stepper, moment: Moment, time: float) -> Iterator[Trial]:
        """Yield a step on ever more points. The cheap ones mostly end the suspicion."""
        level = stepper.level
        count = level.cloud.count
        fewest = max(min(count // _MORE**2, _WIDEST**level.model.dimension), _FEWEST)
        close = int(CLOSE_LEVEL * count)
        cheap = [points for points in (fewest, _MORE * fewest) if points < close]
        fields = stepper.method.fields(moment.state)
        for points in [*cheap, close, count]:
            coarse = level.coarsened(points)
            stage = (time, 1 / self._step, moment.values[level.grading.tier < points])
            method = SparseMethod(coarse, stepper.kernels, self._plan, QUIET)
            state = None
            with closing(method), suppress(ConvergenceError):
                start = coarse.predicted(level.cloud, fields)
                stages = Stages(coarse, method, None, Effort())
                stages.aim_at(_ACCURACY, coarse.norms(start) + _FAINT * method.amplitudes)
                state = stages.solve(start, *stage)
            if state is not None:
                yield Trial(coarse.at_stage(*stage), state)

    def _due(self, unknown: str, size: float) -> bool:
        due = size > _AGAIN * self._passed.get(unknown, -1.0)
        if due:
            self._passed[unknown] = size
        return due

    def _check_balance(
        self, stepper: Stepper, moment: Moment, imbalance: Imbalance, time: float
    ) -> None:
        model = stepper.level.model
        assert model.evolution is not None
        carried = {model.evolution.jet(k, j).symbol for k, j in model.evolution.levels}
        reads_carried = carried & symbols_in([model.equations[imbalance.row].residual])
        negligible = _BUILT_UP if moment.clock.steps and reads_carried else NEGLIGIBLE
        size = abs(imbalance.source) if imbalance.stands([], negligible) else 0.0
        if not self._due(imbalance.unknown, size):
            return
        coarser: list[Floats] = []
        for trial in self._trials(stepper, moment, time):
            imbalance = imbalance._replace(source=float(trial.state.constants[imbalance.column]))
            if coarser and not imbalance.stands(coarser, negligible):
                return
            coarser.append(trial.state.constants)
        if len(coarser) > 1:
            raise imbalance.error(model)

    def _check_bounded(self, stepper: Stepper, moment: Moment, unknown: int, time: float) -> None:
        name = stepper.level.model.unknowns[unknown]
        due = self._due(name, stepper.level.norms(moment.state)[unknown])
        if due and _runs_away(self._trials(stepper, moment, time), unknown):
            raise NoSolution(
                f"The problem has no solution, or is ill-posed, or needs far more points: {name} "
                "grows with their number. Check that the equations without a time derivative are "
                "compatible with the initial state and the boundary conditions."
            )

    def imbalances(self, stepper: Stepper, moment: Moment, reached: Sizes) -> list[Imbalance]:
        """Return those of the floating unknowns.

        In their terms an evolving unknown counts by the most that it has varied, so that an offset
        hides nothing.
        """
        if not stepper.level.model.floating:
            return []
        clock = moment.clock
        level = stepper.level.at_stage(clock.time, 1 / self._step, moment.values)
        sizes = np.abs(moment.state.entries)
        sizes[level.layout.value_index[level.layout.support & self._evolving]] = 0.0
        amplitudes = reached.whole * stepper.method.amplitudes * self._evolving
        usual = level.sizes(level.cloud.metric.side, amplitudes)
        return imbalances(level, moment.state, np.maximum(sizes, usual))

    def check(self, stepper: Stepper, moment: Moment, sizes: Sizes, timetable: Timetable) -> None:
        """Raise NoSolution if the equations have none now, or soon after and before a switch."""
        if self._evolving.all():
            return
        now = moment.clock.time
        if timetable.switches_at(now):
            self._passed.clear()
        time = timetable.leg(now, self._end).clamp(min(now + self._step, self._end))
        for imbalance in self.imbalances(stepper, moment, sizes):
            self._check_balance(stepper, moment, imbalance, time)
        for unknown in self._constrained:
            self._check_bounded(stepper, moment, unknown, time)
