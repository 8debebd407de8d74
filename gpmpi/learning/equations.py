"""Trying kernels on a problem: solve it with each, and score the equations linearised there. All is collective."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import reduce

import numpy as np

from gpmpi.arrays import Flags, scramble, uniform
from gpmpi.errors import ConvergenceError, GpmpiError, InputError
from gpmpi.geometry.samples import Samples
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Kernel
from gpmpi.inference.calibrate import Scorer, calibrated, choose_scorer, fitted_on, of_equations
from gpmpi.inference.estimate import make_posterior
from gpmpi.inference.misfit import prior_rows
from gpmpi.inputs.problem import Kernels
from gpmpi.learning.choice import Question
from gpmpi.learning.ranges import geometric, pitch_of, range_of
from gpmpi.learning.search import Range, Trial, Values
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, together
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation, Linearisation
from gpmpi.solver.discretise import discretise, thinned
from gpmpi.solver.elimination import eliminate
from gpmpi.solver.levels import Solved, solve_level, solve_steady
from gpmpi.solver.newton import Stopping
from gpmpi.solver.plan import Plan, domain_sizes, highest_order, kernel_keys
from gpmpi.stepping.initial import initial_values

_FEWEST = 1000  # Points in the coarse subset.
_RESOLVED = 0.01  # Its error, relative to the solution.


def _half(level: Collocation, number: int) -> Flags:
    """Choose half the interior points, by where they are, so that every kernel meets the same halves."""
    bits = level.cloud.coordinates[level.groups[0].points].view(np.int64)
    return uniform(reduce(lambda mixed, column: scramble(mixed) ^ column, bits.T), number) < 0.5


def _thinned_norm(solved: Solved, kernels: list[Kernel], plan: Plan, subsamples: int) -> float:
    """Return the mean norm without the equations at half the interior points. One factor serves all the halves."""
    level, z, norms = solved.level, solved.iterate.z, []
    (inside, *edge), rows = level.linearise(z), prior_rows(level, z)
    with closing(make_posterior(level, kernels, plan, Progress(rank=-1))) as posterior:
        for number in range(subsamples):
            kept = _half(level, number)[:, None]
            linears = [
                Linearisation(inside.residual * kept, inside.jacobian * kept[..., None]),
                *edge,
            ]
            reduced = eliminate(level, linears, solved.iterate.reduced.sizes)
            norms.append(posterior.fit(z, linears, reduced, rows).objective)
    return float(np.mean(norms))


def _first_count(model: Model, plan: Plan, most: int) -> int:
    if model.observations:
        return fitted_on(model)
    return most if plan.dense else _FEWEST // (4 if model.dimension == 1 else 1)


class Equations:
    """A problem on ``count`` of its points; by default on as few as resolve its solution, or all if it is dense.

    A stepped problem is represented by its first step. With ``fitting``, the lengthscales that an inverse problem
    fits in any case are left to it.
    """

    def __init__(
        self,
        comm: Comm,
        model: Model,
        plan: Plan,
        samples: Samples,
        count: int | None,
        fitting: bool = False,
    ) -> None:
        self._comm, self._model, self._quiet = comm, model, Progress(rank=-1)
        self._reference: Solved | None = None
        self._scorer: Scorer | None = None
        if model.observations and model.problem.learning.loss == "kernel-flow":
            raise InputError(
                "Kernel Flow has no term for noise, so it cannot score observations. Remove learning.loss."
            )
        most = comm.allreduce(len(samples.identity))
        paths = open_paths(model, fitting)
        self._count = min(most, count or _first_count(model, plan, most))
        plan.memory.check(
            self._count, "dense" if plan.dense else "direct"
        )  # The determinant needs a factor.
        while True:
            self._samples = (
                thinned(comm, model, plan, samples, self._count) if self._count < most else samples
            )
            self._levels: dict[bytes, Collocation] = {}
            if not paths or model.observations or self._resolves(plan):
                break
            if (
                count
                or self._count == most
                or not plan.memory.fits(more := min(most, 4 * self._count), "direct")
            ):
                break
            self._count = more
        with together(comm):
            self.question = self._question(plan, paths)

    def _level(self, plan: Plan) -> Collocation:
        """The ordering follows the lengthscales' ratios. The last is kept, since most candidates share it."""
        if (key := plan.metric.unit.round(5).tobytes()) not in self._levels:
            level = discretise(self._comm, self._model, plan, self._samples, self._quiet)
            if time := self._model.problem.time:
                step = time.step or time.end / 100
                level.bind(step, self._model.stage_inputs(1 / step, initial_values(level)[1]))
            self._levels = {key: level}
        return self._levels[key]

    def _resolves(self, plan: Plan) -> bool:
        """Solve with the default kernel, which gives the candidates their start and the unknowns their sizes."""
        with suppress(GpmpiError):
            self._reference, error = solve_steady(self._level(plan), plan, self._quiet)
            return self._reference.relative(error) < _RESOLVED
        return False

    def _amplitudes(self, plan: Plan) -> list[Range]:
        """Hold the amplitudes that are left out, and search the others, but for one if a common factor is free."""
        names, ranges = self._model.unknowns, []
        kernels = (
            [field.kernel for field in self._reference.fields] if self._reference else plan.kernels
        )
        anchored = any(keys.amplitude != "learn" for keys in plan.keys)
        for name, keys, kernel in zip(names, plan.keys, kernels, strict=True):
            size, own = kernel.amplitude, len(names) > 1 or name in self._model.problem.kernel.of
            path = f"{name}.amplitude" if own else "amplitude"
            if keys.amplitude == "learn" and anchored:
                ranges.append(geometric(path, size / 4096, size * 4096, 49, size, 4))
            elif keys.amplitude == "learn" or (keys.amplitude is None and len(names) > 1):
                ranges.append(Range(path, [size]))
                anchored = True
        return ranges

    def _question(self, plan: Plan, paths: list[str]) -> Question:
        model, keys = self._model, self._model.problem.learning
        sizes, ranges = dict(zip(model.region.names, domain_sizes(model).tolist(), strict=True)), []
        pitch = pitch_of((model.region.high - model.region.low) / domain_sizes(model), self._count)
        for path in (path for path in paths if not path.endswith("amplitude")):
            owners = [k for k, name in enumerate(model.unknowns) if path.split(".")[0] == name]
            owners = owners or list(range(len(model.unknowns)))
            gaussian = any(plan.kernels[k].family == "gaussian" for k in owners)
            orders = [highest_order(model, model.unknowns[k]) for k in owners]
            ranges.append(range_of(path, keys, sizes, pitch, gaussian, orders))
        if model.observations:
            return Question("bayes", ranges, self._count, rescale=False)
        amplitudes = [own.amplitude for own in plan.keys]
        rescale = "learn" in amplitudes and set(amplitudes) <= {"learn", None}
        loss = "profiled" if rescale and keys.loss == "bayes" else keys.loss
        return Question(loss, ranges + self._amplitudes(plan), self._count, rescale)

    def _evidence(self, plan: Plan) -> tuple[list[Kernel], Evidence]:
        level, settings, keys = self._level(plan), plan.settings, self._model.problem.learning
        if self._model.observations:
            estimate = calibrated(level, plan, self._quiet)
            # Judged by the default kernel, so that all candidates have the same loss.
            usual = Plan.of(self._comm, self._model, Kernels(family=plan.kernels[0].family))
            self._scorer = self._scorer or choose_scorer(level, usual, estimate.z)
            return estimate.kernels, self._scorer(level, estimate.kernels, plan, estimate.z)
        if keys.loss == "kernel-flow" and not (settings.neighbours or settings.rho):
            # It is the small difference of two norms, so each must be closer.
            plan = replace(
                plan,
                pattern=replace(
                    plan.pattern, neighbours=4 * plan.pattern.typical(self._model.dimension)
                ),
            )
        stopping = Stopping(settings.tolerance or 1e-5, min(settings.max_steps, 25), settings.steps)
        solved = solve_level(
            level, None if plan.dense else self._reference, plan, stopping, self._quiet
        )
        kernels = [field.kernel for field in solved.fields]
        evidence = of_equations(level, kernels, plan, solved.iterate.z)
        if keys.loss == "kernel-flow":
            evidence = replace(
                evidence, thinned=_thinned_norm(solved, kernels, plan, keys.subsamples)
            )
        return kernels, evidence

    def trial(self, values: Values) -> Trial:
        try:
            kernels, evidence = self._evidence(
                Plan.of(self._comm, self._model, self._model.problem.kernel.filled(values))
            )
        except (ConvergenceError, InputError) as error:
            return Trial(values, reason=str(error))
        return Trial(values, evidence.losses(), evidence.scale, kernel_keys(self._model, kernels))


def open_paths(model: Model, fitting: bool) -> list[str]:
    """Return the keys of [kernel] that need a search."""
    fitted = ("amplitude", *["lengthscale"] * fitting) if model.observations else ()
    return [path for path in model.problem.kernel.unlearnt if path.split(".")[-1] not in fitted]
