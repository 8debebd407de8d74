"""Making a run's sets of points, and putting moments on them. All is collective."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sampling import sample
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.sparsity import local_spacing
from gpmpi.model.floating import floating_unknowns
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm
from gpmpi.progress import Progress
from gpmpi.refinement.corners import Tips
from gpmpi.refinement.placement import Placed
from gpmpi.results.snapshot import Snapshot
from gpmpi.solver.amplitudes import balanced
from gpmpi.solver.conservation import Conservation
from gpmpi.solver.discretise import first_points, ordered
from gpmpi.solver.level import Level
from gpmpi.solver.newton import Discretisation
from gpmpi.solver.plan import Plan, highest_order
from gpmpi.solver.sparse import SparseMethod
from gpmpi.stepping.following import WIDENING
from gpmpi.stepping.initial import has_seams, initial_values, with_true_means
from gpmpi.stepping.means import Means
from gpmpi.stepping.moment import Clock, Moment
from gpmpi.stepping.rates import wave_ratios
from gpmpi.stepping.stage import Effort, Stages
from gpmpi.stepping.track import Track
from gpmpi.stepping.transfer import carried, restored, stored_arrays, value_fields
from gpmpi.timing import phase

# Each of these is ν, less the order of the unknown's derivatives.
_AMONG_GRADED = 2.5
_ON_A_STRING = 1.5  # With more, a mode beside a fixed end grows, and the filter does not see it.
_AT_A_FRONT = 0.5
_BLUR = 1.0  # Spacings, at a front.
_ROUGHEST = 2.5
_WIDER = 1.45  # Times the spacing: that of a companion, if the points may not resolve the solution.
_FEWEST_A_SIDE = 4  # Points of a companion, unless the run has fewer.


def as_laid(level: Level) -> Placed:
    """Return a level whose points do not move."""
    no_tips = Tips(np.empty((0, level.model.dimension)), np.empty(0))
    return Placed(level, level.spacing, no_tips)


class Outfit:
    """All that the tracks of a run share. It starts from these ``samples``, which are ``even``."""

    def __init__(
        self, comm: Comm, model: Model, plan: Plan, samples: Samples, progress: Progress
    ) -> None:
        self.model = model
        self.plan = plan
        self.even = ordered(comm, model, plan, samples)
        self.effort = Effort()
        self.kernels = plan.kernels
        self._progress = progress
        self._conservation = Conservation.of(model, plan)
        unread = floating_unknowns(model.equations, model.unknowns, model.dimension)
        self._has_free_means = bool(set(model.floating) - set(unread))
        assert model.evolution is not None
        self._has_waves = max(model.evolution.orders) > 1
        self._has_seams = has_seams(model)

    def balance_amplitudes(self, level: Level) -> None:
        """Give the kernels the sizes that the initial state and the equations suggest."""
        assert self.model.problem.time is not None
        if len(self.kernels) == 1:
            return
        end = self.model.problem.time.end
        moment = self.initial(self.track(as_laid(level)), Clock(0.0, 0.0))
        stage = level.at_stage(0.0, 1 / end, moment.values)
        kernels = balanced(stage, self.plan, moment.state, solved=False)
        amplitudes = np.array([kernel.amplitude for kernel in kernels])
        ratios = wave_ratios(level, amplitudes, moment, end)
        self._has_waves |= bool(ratios.any())
        # Unless they drive each other alike, the priors favour one of them and the wave grows.
        amplitudes *= ratios.max(axis=1).clip(1.0)
        for components in self.model.vectors:
            amplitudes[components] = amplitudes[components].max()
        self.kernels = [
            replace(kernel, amplitude=keys.given("amplitude") or amplitude)
            for kernel, keys, amplitude in zip(
                kernels, self.plan.keys, amplitudes.tolist(), strict=True
            )
        ]

    def _kernels(self, level: Level, is_rough: bool) -> list[Kernel]:
        """A high order overshoots at a front, and has growing modes among graded points."""
        smoothness = np.inf
        if is_rough:
            smoothness = _AT_A_FRONT
        elif level.is_refined:
            is_a_string = self._has_waves and self.model.dimension == 1
            smoothness = _ON_A_STRING if is_a_string else _AMONG_GRADED
        kernels = []
        for name, kernel, keys in zip(
            self.model.unknowns, self.kernels, self.plan.keys, strict=True
        ):
            nu = max(highest_order(self.model, name) + smoothness, _ROUGHEST)
            kernels.append(kernel if keys.nu else replace(kernel, nu=min(nu, kernel.nu)))
        return kernels

    def track(self, placed: Placed, is_rough: bool = False, counts: bool = True) -> Track:
        """Return one on these points. The run's effort ``counts`` its steps, unless told."""
        effort = self.effort if counts else Effort()
        plan = self.plan
        if placed.level.is_refined:
            # A coarse column that read a derivative among fine points would magnify what is rough.
            plan = replace(plan, pattern=replace(plan.pattern, values_first=True))

        stages = partial(self._stages, effort=effort)
        return Track(placed, self._kernels(placed.level, is_rough), plan, is_rough, stages)

    def _stages(self, track: Track, effort: Effort) -> Stages:
        level = replace(track.level, blur=_BLUR) if track.is_rough else track.level
        method = SparseMethod(level, track.kernels, track.plan, self._progress)
        balance = None
        if self._conservation is not None:
            system = Discretisation(level, method)
            balance = self._conservation.foreseen(system, track.plan, track.is_rough)
        centred = track.centred if self._has_free_means else None
        return Stages(level, method, self.plan.settings.steps, effort, balance, centred)

    def fewer_even(self) -> Placed:
        """Return a companion's points, which lie as the even ones do."""
        model = self.model
        dimension = model.dimension
        count = self.even.cloud.count
        is_resolved = model.follows and not model.problem.points.count
        thinning = (WIDENING if is_resolved else _WIDER) ** -min(dimension, 3)
        fewer = max(round(thinning * count), min(_FEWEST_A_SIDE**dimension, count))
        if model.region.is_cloud:
            return as_laid(self.even.coarsened(fewer))
        keys = first_points(model).scaled(fewer, dimension)
        samples = sample(self.even.comm, model.region, keys, model.density, model.selectors)
        return as_laid(ordered(self.even.comm, model, self.plan, samples))

    def initial(self, track: Track, clock: Clock, roughly: bool = False) -> Moment:
        """Return the moment before the first step, or ``roughly`` only its values at the points."""
        level = track.level
        unknowns, values = initial_values(level)
        if roughly:
            state = level.state(level.layout.of_values(unknowns))
        else:
            fields = value_fields(track.kernels, unknowns, self.plan.reach)
            state = level.predicted(level.cloud, fields)
            values = with_true_means(level, track.means, values) if self._has_seams else values
        no_slopes = np.zeros_like(values)
        return Moment(clock, state, values, no_slopes, no_slopes, np.zeros_like(unknowns))

    def moved(self, moment: Moment, old: Track, new: Track) -> Moment:
        """Return a moment on other points."""
        if moment.clock.time == 0:
            return self.initial(new, moment.clock, roughly=True)
        with phase("transfer"):
            snapshot = replace(old.brief_snapshot(moment), state=stored_arrays(moment))
            means = (old.means, new.means)
            return carried(new.level, means, snapshot, moment.clock, moment.state.constants)

    def recalled(self, track: Track, stored: Snapshot, clock: Clock, constants: Floats) -> Moment:
        """Return the moment that a snapshot holds, whichever points it was on."""
        if moment := restored(track.level, stored, clock, constants):
            return moment
        spacing = local_spacing(stored.cloud)
        theirs = Means(self.model, stored.cloud, spacing, track.smoothest, self.plan.reach)
        return carried(track.level, (theirs, track.means), stored, clock, constants)
