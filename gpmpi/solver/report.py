"""The figures that a solve reports. All is collective."""

from typing import Any, NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.gp.prediction import Field
from gpmpi.language.formula import Formula
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, largest, mean, rms, together
from gpmpi.parallel.resources import peak_memory_mb
from gpmpi.progress import Progress
from gpmpi.results.solution import Snapshot
from gpmpi.solver.plan import kernel_keys


def exact_values(
    comm: Comm, model: Model, coordinates: Floats, time: float | None = None
) -> Floats:
    """Return the values of [exact], a column for each entry; by default at the end."""
    with together(comm):
        values = model.scope.evaluate(
            Formula(model.exact.values()), model.at_time(coordinates, time)
        )
        for point, k in np.argwhere(~np.isfinite(values))[:1]:
            where = model.region.describe(coordinates[point])
            raise InputError(f"exact.{list(model.exact)[k]} is not finite at {where}. Correct it.")
    return values


def _errors(model: Model, snapshot: Snapshot) -> dict[str, dict[str, float]]:
    comm, errors = snapshot.cloud.comm, {}
    for name, truth in zip(
        model.exact,
        exact_values(comm, model, snapshot.cloud.coordinates, snapshot.time).T,
        strict=True,
    ):
        error = snapshot.fields[k := model.unknowns.index(name)].values[:, 0] - truth
        error = np.abs(error - mean(comm, error) * (k in model.floating))
        errors[name] = {"rms": rms(comm, error), "max": largest(comm, error)}
    return errors


class Findings(NamedTuple):
    """What a solve gives: ``nonzeros`` is this rank's, and ``extra`` holds more for the summary."""

    fields: list[Field]
    estimate: Floats
    newton_steps: int
    krylov_iterations: list[int]
    nonzeros: int
    extra: dict[str, Any]


def summarise(
    model: Model, snapshot: Snapshot, found: Findings, progress: Progress
) -> dict[str, Any]:
    comm = snapshot.cloud.comm
    return {
        "points": snapshot.cloud.count,
        "ranks": comm.size,
        "method": "sparse" if snapshot.fields[0].weights is None else "dense",
        "newton_steps": found.newton_steps,
        "krylov_iterations": found.krylov_iterations.copy(),
        "nonzeros": comm.allgather(found.nonzeros),
        "error_estimate": dict(zip(model.unknowns, found.estimate.tolist(), strict=True)),
        **({"errors": _errors(model, snapshot)} if model.exact else {}),
        "kernel": kernel_keys(model, [field.kernel for field in snapshot.fields]),
        "parameters": {},
        "seconds": progress.slowest(comm),
        "peak_memory_mb": comm.allgather(peak_memory_mb()),
        **found.extra,
    }
