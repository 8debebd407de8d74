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
from gpmpi.gp.prediction import Field, predict
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, anywhere
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.progress import Progress
from gpmpi.results.solution import Snapshot, Solution
from gpmpi.solver.amplitudes import balanced
from gpmpi.solver.collocation import Collocation
from gpmpi.solver.discretise import discretise
from gpmpi.solver.floating import NoSolution, means
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import Findings, summarise
from gpmpi.spatial.cloud import Cloud
from gpmpi.stepping.accuracy import estimated_error, resolution_checked
from gpmpi.stepping.adapt import density_from, wanted_spacing, worth_moving
from gpmpi.stepping.changes import fingerprints
from gpmpi.stepping.checkpoints import Checkpoints
from gpmpi.stepping.initial import initial_values
from gpmpi.stepping.solvability import Solvability
from gpmpi.stepping.stepper import Clock, State, Stepper
from gpmpi.stepping.timetable import make_timetable

_WINDOW = 2  # Steps between chances to move the points.
_CHECK_EVERY = 64  # Steps between checks of the resolution.


@dataclass(frozen=True)
class Control:
    """Where a run keeps its state, whether it goes on from there, and what makes it pause."""

    checkpoints: Checkpoints | None = None
    resume: bool = False
    until: float = math.inf
    interrupted: Callable[[], bool] = bool
    extra: dict[str, Any] = field(default_factory=dict)  # More for the summary.


def _twin(stored: Cloud, cloud: Cloud) -> Ghosts | None:
    """Return the halo that brings the stored rows to this cloud, if both have the same points."""
    if stored.count != cloud.count:
        return None
    halo = stored.ghosts(cloud.start + np.arange(len(cloud)))
    same = np.allclose(halo.extend(stored.points)[halo.sites], cloud.points, rtol=1e-9, atol=0)
    return None if anywhere(cloud.comm, not same) else halo


