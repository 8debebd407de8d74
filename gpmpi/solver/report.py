"""The figures that a solve reports. All is collective."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.gp.prediction import Field
from gpmpi.language.formula import Formula
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, largest, together
from gpmpi.parallel.resources import peak_memory_mb
from gpmpi.progress import Progress
from gpmpi.results.outputs import Output, not_finite
from gpmpi.results.snapshot import Snapshot
from gpmpi.results.solution import Solution
from gpmpi.solver.plan import kernel_keys
from gpmpi.solver.singularities import DISAGREEMENT
from gpmpi.solver.solved import Solved
from gpmpi.timing import Stopwatch

_MOST_NOTES = 8  # The corners of a box.


def exact_values(
    comm: Comm, model: Model, coordinates: Floats, time: float | None = None
) -> Floats:
    """Return the values of [exact], a column for each entry; by default at the end.

    Raises InputError if one is not finite.
    """
    with together(comm):
        formula = Formula(model.exact.values())
        values = model.scope.evaluate(formula, model.at_time(coordinates, time))
        is_faulty = ~np.isfinite(values)
        if is_faulty.any():
            columns = [model.unknowns.index(name) for name in model.exact]
            is_faulty &= model.lives[model.region.zones.of(coordinates)][:, columns]
        if is_faulty.any():
            point, k = np.argwhere(is_faulty)[0]
            where = model.region.describe(coordinates[point])
            raise InputError(f"exact.{list(model.exact)[k]} is not finite at {where}. Correct it.")
    return values


def _errors(
    model: Model, snapshot: Snapshot, volumes: Floats | None, parameters: list[float]
) -> dict[str, dict[str, float]]:
    comm = snapshot.cloud.comm
    cloud = snapshot.cloud
    if volumes is None:
        volumes = np.ones(len(cloud))
    # On an interface each twin is compared with the limit from its own side.
    nudges = model.region.zones.within(cloud.coordinates, cloud.zones) - cloud.coordinates
    truths = exact_values(comm, model, cloud.coordinates + nudges, snapshot.time)
    if cloud.zones is not None:
        truths += truths - exact_values(comm, model, cloud.coordinates + 2 * nudges, snapshot.time)
    known = model.known_parts(cloud.coordinates, parameters, snapshot.time)
    errors = {}
    for name, truth in zip(model.exact, truths.T, strict=True):
        k = model.unknowns.index(name)
        lives = model.lives[cloud.own_zones, k]
        error = (snapshot.fields[k].values[:, 0] + known[:, k] - truth)[lives]
        shares = volumes[lives] / comm.allreduce(volumes[lives].sum())
        if k in model.floating:
            error -= comm.allreduce(shares @ error)
        rms = math.sqrt(comm.allreduce(shares @ np.square(error)))
        errors[name] = {"rms": rms, "max": largest(comm, np.abs(error))}
    return errors


def note_corners(solved: Solved, progress: Progress) -> None:
    """Say where conditions that meet disagree, and which was used."""
    level = solved.level
    amplitudes = [kernel.amplitude for kernel in solved.kernels]
    size = largest(level.comm, np.abs(solved.state.values) / amplitudes)
    messages = set()
    for group, unmet in zip(level.groups, solved.outcome.step.elimination.unmet, strict=True):
        rule = group.rule
        disagreeing = np.argwhere(unmet[:, : rule.conditions] > DISAGREEMENT * size)
        if len(disagreeing):
            point, row = disagreeing[0]
            where = level.model.region.describe(level.cloud.coordinates[group.points[point]])
            used = rule.labels[np.flatnonzero(unmet[point] == 0)[0]]
            messages.add(f"at {where}, {rule.labels[row]} disagrees with {used}, which was used")
    for message in sorted(set().union(*level.comm.allgather(messages)))[:_MOST_NOTES]:
        progress.note(message)


class Findings(NamedTuple):
    """What a solve gives. ``nonzeros`` is this rank's, and ``extra`` holds more for the summary."""

    fields: list[Field]
    estimate: Floats
    newton_steps: int
    krylov_iterations: list[int]
    nonzeros: int
    extra: dict[str, Any]
    volumes: Floats | None = None  # What each point stands for, unless they count alike.

    @classmethod
    def of(cls, solved: Solved, estimate: Floats, **extra: Any) -> "Findings":
        steps = len(solved.outcome.strides)
        iterations = solved.outcome.krylov_iterations
        volumes = solved.level.volumes
        return cls(solved.fields, estimate, steps, iterations, solved.nonzeros, extra, volumes)


def summarise(
    model: Model, snapshot: Snapshot, found: Findings, stopwatch: Stopwatch
) -> dict[str, Any]:
    """Return the summary that is stored with a result, and printed by ``gpmpi run --json``."""
    comm = snapshot.cloud.comm
    fitted = [each["value"] for each in found.extra.get("parameters", {}).values()]
    return {
        "points": snapshot.cloud.count,
        "ranks": comm.size,
        "method": "sparse" if snapshot.fields[0].weights is None else "dense",
        "newton_steps": found.newton_steps,
        "krylov_iterations": list(found.krylov_iterations),
        "nonzeros": comm.allgather(found.nonzeros),
        "error_estimate": dict(zip(model.unknowns, found.estimate.tolist(), strict=True)),
        **({"errors": _errors(model, snapshot, found.volumes, fitted)} if model.exact else {}),
        "kernel": kernel_keys(model, [field.kernel for field in snapshot.fields]),
        "parameters": {},
        "seconds": stopwatch.slowest(comm),
        "peak_memory_mb": comm.allgather(peak_memory_mb()),
        **found.extra,
    }


def with_outputs(
    solution: Solution, progress: Progress, known: dict[str, Output] | None = None
) -> Solution:
    """Add [outputs] to the solution's summary, and return it. One that is not finite is None.

    They are measured unless they are ``known``.
    """
    model = solution.model
    if not model.outputs:
        return solution
    found = known or solution.measured(model.outputs)
    outputs = solution.summary["outputs"] = {}
    for name, output in found.items():
        outputs[name] = output._asdict()
        if not np.isfinite(output).all():
            outputs[name] = dict.fromkeys(output._fields)
            progress.note(not_finite(name))
    return solution
