"""What a joint fit assumes, and what it starts by assuming. All is collective."""

from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.inference.joint.misfit import Misfit
from gpmpi.inference.joint.trends import Trend, Trended
from gpmpi.model.sought import coupled_to
from gpmpi.progress import QUIET, Progress
from gpmpi.solver.amplitudes import foreseen_sizes, with_amplitudes
from gpmpi.solver.forward import make_method
from gpmpi.solver.level import Level
from gpmpi.solver.method import Method
from gpmpi.solver.plan import Plan

_OF_AN_OFFSET = 0.01  # The least size of a field, beside its mean.


@dataclass(frozen=True)
class Priors:
    """The ``kernels``, a factor on each table's ``noise``, and any ``trend``."""

    kernels: list[Kernel]
    noise: Floats
    trend: Trend | None = None

    def method(self, level: Level, plan: Plan, progress: Progress = QUIET) -> Method:
        method = make_method(level, self.kernels, plan, progress)
        return method if self.trend is None else Trended(level, method, self.trend)

    def misfit(self, level: Level, plan: Plan, most: float = np.inf) -> Misfit:
        return Misfit(level, self.kernels, plan.reach, self.noise, most)


def without_trends(level: Level, plan: Plan, state: State) -> Priors:
    """Size an unknown by direct observations of it and by a state, or else as 1."""
    model = level.model
    readings = [model.readings_of(name) for name in model.unknowns]
    sizes = [np.sqrt(np.mean(each**2)) if each.size else 0.0 for each in readings]
    kernels = with_amplitudes(plan, np.maximum(sizes, level.norms(state)))
    return Priors(kernels, np.ones(len(model.observations)))


def with_trends(level: Level, plan: Plan, start: State) -> tuple[Priors, State]:
    """Return priors that are centred on [guess] or on direct observations, and a start there.

    An unknown's size is that of those, or else that at which it rivals others in an equation. One
    whose amplitude is given has no trend.
    """
    model = level.model
    offsets = np.zeros(len(model.unknowns))
    sizes = level.variation(start)
    norms = level.norms(start)
    for k, name in enumerate(model.unknowns):
        readings = model.readings_of(name)
        couplings = coupled_to(name, model.expressions) & {*model.unknowns}
        if readings.size:
            sizes[k] = max(readings.std(), _OF_AN_OFFSET * abs(readings.mean()))
            is_free = name not in model.guess and not plan.keys[k].given("amplitude")
            offsets[k] = readings.mean() * is_free
        elif name in model.sought:
            sizes[k] = 1.0 if name in couplings else norms[k]
    start = start.shifted(offsets * (norms == 0))
    sizes = foreseen_sizes(level, start, sizes)
    kernels = with_amplitudes(plan, sizes)
    has_one = [not keys.given("amplitude") for keys in plan.keys]
    trend = Trend(offsets, np.array([kernel.amplitude for kernel in kernels]) * has_one)
    return Priors(kernels, np.ones(len(model.observations)), trend), start