class Run:
    def __init__(
        self, comm: Comm, model: Model, plan: Plan, progress: Progress, control: Control
    ) -> None:
        assert model.problem.time is not None and model.evolution is not None
        self._comm, self._model, self._plan, self._progress, self._control = (
            comm,
            model,
            plan,
            progress,
            control,
        )
        self._keys, self._evolution, self._began = (
            model.problem.time,
            model.evolution,
            time.perf_counter(),
        )
        self._saved: list[Snapshot] = []
        self._stepper: Stepper | None = None
        self._solvability = Solvability(model, plan, self._keys.end)
        self._newton_steps = 0

    @property
    def stepper(self) -> Stepper:
        assert self._stepper is not None
        return self._stepper

    def _made(self, level: Collocation, kernels: list[Kernel]) -> Stepper:
        return Stepper(level, kernels, self._plan, self._timetable, self._progress)

    def _close(self) -> None:
        if self._stepper is not None:
            self._newton_steps += self._stepper.stages.newton_steps
            self._stepper.close()
            self._stepper = None

    def _level(self, marks: Any, samples: Samples | None = None) -> Collocation:
        model = self._model
        if marks is not None:
            density = density_from(model.region, model.problem.points.count, np.array(marks))
            model = replace(model, density=density)
            samples = sample(
                self._comm, model.region, model.problem.points, model.density, model.selectors
            )
        assert samples is not None
        return discretise(self._comm, model, self._plan, samples, self._progress)

    def _by_value(self, level: Collocation, kernels: list[Kernel], columns: Floats) -> list[Field]:
        value, reach = level.layout.functionals[0][:1], self._plan.reach
        return [
            Field(kernel, value, column[:, None].copy(), reach)
            for kernel, column in zip(kernels, columns.T, strict=True)
        ]

    def _begin(self, samples: Samples) -> State:
        keys, level, marks = self._keys, self._level(None, samples), None
        for _ in range(3 if keys.adapt else 0):
            marks = wanted_spacing(
                level, self._by_value(level, self._plan.kernels, initial_values(level)[0])
            ).tolist()
            level = self._level(marks)
        unknowns, values = initial_values(level)
        fields = self._by_value(level, self._plan.kernels, unknowns)
        z = level.predicted(level.cloud, fields)
        level.bind(0.0, self._model.stage_inputs(1 / keys.end, values))
        self._stepper = self._made(level, balanced(level, self._plan, z, solved=False))
        if keys.save_every:
            self._saved.append(Snapshot(level.cloud, fields, 0.0))
        first = min(keys.step or 1e-4 * keys.end, keys.save_every or math.inf, keys.end)
        clock = self.stepper.sized(
            Clock(0.0, first, extra={"marks": marks, "spatial": 0.0}), z, values
        )
        unknown_slopes = np.zeros_like(values)
        initial = State(clock, z, values, unknown_slopes, unknown_slopes, np.zeros_like(unknowns))
        self._solvability.check(self.stepper, initial, self._timetable)
        return self.stepper.start(clock, z, values, keys.end)

    def _continue(self, samples: Samples, stored: Snapshot, summary: dict[str, Any]) -> State:
        clock, self._newton_steps = Clock(**summary["clock"]), summary["newton_steps"]
        if clock.time > self._keys.end * (1 + 1e-12):
            raise InputError(
                f"Cannot resume: the run has reached t = {clock.time:g}, past time.end. Raise time.end."
            )
        level = self._level(clock.extra["marks"], samples)
        self._progress.say(f"Resuming at t = {clock.time:.6g}")
        assert stored.state is not None
        columns = len(self._evolution.levels)
        halo = _twin(stored.cloud, level.cloud)
        if halo is None:  # Another version of gpmpi placed the points.
            return self._carried(
                level, stored, clock, np.array(summary["constants"]), stored.state[:, :columns]
            )
        self._stepper = self._made(level, [each.kernel for each in stored.fields])
        z = level.layout.vector(
            [halo.extend(each.values)[halo.sites] for each in stored.fields], summary["constants"]
        )
        arrays = np.split(halo.extend(stored.state)[halo.sites], columns * np.arange(1, 4), axis=1)
        return State(clock, z, *map(np.ascontiguousarray, arrays))

    def _carried(
        self, level: Collocation, old: Snapshot, clock: Clock, constants: Floats, values: Floats
    ) -> State:
        """Go on from ``old`` on the points of ``level``. If that fails, the stepper stays as it was."""
        kernels = [each.kernel for each in old.fields]
        columns = self._by_value(level, [kernels[k] for k, _ in self._evolution.levels], values)
        found = predict(
            old.cloud, columns, [each.functionals for each in columns], level.cloud.coordinates
        )
        stepper = self._made(level, kernels)
        try:
            z = level.predicted(old.cloud, old.fields, constants)
            state = stepper.start(clock, z, np.hstack(found), self._keys.end)
        except ConvergenceError:
            stepper.close()
            raise
        self._close()
        self._stepper = stepper
        return state

    def _moved(self, state: State) -> State:
        """Return the state on points that suit it, if these no longer do."""
        old = self.stepper.level
        fields = self.stepper.method.fields(state.z)
        marks = wanted_spacing(old, fields).tolist()
        if not worth_moving(
            old, density_from(self._model.region, old.cloud.count, np.array(marks))
        ):
            return state
        clock = replace(state.clock, extra=state.clock.extra | {"marks": marks})
        constants = state.z[old.layout.size :]
        return self._carried(
            self._level(marks), Snapshot(old.cloud, fields), clock, constants, state.values
        )

    def _snapshot(self, state: State) -> Snapshot:
        level, z = self.stepper.level, state.z.copy()
        for k in self._model.floating:
            z[level.layout.index[k][:, 0]] -= means(level, self.stepper.method.fields(z))[k]
        arrays = np.hstack([state.values, state.slopes, state.earlier, state.rates])
        return Snapshot(level.cloud, self.stepper.method.fields(z), state.clock.time, arrays)

    def _summary(self, state: State, snapshot: Snapshot) -> dict[str, Any]:
        clock, stepper = state.clock, self.stepper
        estimate = estimated_error(stepper, state, self._solvability.imbalances(stepper, state))
        self._progress.seconds["solve"] = time.perf_counter() - self._began
        steps = self._newton_steps + stepper.stages.newton_steps
        constants = state.z[stepper.level.layout.size :].tolist()
        extra = {
            "time": clock.time,
            "time_steps": clock.steps,
            "clock": asdict(clock),
            "constants": constants,
        }
        extra["fingerprints"] = fingerprints(self._model, snapshot.cloud, self._keys.end)
        iterations = self._progress.krylov_iterations
        found = Findings(
            snapshot.fields,
            estimate,
            steps,
            iterations,
            stepper.method.nonzeros,
            extra | self._control.extra,
        )
        return summarise(self._model, snapshot, found, self._progress)

    def _solution(self, state: State) -> Solution:
        last = self._snapshot(state)
        earlier = [replace(each, state=None) for each in self._saved if each.time != last.time]
        return Solution(self._comm, self._model, [*earlier, last], self._summary(state, last))

    def _checkpoint(self, state: State) -> None:
        if self._control.checkpoints is not None:
            with self._progress.phase("checkpoint"):
                latest = self._snapshot(state)
                self._control.checkpoints.write(
                    self._model, self._saved, latest, self._summary(state, latest)
                )

    def _step(self, state: State) -> State:
        keys, every = self._keys, self._keys.save_every
        goal = (math.floor(state.clock.time / every + 1e-9) + 1) * every if every else keys.end
        goal = keys.end if goal > keys.end * (1 - 1e-12) else goal
        state = self.stepper.advance(state, goal)
        self._solvability.check(self.stepper, state, self._timetable)
        if state.clock.time == goal or state.clock.steps % _CHECK_EVERY == 0:
            state = resolution_checked(self.stepper, state)
        if state.clock.time == goal:
            self._saved.append(replace(self._snapshot(state), state=None))
        return state

    def _given_up(self, state: State, failure: ConvergenceError) -> ConvergenceError:
        """Keep the steps up to ``state``, and return the error that says so."""
        solution = self._solution(state)
        kept = ""
        if self._control.checkpoints is not None:
            with carrying(solution):
                kept = (
                    f"The steps so far are in {self._control.checkpoints.keep_partial(solution)}. "
                )
        remedy = "shorten time.step or add points" if self._keys.step else "add points"
        error = ConvergenceError(
            f"{failure} This shows after t = {state.clock.time:.6g}. {kept}".rstrip()
            if isinstance(failure, NoSolution)
            else f"The solution blew up or did not converge after t = {state.clock.time:.6g}: "
            f"{str(failure).rstrip('.')}. {kept}If it should stay bounded, {remedy}."
        )
        error.solution = solution
        return error

    def _march(self, state: State) -> Solution:
        control, end, reported = self._control, self._keys.end, -1
        checkpointed, first = time.monotonic(), state.clock.steps
        while state.clock.time < end:
            # Every run takes a step, or a job that is requeued for lack of time might never get further.
            pause = (
                control.interrupted() and state.clock.steps > first
            ) or state.clock.time >= control.until
            due = time.monotonic() - checkpointed > self._keys.checkpoint_seconds
            if anywhere(self._comm, pause or due):
                self._checkpoint(state)
                checkpointed = time.monotonic()
                if anywhere(self._comm, pause):
                    raise Paused(
                        f"Paused at t = {state.clock.time:.6g}, with a checkpoint. Add --resume to go on."
                    )
            try:
                if self._keys.adapt and state.clock.steps and state.clock.steps % _WINDOW == 0:
                    state = self._moved(state)
                state = self._step(state)
            except ConvergenceError as failure:
                raise self._given_up(state, failure) from None
            del self._progress.krylov_iterations[:-1000]
            if int(20 * state.clock.time / end) > reported:
                reported = int(20 * state.clock.time / end)
                self._progress.say(
                    f"  t = {state.clock.time:.6g} after {state.clock.steps} steps of now {state.clock.last:.2g}"
                )
        solution = self._solution(state)
        if control.checkpoints is not None:
            with carrying(solution):
                control.checkpoints.finish(solution)
        return solution

    def __call__(self, samples: Samples) -> Solution:
        checkpoints, found = self._control.checkpoints, None
        if checkpoints is not None and self._control.resume:
            found = checkpoints.recover(self._model)
        elif checkpoints is not None:
            checkpoints.refuse_unfinished()
        self._timetable = make_timetable(self._comm, self._model, samples)
        try:
            if found is None:
                state = self._begin(samples)
            else:
                self._saved = found[0]
                state = self._continue(samples, *found[1:])
            with checkpoints.offered() if checkpoints else nullcontext():
                return self._march(state)
        finally:
            self._close()
