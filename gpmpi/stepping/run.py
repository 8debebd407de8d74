"""A time-dependent run, from its start or its last checkpoint to its end. All is collective."""

import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpmpi.errors import ConvergenceError, InputError, Paused, carrying
from gpmpi.geometry.samples import Samples
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, anywhere
from gpmpi.progress import Progress
from gpmpi.results.snapshot import Comparison
from gpmpi.results.solution import Solution
from gpmpi.results.storage import MAPPED_FROM
from gpmpi.solver.floating import NoSolution
from gpmpi.solver.plan import Plan
from gpmpi.solver.report import Findings, summarise, with_outputs
from gpmpi.stepping.aim import Aim
from gpmpi.stepping.archive import Archive
from gpmpi.stepping.changes import fingerprints
from gpmpi.stepping.checkpoints import Checkpoints, Recovered
from gpmpi.stepping.history import History
from gpmpi.stepping.march import March, Stored
from gpmpi.stepping.outfit import Outfit
from gpmpi.stepping.timetable import make_timetable
from gpmpi.stepping.verdict import Verdict, estimated_error
from gpmpi.timing import Stopwatch, phase

_SAME_TIME = 1e-12  # Of the run.
_AT_A_SAVE = 1e-9  # Of the time between saves.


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
    taken or the error is too large. Either way it keeps what it reached.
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
        assert model.problem.time is not None
        self._comm = comm
        self._model = model
        self._plan = plan
        self._progress = progress
        self._stopwatch = stopwatch
        self._control = control
        self._keys = model.problem.time
        self._archive = Archive(self._keys.end)
        self._history = History(model)
        self._verdict = Verdict(Aim.of(model, plan))

    def _begin(self, march: March) -> None:
        self._archive = Archive(self._keys.end)
        self._history = History(self._model)
        march.begin()

    def _continue(self, march: March, found: Recovered) -> None:
        stored = found.stored
        summary = stored.summary
        if summary["time"] > self._keys.end * (1 + _SAME_TIME):
            raise InputError(
                f"Cannot resume: the run has reached t = {summary['time']:g}, past time.end. "
                "Raise time.end."
            )
        self._progress.say(f"Resuming at t = {summary['time']:.6g}")
        self._outfit.effort.newton_steps = summary["newton_steps"]
        self._archive = Archive(
            self._keys.end, found.saved, found.between, summary.get("pieces", [])
        )
        before, now = stored.problem.outputs, self._model.problem.outputs
        unchanged = [name for name, text in now.items() if before.get(name) == text]
        self._history.recall(summary.get("outputs", {}), unchanged)
        theirs = stored.comparisons[0].snapshot if stored.comparisons else None
        constants = np.array(summary["constants"], float)
        march.resume(Stored(stored.snapshots[-1], theirs, summary["clock"], constants))

    def _latest(self, march: March) -> Solution:
        """Return the solution at this moment alone, with all that a run needs to go on."""
        march.catch_up()
        track, moment = march.track, march.moment
        snapshot = track.snapshot(moment)
        clock = march.clock_keys() | self._verdict.keys()
        extra = {
            "time": moment.clock.time,
            "time_steps": moment.clock.steps,
            "moves": march.moves,
            "pieces": [list(piece) for piece in self._archive.pieces],
            "clock": clock,
            "constants": moment.state.constants.tolist(),
            "fingerprints": fingerprints(self._model, snapshot.cloud, self._keys.end),
        }
        effort = self._outfit.effort
        found = Findings(
            fields=snapshot.fields,
            estimate=estimated_error(march),
            newton_steps=effort.newton_steps,
            krylov_iterations=list(effort.krylov_iterations),
            nonzeros=track.stepper.method.nonzeros,
            extra=extra | self._control.extra,
            volumes=track.level.volumes,
        )
        summary = summarise(self._model, snapshot, found, self._stopwatch)
        companion = march.companion
        theirs = Comparison(companion.track.snapshot(companion.moment), march.share)
        solution = Solution(self._comm, self._model, [snapshot], summary, [theirs])
        if self._model.outputs:
            self._history.add_to(with_outputs(solution, self._progress).summary["outputs"])
        summary["seconds"] = self._stopwatch.slowest(self._comm)
        return solution

    def _solution(self, march: March) -> Solution:
        latest = self._latest(march)
        (last,) = latest.snapshots
        saved, between = (
            [replace(each, state=None) for each in kept if each.time != last.time]
            for kept in (self._archive.saved, self._archive.between)
        )
        return Solution(
            self._comm, self._model, [*saved, last], latest.summary, latest.comparisons, between
        )

    def _checkpoint(self, march: March) -> None:
        if self._control.checkpoints is not None:
            with phase("checkpoint"):
                self._control.checkpoints.write(self._archive, self._latest(march))
        self._archive.unwritten = 0

    def _next_save(self, now: float) -> float:
        end = self._keys.end
        every = self._keys.save_every or end
        goal = (math.floor(now / every + _AT_A_SAVE) + 1) * every
        return end if goal > end * (1 - _SAME_TIME) else goal

    def _keep_the_start(self, march: March) -> None:
        """Keep the moments from which the last step set out, if it was the first of a piece."""
        if march.opening is None:
            return
        track = march.track
        before, after = march.opening
        if before.clock.time == 0:
            self._archive.add(track.brief_snapshot(before), is_saved=bool(self._keys.save_every))
        self._archive.close_the_piece()
        if after.clock.time == before.clock.time:  # No pressure is known before a step.
            return
        if before.clock.time == 0 and self._model.outputs:
            self._history.add(0.0, track.recorder(track.values(after), 0.0))
        if self._archive.has_room:
            self._archive.add(track.brief_snapshot(after), is_saved=False)

    def _step(self, march: March) -> None:
        goal = self._next_save(march.moment.clock.time)
        share = march.step(goal)
        self._keep_the_start(march)
        track, moment = march.track, march.moment
        now = moment.clock.time
        archive = self._archive
        is_wanted = archive.wants_one_after(moment.clock.last, share)
        if now == goal:
            archive.add(replace(track.snapshot(moment), state=None), is_saved=True)
        elif is_wanted or (archive.has_room and self._timetable.switches_at(now)):
            archive.add(track.brief_snapshot(moment), is_saved=False)
        if self._model.outputs:
            self._history.add(now, track.recorder(track.values(moment), now))
            if march.is_abreast:
                other = march.companion
                self._history.compare(
                    other.track.recorder(other.track.values(other.moment), now), march.share
                )

    def _failure(self, solution: Solution, cause: str, remedy: str = "") -> ConvergenceError:
        """Keep a solution, and return the error that says so."""
        kept = ""
        if self._control.checkpoints is not None:
            with carrying(solution):
                path = self._control.checkpoints.keep_partial(solution)
            kept = f" The steps so far are in {path}."
        error = ConvergenceError(f"{cause}{kept} {remedy}".rstrip())
        error.solution = solution
        return error

    def _given_up(self, march: March, failure: ConvergenceError) -> ConvergenceError:
        if march.moment.clock.time == 0 and isinstance(failure, NoSolution):
            return failure
        when = f"after t = {march.moment.clock.time:.6g}"
        solution = self._solution(march)
        if isinstance(failure, NoSolution):
            return self._failure(solution, f"{failure} This shows {when}.")
        cause = f"The solution blew up or did not converge {when}: {str(failure).rstrip('.')}."
        remedy = "shorten time.step or add points" if self._keys.step else "add points"
        return self._failure(solution, cause, f"If it should stay bounded, {remedy}.")

    def _march(self, march: March) -> None:
        control = self._control
        first = march.moment.clock.steps
        checkpointed = time.monotonic()
        with self._progress.through(self._keys.end, march.moment.clock.time) as show:
            while (clock := march.moment.clock).time < self._keys.end:
                # Every run takes a step, or a job that is requeued might never end.
                pause = (
                    control.interrupted() and clock.steps > first
                ) or clock.time >= control.until
                is_late = time.monotonic() - checkpointed > self._keys.checkpoint_seconds
                is_full = self._archive.unwritten > MAPPED_FROM
                is_due = (is_late or is_full) and march.is_abreast and clock.steps > first
                if anywhere(self._comm, pause or is_due):
                    self._checkpoint(march)
                    checkpointed = time.monotonic()
                    if anywhere(self._comm, pause):
                        raise Paused(
                            f"Paused at t = {clock.time:.6g}, with a checkpoint. "
                            "Add --resume to go on."
                        )
                try:
                    self._step(march)
                except ConvergenceError as failure:
                    raise self._given_up(march, failure) from None
                clock = march.moment.clock
                show(clock.time, clock.steps, march.track.level.cloud.count)

    def _finished(self, march: March) -> Solution:
        solution = self._solution(march)
        if shortfall := self._verdict.shortfall(march):
            solution.summary["unfinished"] = "it missed its tolerance"
            raise self._failure(solution, *shortfall)
        if self._control.checkpoints is not None:
            with carrying(solution):
                self._control.checkpoints.finish(solution)
        return solution

    def __call__(self, samples: Samples) -> Solution:
        checkpoints = self._control.checkpoints
        found = None
        if checkpoints is not None and self._control.resume:
            found = checkpoints.recover(self._model)
        elif checkpoints is not None:
            checkpoints.refuse_unfinished()
        if found is not None:
            self._verdict = self._verdict.recalled(found.stored.summary["clock"])
        self._timetable = make_timetable(self._comm, self._model, samples)
        self._outfit = Outfit(self._comm, self._model, self._plan, samples, self._progress)
        with checkpoints.offered() if checkpoints else nullcontext():
            while True:
                with closing(March(self._outfit, self._verdict.aim, self._timetable)) as march:
                    if found is None:
                        self._begin(march)
                    else:
                        self._continue(march, found)
                    self._march(march)
                    again = self._verdict.again(march)
                    if again is None:
                        return self._finished(march)
                self._progress.say(
                    f"  estimated error {again.reached:.1e} of the variation; running again with "
                    "a tighter tolerance"
                )
                self._verdict = again
                found = None
                if checkpoints is not None:
                    checkpoints.clear()
