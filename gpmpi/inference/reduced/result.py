"""The solution of a reduced fit: the forward one, with all that was sought. Collective."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpmpi.gp.kernels import Functional
from gpmpi.gp.prediction import Field
from gpmpi.inference.reduced.posterior import Fitted
from gpmpi.language.algebra import entries
from gpmpi.parallel.collective import together
from gpmpi.progress import Progress
from gpmpi.results.snapshot import Snapshot
from gpmpi.results.solution import Solution
from gpmpi.solver.plan import kernel_keys
from gpmpi.solver.report import Findings, summarise, with_outputs
from gpmpi.timing import Stopwatch

_OF_THE_FORWARD_SOLVE = ("imbalance", "time", "time_steps", "moves", "pieces")


def _completed(fitted: Fitted, snapshot: Snapshot) -> Snapshot:
    """Return a forward snapshot with the sought fields, which share its smoothest kernel."""
    sought = fitted.sought
    model = sought.model
    cloud = snapshot.cloud
    fields = dict(zip(fitted.forward.model.unknowns, snapshot.fields, strict=True))
    smoothest = max(snapshot.fields, key=lambda field: field.kernel.nu)
    for name in model.sought:
        lives = model.lives[cloud.own_zones, model.unknowns.index(name)]
        values = np.where(lives, sought.values(name, cloud.coordinates), np.nan)
        value = (Functional.value(model.dimension),)
        fields[name] = Field(smoothest.kernel, value, values[:, None], smoothest.neighbours)
    return replace(snapshot, fields=[fields[name] for name in model.unknowns], state=None)


def _add_series(fitted: Fitted, outputs: dict[str, Any]) -> None:
    """Give the outputs of a stepped fit the forward run's series, with their deviations."""
    with together(fitted.forward.comm):
        times, deviations = fitted.draws.of_the_outputs()
    columns = iter(deviations.T)
    for name, value in fitted.sought.model.outputs.items():
        series = fitted.forward.summary["outputs"][name]["series"]
        errors = np.array(series["error"], float)
        spread = np.array([np.interp(series["t"], times, next(columns)) for _ in entries(value)])
        errors = np.hypot(errors, spread.T.reshape(errors.shape))
        errors[-1] = np.array(outputs[name]["error"], float)
        listed = np.where(np.isfinite(errors), errors.astype(object), np.array(None)).tolist()
        outputs[name]["series"] = series | {"error": listed}


def solution_of(
    fitted: Fitted, stopwatch: Stopwatch, progress: Progress, extra: dict[str, Any]
) -> Solution:
    """Return it, with ``extra`` keys in its summary."""
    forward = fitted.forward
    model = fitted.sought.model
    comm = forward.comm
    snapshots, between = (
        [_completed(fitted, snapshot) for snapshot in each]
        for each in (forward.snapshots, forward.between)
    )
    kept = {key: forward.summary[key] for key in _OF_THE_FORWARD_SOLVE if key in forward.summary}
    kernels = [
        fitted.kernels.get(name, field.kernel)
        for name, field in zip(model.unknowns, snapshots[-1].fields, strict=True)
    ]
    own = {
        "kernel": kernel_keys(model, kernels),
        "discretisation_error": forward.summary["error_estimate"],
    }
    found = Findings(
        fields=snapshots[-1].fields,
        estimate=np.array(list(fitted.draws.spreads.values())),
        newton_steps=0,
        krylov_iterations=forward.summary["krylov_iterations"],
        nonzeros=forward.summary["nonzeros"][comm.rank],
        extra=kept | own | fitted.summary | extra,
    )
    summary = summarise(model, snapshots[-1], found, stopwatch)
    draws = fitted.draws.snapshots(comm)
    solution = Solution(comm, model, snapshots, summary, between=between, draws=draws)
    if model.outputs:
        with_outputs(solution, progress)
        for name, output in summary["outputs"].items():
            by_the_points = forward.summary["outputs"][name]["error"]
            if output["value"] is not None and by_the_points is not None:
                output["error"] = np.hypot(output["error"], by_the_points).tolist()
        if model.evolution is not None:
            _add_series(fitted, summary["outputs"])
    summary["seconds"] = stopwatch.slowest(comm)
    return solution
