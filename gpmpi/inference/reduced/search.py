"""Where a reduced fit stands: its readings, their slopes, and the posterior there. Collective."""

import math
from functools import partial

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError, InputError
from gpmpi.inference.reduced.beliefs import Beliefs
from gpmpi.inference.reduced.regression import Design, Posterior
from gpmpi.inference.reduced.sensors import Sensors
from gpmpi.inference.reduced.sizes import natural_sizes
from gpmpi.inference.reduced.slopes import Differences
from gpmpi.inference.reduced.sought import Sought
from gpmpi.inference.reduced.targets import Targets
from gpmpi.parallel.collective import Comm, together
from gpmpi.solver.plan import Plan
from gpmpi.timing import phase

_SLACK = 0.1  # Of a table's misfit: its least noise, so that the readings are let in by degrees.
_SETTLED = 0.01  # A squared step in posterior deviations, for each thing that the data determine.
_BENT = 0.02  # The share by which the slopes may have changed, until they are renewed.


class Search:
    """At the ``sought`` vector a surrogate has these ``readings``, which lack a ``defect``.

    After ``weigh`` it has the ``posterior`` of the next change, under ``beliefs`` with these
    ``keys`` and natural ``sizes``. The rows of that are divided by the ``deviations``. The slopes
    may be ``bent`` by some share, through the ``steps`` since they were taken.
    """

    def __init__(self, comm: Comm, sought: Sought, plan: Plan) -> None:
        self._comm = comm
        self._plan = plan
        self.sought = sought
        self.targets = Targets(sought.model.observations)
        self.deviations = self.targets.noise
        self.differences = Differences(comm, sought)
        self.keys = np.empty(0)
        self.steps = 0
        self.slopes = np.empty((0, 0))
        self.bent = math.inf
        self._design: Design | None = None

    def use(self, sensors: Sensors) -> None:
        """Change to those of another surrogate. Raises ConvergenceError if they cannot be read."""
        self.sensors = sensors
        self.readings = self._read()
        self.defect = np.zeros(len(self.readings))
        self.bent = math.inf

    def correct(self, accurate: Floats, errors: Floats) -> None:
        """Take the present readings to be these ``accurate`` ones, to within their ``errors``."""
        self.defect = accurate - self.readings
        self.deviations = np.hypot(self.targets.noise, errors)
        self._design = None

    def misses_of(self, readings: Floats) -> Floats:
        """Return what was observed, less what these readings of the surrogate stand for."""
        return self.targets.values - readings - self.defect

    @property
    def misses(self) -> Floats:
        return self.misses_of(self.readings)

    def _read(self) -> Floats:
        with phase("surrogate"), together(self._comm):
            readings = self.sensors.readings()
            if not np.isfinite(readings).all():
                raise ConvergenceError("What is observed is not finite. Give closer guesses.")
        return readings

    def readings_at(self, vector: Floats) -> Floats | None:
        """Return those at another vector, unless the surrogate has no solution there."""
        present = self.sought.vector
        self.sought.vector = vector
        try:
            return self._read()
        except (ConvergenceError, InputError):
            return None
        finally:
            self.sought.vector = present

    def move_to(self, vector: Floats, readings: Floats, bend: float) -> None:
        """Take a step to the vector that was last read, which may ``bend`` the slopes."""
        self.sought.vector = vector
        self.readings = readings
        self.sensors.surrogate.keep()
        self.bent += bend
        self.steps += 1

    def renew_slopes(self, closely: bool = False) -> None:
        """Take them at the present vector, or only those of the constants more ``closely``."""
        with phase("slopes"):
            constants = self.differences.of_the_constants(self.sensors, self.readings, closely)
            if closely:
                fields = [self.slopes[:, len(self.sought.constants) :]]
            else:
                fields = self.differences.of_the_fields(self.sensors)
                self.bent = 0.0
        self.slopes = np.hstack([constants, *fields])
        if not np.isfinite(self.slopes).all():
            raise ConvergenceError("The slopes of the fit are not finite. Give closer guesses.")
        self._design = None

    def weigh(self) -> None:
        """Fit the keys to the problem as it is linearised, and find the posterior with them."""
        sought = self.sought
        targets = self.targets
        if self.bent > _BENT:
            self.renew_slopes()
        if self._design is None:
            self._design = Design(self.slopes / self.deviations[:, None], targets.tables)
        nudges = self.differences.nudges
        self.sizes = natural_sizes(sought, targets, self.misses, self.slopes, nudges)
        residuals = self.misses / self.deviations
        least_noise = np.maximum(_SLACK * targets.rms(residuals), np.finfo(float).tiny)
        self.beliefs = Beliefs(sought, self._plan, self.sizes, least_noise)
        offsets = self.beliefs.offsets(sought.vector)
        self.posterior_for = partial(Posterior, self._design, residuals, offsets)
        with phase("likelihood"):
            keys = self.keys if self.keys.size else self.beliefs.centre
            self.keys, self.posterior = self.beliefs.fitted(keys, self.posterior_for)

    @property
    def remaining(self) -> float:
        """The squared length of the next step, for each thing that the readings determine."""
        return self.posterior.distance / max(1.0, float(self.posterior.informed.sum()))

    @property
    def is_settled(self) -> bool:
        return self.remaining < _SETTLED

    def unsettled(self) -> ConvergenceError:
        """Return the error for a search that cannot go on."""
        return ConvergenceError(
            f"The fit stopped improving at step {self.steps}, while its next step was still "
            f"{self.remaining**0.5:.2g} posterior deviations. The data may leave too much open, "
            "or be far from linear in what is sought. Write a positive field as exp(a), observe a "
            "flux, seek less, or give closer guesses or a prior."
        )
