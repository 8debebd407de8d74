"""A fit whose equations determine the solution, once the constants and sought fields are given.

Only those are searched for, on a surrogate. The forward solver then solves at the best of them, and
what the surrogate missed is added to its readings, until that no longer moves the fit. So the
points are paid for only by a few forward solves. All is collective.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
from mpi4py import MPI

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError, InputError
from gpmpi.inference.diagnostics import UNEXPLAINED
from gpmpi.inference.identifiability import refuse_ratios
from gpmpi.inference.posterior import Fitted
from gpmpi.inference.replay import Replay
from gpmpi.inference.search import Search
from gpmpi.inference.sensors import Sensors
from gpmpi.inference.sought import Sought
from gpmpi.inference.surrogate import Steady, Surrogate, on_fewer_points
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.model.reading import read_model
from gpmpi.parallel.collective import Comm, share, together
from gpmpi.progress import Progress
from gpmpi.results.solution import Solution
from gpmpi.solver.discretise import check_conditions, count_by_part, prepare
from gpmpi.solver.plan import Plan
from gpmpi.timing import phase, timed

# By dimension, each of these.
_POINTS = {1: 150, 2: 1000, 3: 2000}  # Of a surrogate, at least.
_MOST_MODES = {1: 200, 2: 1600, 3: 800}  # Of all the fields. Their algebra is dense.
_MOST_IN_TIME = {1: 100, 2: 400, 3: 240}  # Each costs a solve at every stage.
_TOLERANCE = {1: 1e-4, 2: 3e-4, 3: 1e-3}  # Of a stepped surrogate.

_FOR_A_MODE = 5  # Points, so that the shortest wave has five or more.
_MOST_SLOPES = 1e8  # Readings times modes.
_FINEST = 0.3  # Of the modes: those that show whether more are needed,
_INFORMED = 0.3  # if the readings take away this share of their variance.
_WITHIN_SIGHT = 300.0  # What may remain of a search, for its misses to call for modes.
_ROUGHLY = 1.0  # What may remain of a search, for it to be near its end.
_CLOSE_ENOUGH = 0.1  # Likewise, for one that creeps.
_FAR = 3.0  # The factor in a constant after which a stepped surrogate is made anew,
_MOVED = 0.5  # and likewise the change of the readings, as a share of their spread.
_POOR = 0.02  # Of that spread: a defect at which the surrogate's slopes are in doubt.
_MOST_REFINEMENTS = 2  # Each has 2.5 times the points, and a tenth of the tolerance.
_MOST_SOLVES = 5
_MORE_STEPS = 2  # Times solver.max_steps.


class Irreducible(Exception):
    """This way of fitting does not suit the problem."""


def check_reducible(sought: Sought, plan: Plan) -> None:
    """Raise Irreducible unless the forward problem surely has one solution. Not collective."""
    model = sought.model
    if model.evolution is not None:
        return
    # Each zone gives a field a prior of its own, which one series cannot.
    if plan.dense or plan.settings.steps or (model.sought and len(model.materials) > 1):
        raise Irreducible
    with suppress(InputError):
        fewer = on_fewer_points(sought.forward, _POINTS[min(model.dimension, 3)])
        forward, _, samples = prepare(MPI.COMM_SELF, fewer)
        is_known = check_conditions(forward, count_by_part(MPI.COMM_SELF, forward, samples))
        # A pressure's level aside, one that floats would be fixed by the readings.
        read = {jet.field for observed in model.observations for jet in observed.jets}
        names = [forward.unknowns[k] for k in forward.floating]
        if is_known and all(n not in read and model.order(model.equations, [n]) < 2 for n in names):
            return
    raise Irreducible


def forward_plan(comm: Comm, model: Model, plan: Plan) -> Plan | None:
    """Return that of the forward solves, with the readings in its memory, if it has any."""
    try:
        with together(comm):
            sought = Sought(model, plan)
            check_reducible(sought, plan)
            forward = read_model(sought.forward)
    except Irreducible:
        return None
    own = Plan.of(comm, forward)
    rows = plan.memory.observations
    memory = replace(own.memory, observations=rows, observed_entries=comm.size * own.reach * rows)
    return replace(own, memory=memory)


class ReducedFit:
    """Call it for the fit. ``forward`` solves a problem that has no observations.

    It raises Irreducible if a steady problem needs the joint fit after all.
    """

    def __init__(
        self,
        comm: Comm,
        model: Model,
        plan: Plan,
        progress: Progress,
        forward: Callable[[Problem], Solution],
    ) -> None:
        self._comm = comm
        self._model = model
        self._plan = plan
        self._progress = progress
        self._forward = forward
        self._dimension = min(model.dimension, 3)
        with together(comm):
            self._sought = Sought(model, plan)
            check_reducible(self._sought, plan)
        self._search = Search(comm, self._sought, plan, progress)
        self._surrogate: Surrogate | None = None
        self._refinements = 0
        most = (_MOST_IN_TIME if model.evolution else _MOST_MODES)[self._dimension]
        readings = sum(len(each.values) for each in model.observations)
        self._most_modes = int(min(most, _MOST_SLOPES / readings)) // max(
            len(self._sought.fields), 1
        )

    def close(self) -> None:
        if self._surrogate is not None:
            self._surrogate.close()
        self._surrogate = None

    def _made(self) -> Surrogate:
        sought = self._sought
        count = max(_POINTS[self._dimension], _FOR_A_MODE * sought.modes)
        count = round(count * 2.5**self._refinements)
        if self._model.evolution is None:
            return Steady(sought.forward, count, self._plan.guess)
        tolerance = _TOLERANCE[self._dimension] * 0.1**self._refinements
        return Replay(sought.forward, count if sought.fields else None, tolerance)

    def _renew_surrogate(self) -> None:
        self.close()
        with phase("surrogate"), timed(), together(self._comm):
            self._surrogate = surrogate = self._made()
        modes = f", with {self._sought.modes:,} modes" if self._sought.fields else ""
        self._progress.say(f"Fitting on {surrogate.points:,} points{modes}")
        self._search.use(Sensors(surrogate, self._model.observations))
        self._made_for = (self._sought.vector, self._search.readings)

    def _has_outlived_its_steps(self) -> bool:
        if self._model.evolution is None:
            return False
        sought = self._sought
        vector, readings = self._made_for
        pairs = zip(sought.constants.items(), vector, strict=False)
        ratios = [own.value / old for (n, own), old in pairs if old and not sought.is_additive(n)]
        has_moved = self._search.share_of_the_spread(self._search.readings - readings) > _MOVED
        return has_moved or not all(1 / _FAR < ratio < _FAR for ratio in ratios)

    def _needs_more_modes(self) -> bool:
        sought = self._sought
        posterior = self._search.posterior
        for name, field in sought.fields.items():
            end = sought.block(name).stop
            finest = slice(end - int(_FINEST * sought.modes), end)
            weights = posterior.belief.variances[finest]
            informed = np.average(posterior.informed[finest], weights=weights)
            if informed > _INFORMED / field.cosines.excess:
                return True
        return False

    def _converge(self, may_grow: bool) -> None:
        """Search until the fit settles, or no step gains. Raises ConvergenceError if it creeps."""
        search = self._search
        while True:
            search.weigh()
            if search.remaining < _ROUGHLY:
                refuse_ratios(self._sought, search)
            if search.is_creeping or search.steps >= _MORE_STEPS * self._plan.settings.max_steps:
                if search.remaining > _CLOSE_ENOUGH:
                    raise search.unsettled()
                return
            has_room = self._sought.modes < self._most_modes and search.remaining < _WITHIN_SIGHT
            if may_grow and has_room and self._needs_more_modes():
                self._sought.resize(min(2 * self._sought.modes, self._most_modes))
                self._renew_surrogate()
            elif may_grow and search.remaining < _ROUGHLY and self._has_outlived_its_steps():
                self._renew_surrogate()
            elif search.is_settled or not search.step():
                return

    def _from_elsewhere(self, guesses: Floats) -> None:
        """Search again from decades away from the ``guesses``, and keep the better fit."""
        sought = self._sought
        search = self._search
        found = sought.vector
        missed = search.share_of_the_spread(search.misses)
        self._progress.say("The fit is poor; trying other guesses")
        sought.vector = np.pad(guesses, (0, sought.size - len(guesses)))
        with suppress(ConvergenceError):
            self._renew_surrogate()
            if search.scan():
                self._renew_surrogate()
                self._converge(may_grow=False)
                if search.share_of_the_spread(search.misses) < missed:
                    return
        sought.vector = found
        self._renew_surrogate()

    def _accurate(self, solution: Solution) -> Floats:
        parts = []
        for observed in self._model.observations:
            own = observed.coordinates[share(self._comm, len(observed.values))]
            parts += self._comm.allgather(solution.evaluate(own, observed.of))
        return np.concatenate(parts)

    def _corrected(self) -> tuple[Solution, Floats]:
        """Solve the forward problem. Return that, and what its error may do to the readings."""
        search = self._search
        self._progress.say("Solving the forward problem")
        with phase("forward"):
            solution = self._forward(self._sought.forward)
            accurate = self._accurate(solution)
        is_poor = search.share_of_the_spread(accurate - search.readings) > _POOR
        if is_poor and self._refinements < _MOST_REFINEMENTS:
            self._refinements += 1
            self._renew_surrogate()
        estimate = np.array(list(solution.summary["error_estimate"].values()))
        with phase("surrogate"), together(self._comm):
            errors = search.sensors.errors(estimate)
        search.correct(accurate, np.linalg.norm(errors, axis=1))
        search.weigh()
        return solution, errors

    def _begin(self) -> None:
        try:
            self._renew_surrogate()
        except ConvergenceError as error:
            if self._model.evolution is None:
                raise Irreducible from None
            raise ConvergenceError(
                f"The fit cannot start, as the problem fails with the guesses: "
                f"{str(error).rstrip('.')}. Give closer ones in [parameters] and [guess]."
            ) from None

    def __call__(self) -> Fitted:
        search = self._search
        with closing(self):
            self._begin()
            guesses = self._sought.vector[: len(self._sought.constants)]
            self._converge(may_grow=True)
            if guesses.size and search.is_astray:
                self._from_elsewhere(guesses)
                self._converge(may_grow=True)
            is_stated = [not each.is_learnt for each in self._model.observations]
            is_unexplained = (search.posterior.belief.noise[is_stated] > UNEXPLAINED).any()
            if is_unexplained and self._model.evolution is None and self._needs_more_modes():
                raise Irreducible
            for solves_left in reversed(range(_MOST_SOLVES)):
                solution, errors = self._corrected()
                steps = search.steps
                if search.is_settled or not solves_left:
                    break
                self._converge(may_grow=False)
                if search.steps == steps:
                    break
            return Fitted.of(self._comm, self._sought, search, solution, errors, self._progress)
