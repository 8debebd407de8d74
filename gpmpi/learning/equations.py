"""Trying kernels on a problem: solve it with each, and score the equations linearised there."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import reduce

import numpy as np

from gpmpi.arrays import Flags, scramble, uniform
from gpmpi.errors import ConvergenceError, GpmpiError, InputError
from gpmpi.geometry.samples import Samples
from gpmpi.gp.evidence import Evidence
from gpmpi.gp.kernels import Kernel
from gpmpi.inference.joint.calibrate import (
    Scorer,
    calibrated,
    choose_scorer,
    fitted_on,
    of_equations,
)
from gpmpi.inference.joint.misfit import before_observing
from gpmpi.inference.joint.priors import Priors
from gpmpi.inputs.problem import Kernels
from gpmpi.learning.choice import Question
from gpmpi.learning.ranges import geometric, pitch_of, range_of
from gpmpi.learning.search import Range, Trial, Values
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, together
from gpmpi.progress import QUIET
from gpmpi.solver.approach import Rule
from gpmpi.solver.discretise import discretise, thinned
from gpmpi.solver.forward import make_method, solve_level, solve_steady
from gpmpi.solver.grading import level_counts
from gpmpi.solver.level import Level, Tangent
from gpmpi.solver.plan import Plan, domain_sizes, highest_order, kernel_keys
from gpmpi.solver.solved import Solved
from gpmpi.solver.stopping import Converged, FixedSteps
from gpmpi.stepping.initial import initial_values

_FEWEST = 1000  # Points in the coarse subset,
_FEWEST_IN_1D = 250
_RESOLVED = 0.01  # and its error, relative to the solution.
_TOLERANCE = 1e-5  # Of a candidate's solution, which is only linearised about.
_MOST_STEPS = 25  # A candidate that needs more is a poor one.
_FIRST_STEP = 0.01  # Of the run, where no step is given.
_FLOW_NEIGHBOURS = 4  # Times the usual. Kernel Flow is the small difference of two norms.
_AMPLITUDE_RANGE = 4096  # Either way from an unknown's size, in steps of √2.
_AMPLITUDES = 49
_AMPLITUDE_STRIDE = 4


def _half(level: Level, number: int) -> Flags:
    """Choose half the interior points by where they are, so that all kernels meet the same half."""
    bits = level.cloud.coordinates[level.groups[0].points].view(np.int64)
    identity = reduce(lambda mixed, column: scramble(mixed) ^ column, bits.T)
    return uniform(identity, number) < 0.5


def _thinned_norm(solved: Solved, plan: Plan, subsamples: int) -> float:
    """Return the mean norm without the equations at half the interior points.

    One factor serves all the halves.
    """
    level = solved.level
    whole = before_observing(level, solved.state)
    inside, *edges = whole.tangents
    norms = []
    with closing(make_method(level, solved.kernels, plan, QUIET)) as method:
        method.step(whole)  # So that the factor measures every equation.
        for number in range(subsamples):
            kept = _half(level, number)
            thin = Tangent(*((part.T * kept).T for part in inside))
            halved = replace(whole, tangents=[thin, *edges])
            norms.append(method.objective(halved, method.step(halved)))
    return float(np.mean(norms))


def _counts_to_try(model: Model, plan: Plan, most: int) -> list[int]:
    if model.observations:
        return [min(most, fitted_on(model))]
    fewest = _FEWEST_IN_1D if model.dimension == 1 else _FEWEST
    if plan.dense or most <= fewest:
        return [most]
    finer = level_counts(most, model.dimension, 2 * fewest)
    return [fewest, *(count for count in finer if plan.memory.fits(count, "direct"))]


class Equations:
    """A problem on ``count`` of its points, on which kernels can be tried. All is collective.

    By default it has as few points as resolve its solution, or all if it is dense. A stepped
    problem is represented by its first step. With ``fitting``, the lengthscales that an inverse
    problem fits in any case are left to it.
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
        if model.observations and model.problem.learning.loss == "kernel-flow":
            raise InputError(
                "Kernel Flow has no term for noise, so it cannot score observations. Remove "
                "learning.loss."
            )
        if model.observations and model.evolution:
            raise InputError(
                "A fit with [time] finds its own kernels, so there is nothing to learn first. "
                "Run it."
            )
        self._comm = comm
        self._model = model
        self._guess = plan.guess
        self._reference: Solved | None = None
        self._scorer: Scorer | None = None
        most = comm.allreduce(len(samples.identity))
        paths = open_paths(model, fitting)
        counts = [min(most, count)] if count else _counts_to_try(model, plan, most)
        # The determinant needs a factorisation.
        plan.memory.check(counts[0], "dense" if plan.dense else "direct")
        for points in counts:
            self._count = points
            self._samples = (
                thinned(comm, model, plan, samples, points) if points < most else samples
            )
            self._levels: dict[bytes, Level] = {}
            if not paths or model.observations or self._resolves(plan):
                break
        with together(comm):
            self.question = self._question(plan, paths)

    def _level(self, plan: Plan) -> Level:
        """The ordering follows the lengthscales' ratios. Most candidates share the last one."""
        ratios = plan.metric.unit.round(5).tobytes()
        if ratios not in self._levels:
            level = discretise(self._comm, self._model, plan, self._samples)
            time = self._model.problem.time
            if time is not None:
                step = time.step or _FIRST_STEP * time.end
                level = level.at_stage(step, 1 / step, initial_values(level)[1])
            self._levels = {ratios: level}
        return self._levels[ratios]

    def _resolves(self, plan: Plan) -> bool:
        """Solve with the default kernel, which gives the candidates their start and their sizes."""
        with suppress(GpmpiError):
            self._reference, error = solve_steady(self._level(plan), plan, QUIET)
            return self._reference.relative(error) < _RESOLVED
        return False

    def _amplitudes(self, plan: Plan) -> list[Range]:
        """Hold the amplitudes that are left out. Search the others, but one if a factor is free."""
        names = self._model.unknowns
        kernels = self._reference.kernels if self._reference else plan.kernels
        anchored = any(keys.amplitude != "learn" for keys in plan.keys)
        ranges = []
        for name, keys, kernel in zip(names, plan.keys, kernels, strict=True):
            size = kernel.amplitude
            has_own_table = len(names) > 1 or name in self._model.problem.kernel.of
            path = f"{name}.amplitude" if has_own_table else "amplitude"
            if keys.amplitude == "learn" and anchored:
                ends = (size / _AMPLITUDE_RANGE, size * _AMPLITUDE_RANGE)
                ranges.append(geometric(path, *ends, _AMPLITUDES, size, _AMPLITUDE_STRIDE))
            elif keys.amplitude == "learn" or (keys.amplitude is None and len(names) > 1):
                ranges.append(Range(path, [size]))
                anchored = True
        return ranges

    def _range(self, plan: Plan, path: str) -> Range:
        model = self._model
        sizes = domain_sizes(model)
        pitch = pitch_of((model.region.high - model.region.low) / sizes, self._count)
        table = path.split(".")[0]
        owners = [table] if table in model.unknowns else model.unknowns
        kernels = [plan.kernels[model.unknowns.index(name)] for name in owners]
        gaussian = any(kernel.family == "gaussian" for kernel in kernels)
        orders = [highest_order(model, name) for name in owners]
        by_name = dict(zip(model.region.names, sizes.tolist(), strict=True))
        return range_of(path, model.problem.learning, by_name, pitch, gaussian, orders)

    def _question(self, plan: Plan, paths: list[str]) -> Question:
        ranges = [self._range(plan, path) for path in paths if not path.endswith("amplitude")]
        if self._model.observations:
            return Question("bayes", ranges, self._count, rescale=False)
        amplitudes = {keys.amplitude for keys in plan.keys}
        rescale = "learn" in amplitudes and amplitudes <= {"learn", None}
        loss = self._model.problem.learning.loss
        if rescale and loss == "bayes":
            loss = "profiled"
        return Question(loss, ranges + self._amplitudes(plan), self._count, rescale)

    def _inverse_evidence(self, plan: Plan) -> tuple[list[Kernel], Evidence]:
        level = self._level(plan)
        estimate = calibrated(level, plan, QUIET)
        if self._scorer is None:  # Judged by the default kernel, so that all have the same loss.
            usual = Plan.of(self._comm, self._model, Kernels(family=plan.kernels[0].family))
            self._scorer = choose_scorer(level, usual, estimate.state)
        return estimate.kernels, self._scorer(level, plan, estimate.state, estimate.priors)

    def _forward_evidence(self, plan: Plan) -> tuple[list[Kernel], Evidence]:
        level = self._level(plan)
        settings = plan.settings
        keys = self._model.problem.learning
        if keys.loss == "kernel-flow" and not (settings.neighbours or settings.rho):
            neighbours = _FLOW_NEIGHBOURS * plan.pattern.typical(self._model.dimension)
            plan = replace(plan, pattern=replace(plan.pattern, neighbours=neighbours))
        steps = min(settings.max_steps, _MOST_STEPS)
        rule: Rule = Converged(self._count, settings.tolerance or _TOLERANCE, steps)
        if settings.steps:
            rule = FixedSteps(settings.steps)
        solved = solve_level(level, None if plan.dense else self._reference, plan, rule, QUIET)
        evidence = of_equations(level, plan, solved.state, Priors(solved.kernels, np.empty(0)))
        if keys.loss == "kernel-flow":
            evidence = replace(evidence, thinned=_thinned_norm(solved, plan, keys.subsamples))
        return solved.kernels, evidence

    def trial(self, values: Values) -> Trial:
        """Return the losses of the kernel that has these values, or why it has none."""
        model = self._model
        evidence_of = self._inverse_evidence if model.observations else self._forward_evidence
        try:
            plan = Plan.of(self._comm, model, model.problem.kernel.filled(values))
            kernels, evidence = evidence_of(replace(plan, guess=self._guess))
        except (ConvergenceError, InputError) as error:
            return Trial(values, reason=str(error))
        return Trial(values, evidence.losses(), evidence.scale, kernel_keys(model, kernels))


def open_paths(model: Model, fitting: bool) -> list[str]:
    """Return the keys of [kernel] that need a search, unless an inverse solve is ``fitting``."""
    if model.observations and model.evolution:
        return []
    fitted = set()
    if model.observations:
        fitted = {"amplitude", "lengthscale"} if fitting else {"amplitude"}
    return [path for path in model.problem.kernel.unlearnt if path.split(".")[-1] not in fitted]
