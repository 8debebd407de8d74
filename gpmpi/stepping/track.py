"""One set of points, with all that stepping on it needs. All is collective."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import State
from gpmpi.refinement.placement import Placed
from gpmpi.results.recorder import Recorder
from gpmpi.results.snapshot import Snapshot
from gpmpi.solver.plan import Plan
from gpmpi.stepping.gauge import Gauge
from gpmpi.stepping.means import Means
from gpmpi.stepping.moment import Moment
from gpmpi.stepping.stage import Stages
from gpmpi.stepping.stepper import Stepper
from gpmpi.stepping.transfer import stored_arrays, value_fields
from gpmpi.timing import phase


class Track:
    """Each part is made when it is first needed, since many sets of points are only tried.

    If the solution ``is_rough``, its ``kernels`` are of a lower order than the ``plan``'s.
    """

    def __init__(
        self,
        placed: Placed,
        kernels: list[Kernel],
        plan: Plan,
        is_rough: bool,
        make_stages: Callable[["Track"], Stages],
    ) -> None:
        self.placed = placed
        self.level = placed.level
        self.kernels = kernels
        self.smoothest = max(kernels, key=lambda kernel: kernel.nu)
        self.plan = plan
        self.is_rough = is_rough
        self._make_stages = make_stages

    @cached_property
    def stepper(self) -> Stepper:
        return Stepper(self._make_stages(self), self.kernels, self.plan)

    @cached_property
    def gauge(self) -> Gauge:
        with phase("gauge"):
            return Gauge(self.level, max(self.plan.kernels, key=lambda kernel: kernel.nu))

    @cached_property
    def means(self) -> Means:
        level = self.level
        return Means(level.model, level.cloud, level.spacing, self.smoothest, self.plan.reach)

    @cached_property
    def recorder(self) -> Recorder:
        level = self.level
        return Recorder(level.model, level.cloud, level.spacing, self.smoothest, self.plan.reach)

    def centred(self, state: State) -> State:
        """Return the state with zero mean for each unknown that floats."""
        floating = self.level.model.floating
        if not floating:
            return state
        shifts = np.zeros(len(self.kernels))
        shifts[floating] = self.means.where_they_live(state.values)[floating]
        return state.shifted(-shifts)

    def values(self, moment: Moment) -> Floats:
        """Return the unknowns at the points, as a result has them."""
        return self.centred(moment.state).values

    def brief_snapshot(self, moment: Moment) -> Snapshot:
        """Return one that has the values alone."""
        values = np.where(self.level.layout.support, self.values(moment), np.nan)
        fields = value_fields(self.kernels, values, self.plan.reach)
        return Snapshot(self.level.cloud, fields, moment.clock.time)

    def snapshot(self, moment: Moment) -> Snapshot:
        """Return one with all that is measured, from which a run can go on."""
        fields = self.stepper.method.fields(self.centred(moment.state))
        return Snapshot(self.level.cloud, fields, moment.clock.time, stored_arrays(moment))

    def close(self) -> None:
        if "stepper" in vars(self):
            self.stepper.close()
