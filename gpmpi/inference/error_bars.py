"""Posterior samples at the points, and error bars for a forward problem. All is collective."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.layout import State
from gpmpi.gp.prediction import Field
from gpmpi.inference.joint.misfit import before_observing
from gpmpi.parallel.collective import rms
from gpmpi.progress import Progress
from gpmpi.solver.forward import make_method
from gpmpi.solver.level import Level
from gpmpi.solver.plan import Plan
from gpmpi.solver.solved import Solved
from gpmpi.timing import phase


def with_samples(level: Level, fields: list[Field], draws: list[State], plan: Plan) -> list[Field]:
    """Return the fields with these posterior draws, less the solution."""
    layout = level.layout
    sampled = []
    for k, field in enumerate(fields):
        kept = [layout.functionals[k].index(functional) for functional in field.functionals]
        samples = np.stack([layout.table(draw.entries, k)[:, kept] for draw in draws], axis=2)
        samples[np.isnan(field.values)] = np.nan
        sampled.append(replace(field, samples=samples, neighbours=plan.reach))
    return sampled


def spread_of(level: Level, fields: list[Field]) -> Floats:
    """Return each field's RMS posterior deviation at the points."""
    samples = [field.samples[:, 0] for field in fields if field.samples is not None]
    return np.array([rms(level.comm, each[np.isfinite(each)]) for each in samples])


def _amplified(field: Field, scale: float) -> Field:
    assert field.samples is not None
    kernel = replace(field.kernel, amplitude=field.kernel.amplitude * scale)
    weights = None if field.weights is None else field.weights / scale**2
    return replace(field, kernel=kernel, weights=weights, samples=field.samples * scale)


def with_error_bars(
    solved: Solved, estimate: Floats, plan: Plan, progress: Progress
) -> list[Field]:
    """Add samples to a forward solution, with the amplitude that the likelihood prefers.

    That is too small where the equations have no source, or the solution is rough in one place. So
    the bars are never narrower, on average, than the error ``estimate`` from refinement.
    """
    level = solved.level
    linearisation = before_observing(level, solved.state)
    with closing(make_method(level, solved.kernels, plan, progress)) as method:
        step = method.step(linearisation)
        objective = method.objective(linearisation, step)
        with phase("samples"):
            draws = [method.draw(seed) for seed in range(level.model.samples)]
    fields = with_samples(level, solved.fields, draws, plan)
    spread = spread_of(level, fields)
    equations = level.comm.allreduce(int(step.elimination.fixed.sum()))
    needed = estimate[spread > 0] / spread[spread > 0]
    scale = float(needed.max(initial=np.sqrt(objective / equations)))
    table = level.model.problem.kernel
    given = any(table.for_unknown(name).given("amplitude") for name in level.model.unknowns)
    return fields if given or scale == 0 else [_amplified(field, scale) for field in fields]
