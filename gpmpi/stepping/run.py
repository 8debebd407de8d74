"""A time-dependent run, from its start or its last checkpoint to its end. All is collective."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import ConvergenceError, InputError, Paused, carrying
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sampling import sample
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.prediction import predict
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, anywhere
from gpmpi.progress import Progress
from gpmpi.results.snapshot import Snapshot
from gpmpi.results.solution import Solution
from gpmpi.solver.amplitudes import balanced
from gpmpi.solver.discretise import discretise
from gpmpi.solver.floating import NoSolution, zero_mean
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import Findings, summarise, with_outputs
from gpmpi.stepping.accuracy import estimated_error, resolution_checked
from gpmpi.stepping.adapt import density_from, wanted_spacing, worth_moving
from gpmpi.stepping.changes import fingerprints
from gpmpi.stepping.checkpoints import Checkpoints
from gpmpi.stepping.initial import initial_values
from gpmpi.stepping.moment import Clock, Moment
from gpmpi.stepping.solvability import Solvability
from gpmpi.stepping.stage import Effort
from gpmpi.stepping.stepper import Stepper
from gpmpi.stepping.timetable import make_timetable
from gpmpi.stepping.transfer import restored, stored_arrays, value_fields
from gpmpi.timing import Stopwatch, phase

_WINDOW = 2  # Steps between chances to move the points.
_FIRST_MOVES = 3  # Toward the initial state. Each resolves it better for the next.
_CHECK_EVERY = 64  # Steps between checks of the resolution.
_FIRST_STEP = 1e-4  # Of the run. The step can grow fourfold at a time from there.
_SAME_TIME = 1e-12  # Of the run.
_AT_A_SAVE = 1e-9  # Of the time between saves.
_REPORTS = 20

type Marks = list[list[float]]


@dataclass(frozen=True)
class Control:
    """Where a run keeps its state, whether it goes on from there, and what makes it pause."""

    checkpoints: Checkpoints | None = None
    resume: bool = False
    until: float = math.inf
    interrupted: Callable[[], bool] = bool
    extra: dict[str, Any] = field(default_factory=dict)  # More for the summary.


class Run:
    """Call it with this rank's points, for the solution.

    It raises Paused if the ``control`` says so, and ConvergenceError if no further step can be
    taken. Either way it keeps what it reached.
    """

    def __init__(
        self,
        comm: Comm,
        model: Model,
        plan: Plan,
        progress: Progress,
        stopwatch: Stopwatch,
        control: Control,
    ) -> None:
        assert model.problem.time is not None and model.evolution is not None
        self._comm = comm
        self._model = model
        self._plan = plan
        self._progress = progress
        self._stopwatch = stopwatch
        self._control = control
        self._keys = model.problem.time
        self._evolution = model.evolution
        self._saved: list[Snapshot] = []
        self._stepper: Stepper | None = None
        self._solvability = Solvability(model, plan, self._keys.end)
        self._effort = Effort()

    @property
    def stepper(self) -> Stepper:
        assert self._stepper is not None
        return self._stepper

    def _stepper_on(self, level: Level, kernels: list[Kernel]) -> Stepper:
        return Stepper(level, kernels, self._plan, self._timetable, self._progress, self._effort)

    def _close(self) -> None:
        if self._stepper is not None:
            self._stepper.close()
            self._stepper = None

    def _adapted_level(self, marks: Marks) -> Level:
        model = self._model
        points = model.problem.points
        density = density_from(model.region, points.even, np.array(marks))
        samples = sample(self._comm, model.region, points, density, model.selectors)
        return discretise(self._comm, model, self._plan, samples, density)

    def _begin(self, samples: Samples) -> Moment:
        keys = self._keys
        plan = self._plan
        level = discretise(self._comm, self._model, plan, samples)
        marks = None
        for _ in range(_FIRST_MOVES if keys.adapt else 0):
            fields = value_fields(plan.kernels, initial_values(level)[0], plan.reach)
            marks = wanted_spacing(level, fields).tolist()
            level = self._adapted_level(marks)
        unknowns, values = initial_values(level)
        fields = value_fields(plan.kernels, unknowns, plan.reach)
        state = level.predicted(level.cloud, fields)
        kernels = balanced(level.at_stage(0.0, 1 / keys.end, values), plan, state, solved=False)
        self._stepper = self._stepper_on(level, kernels)
        if keys.save_every:
            self._saved.append(Snapshot(level.cloud, fields, 0.0))

        first = min(keys.step or _FIRST_STEP * keys.end, keys.save_every or math.inf, keys.end)
        clock = Clock(0.0, first, extra={"marks": marks, "spatial": 0.0})
        clock = self.stepper.sized(clock, state, values)
        no_slopes = np.zeros_like(values)
        initial = Moment(clock, state, values, no_slopes, no_slopes, np.zeros_like(unknowns))
        self._solvability.check(self.stepper, initial, self._timetable)
        return self.stepper.start(clock, state, values, keys.end)

    def _continue(self, samples: Samples, stored: Snapshot, summary: dict[str, Any]) -> Moment:
        clock = Clock(**summary["clock"])
        constants = np.array(summary["constants"], float)
        self._effort.newton_steps = summary["newton_steps"]
        if clock.time > self._keys.end * (1 + _SAME_TIME):
            raise InputError(
                f"Cannot resume: the run has reached t = {clock.time:g}, past time.end. "
                "Raise time.end."
            )
        if clock.extra["marks"] is None:
            level = discretise(self._comm, self._model, self._plan, samples)
        else:
            level = self._adapted_level(clock.extra["marks"])
        self._progress.say(f"Resuming at t = {clock.time:.6g}")
        moment = restored(level, stored, clock, constants)
        if moment is None:  # Another version of gpmpi placed the points.
            assert stored.state is not None
            values = stored.state[:, : len(self._evolution.levels)]
            return self._carried(level, stored, clock, constants, values)
        self._stepper = self._stepper_on(level, [each.kernel for each in stored.fields])
        return moment

    def _carried(
        self, level: Level, old: Snapshot, clock: Clock, constants: Floats, values: Floats
    ) -> Moment:
        """Go on from ``old`` on the level's points. If that fails, the stepper stays as it was."""
        kernels = [each.kernel for each in old.fields]
        by_level = [kernels[unknown] for unknown, _ in self._evolution.levels]
        columns = value_fields(by_level, values, self._plan.reach)
        wanted = [each.functionals for each in columns]
        values = np.hstack(
            predict(old.cloud, columns, wanted, level.cloud.coordinates, zones=level.cloud.zones)
        )
        stepper = self._stepper_on(level, kernels)
        try:
            state = level.predicted(old.cloud, old.fields, constants)
            moment = stepper.start(clock, state, values, self._keys.end)
        except ConvergenceError:
            stepper.close()
            raise
        self._close()
        self._stepper = stepper
        return moment

    def _moved(self, moment: Moment) -> Moment:
        """Return the moment on points that suit it, if these no longer do."""
        level = self.stepper.level
        old = Snapshot(level.cloud, self.stepper.method.fields(moment.state))
        marks = wanted_spacing(level, old.fields)
        if not worth_moving(level, density_from(self._model.region, level.cloud.count, marks)):
            return moment
        clock = replace(moment.clock, extra=moment.clock.extra | {"marks": marks.tolist()})
        level = self._adapted_level(marks.tolist())
        return self._carried(level, old, clock, moment.state.constants, moment.values)

    def _snapshot(self, moment: Moment) -> Snapshot:
        level = self.stepper.level
        fields_of = self.stepper.method.fields
        state = zero_mean(level, moment.state, fields_of(moment.state))
        return Snapshot(level.cloud, fields_of(state), moment.clock.time, stored_arrays(moment))

    def _summary(self, moment: Moment, snapshot: Snapshot) -> dict[str, Any]:
        stepper = self.stepper
        extra = {
            "time": moment.clock.time,
            "time_steps": moment.clock.steps,
            "clock": asdict(moment.clock),
            "constants": moment.state.constants.tolist(),
            "fingerprints": fingerprints(self._model, snapshot.cloud, self._keys.end),
        }
        found = Findings(
            fields=snapshot.fields,
            estimate=estimated_error(
                stepper, moment, self._solvability.imbalances(stepper, moment)
            ),
            newton_steps=self._effort.newton_steps,
            krylov_iterations=list(self._effort.krylov_iterations),
            nonzeros=stepper.method.nonzeros,
            extra=extra | self._control.extra,
        )
        return summarise(self._model, snapshot, found, self._stopwatch)

    def _solution(self, moment: Moment) -> Solution:
        last = self._snapshot(moment)
        earlier = [replace(each, state=None) for each in self._saved if each.time != last.time]
        solution = Solution(self._comm, self._model, [*earlier, last], self._summary(moment, last))
        return with_outputs(solution, self._progress)

    def _checkpoint(self, moment: Moment) -> None:
        if self._control.checkpoints is not None:
            with phase("checkpoint"):
                latest = self._snapshot(moment)
                summary = self._summary(moment, latest)
                self._control.checkpoints.write(self._model, self._saved, latest, summary)

    def _next_save(self, now: float) -> float:
        end = self._keys.end
        every = self._keys.save_every or end
        goal = (math.floor(now / every + _AT_A_SAVE) + 1) * every
        return end if goal > end * (1 - _SAME_TIME) else goal

    def _step(self, moment: Moment) -> Moment:
        goal = self._next_save(moment.clock.time)
        moment = self.stepper.advance(moment, goal)
        self._solvability.check(self.stepper, moment, self._timetable)
        if moment.clock.time == goal or moment.clock.steps % _CHECK_EVERY == 0:
            moment = resolution_checked(self.stepper, moment)
        if moment.clock.time == goal:
            self._saved.append(replace(self._snapshot(moment), state=None))
        return moment

    def _given_up(self, moment: Moment, failure: ConvergenceError) -> ConvergenceError:
        """Keep the steps up to ``moment``, and return the error that says so."""
        solution = self._solution(moment)
        kept = ""
        if self._control.checkpoints is not None:
            with carrying(solution):
                path = self._control.checkpoints.keep_partial(solution)
            kept = f" The steps so far are in {path}."
        when = f"after t = {moment.clock.time:.6g}"
        if isinstance(failure, NoSolution):
            error = ConvergenceError(f"{failure} This shows {when}.{kept}")
        else:
            remedy = "shorten time.step or add points" if self._keys.step else "add points"
            error = ConvergenceError(
                f"The solution blew up or did not converge {when}: {str(failure).rstrip('.')}."
                f"{kept} If it should stay bounded, {remedy}."
            )
        error.solution = solution
        return error

    def _march(self, moment: Moment) -> Solution:
        control = self._control
        end = self._keys.end
        first = moment.clock.steps
        checkpointed = time.monotonic()
        reports = 0
        while moment.clock.time < end:
            clock = moment.clock
            # Every run takes a step, or a job that is requeued for lack of time might never end.
            pause = (control.interrupted() and clock.steps > first) or clock.time >= control.until
            due = time.monotonic() - checkpointed > self._keys.checkpoint_seconds
            if anywhere(self._comm, pause or due):
                self._checkpoint(moment)
                checkpointed = time.monotonic()
                if anywhere(self._comm, pause):
                    raise Paused(
                        f"Paused at t = {clock.time:.6g}, with a checkpoint. Add --resume to go on."
                    )
            try:
                if self._keys.adapt and clock.steps and clock.steps % _WINDOW == 0:
                    moment = self._moved(moment)
                moment = self._step(moment)
            except ConvergenceError as failure:
                raise self._given_up(moment, failure) from None
            clock = moment.clock
            if _REPORTS * clock.time / end >= reports:
                reports = int(_REPORTS * clock.time / end) + 1
                self._progress.say(
                    f"  t = {clock.time:.6g} after {clock.steps} steps of now {clock.last:.2g}"
                )
        solution = self._solution(moment)
        if control.checkpoints is not None:
            with carrying(solution):
                control.checkpoints.finish(solution)
        return solution

    def __call__(self, samples: Samples) -> Solution:
        checkpoints = self._control.checkpoints
        found = None
        if checkpoints is not None and self._control.resume:
            found = checkpoints.recover(self._model)
        elif checkpoints is not None:
            checkpoints.refuse_unfinished()
        self._timetable = make_timetable(self._comm, self._model, samples)
        try:
            if found is None:
                moment = self._begin(samples)
            else:
                self._saved, stored, summary = found
                moment = self._continue(samples, stored, summary)
            with checkpoints.offered() if checkpoints else nullcontext():
                return self._march(moment)
        finally:
            self._close()
