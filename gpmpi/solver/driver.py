"""From a problem to its solution. All is collective."""

import time
from typing import Any

import numpy as np
from mpi4py import MPI
from threadpoolctl import threadpool_limits

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sampling import sample
from gpmpi.geometry.sequences import kronecker
from gpmpi.language.formula import Formula
from gpmpi.language.jumps import refuse_steep_coefficients
from gpmpi.language.symbols import symbols_in
from gpmpi.model import Model
from gpmpi.parallel.collective import Comm, largest, mean, rms, together, total
from gpmpi.parallel.resources import peak_memory_mb
from gpmpi.posedness import check_boundary
from gpmpi.problem import Problem
from gpmpi.progress import Progress
from gpmpi.solution import Snapshot, Solution
from gpmpi.solver.collocation import Collocation, make_groups
from gpmpi.solver.grading import grading
from gpmpi.solver.levels import Solved, solve_steady
from gpmpi.solver.plan import Plan, kernel_keys
from gpmpi.solver.singularities import singular_distance
from gpmpi.spatial.cloud import Partition
from gpmpi.spatial.ordering import maximin


def prepare(comm: Comm, problem: Problem) -> tuple[Model, Plan, Samples]:
    """Do everything that can refuse a problem cheaply, up to making this rank's share of the points."""
    with together(comm):
        model = Model(problem)
    plan = Plan.of(comm, model)
    plan.memory.check(problem.points.count, plan.solver_for(problem.points.count))
    samples = sample(comm, model.region, problem.points, model.density, model.selectors)
    on_part = count_by_part(comm, model, samples)
    edge = comm.allreduce(int((samples.parts[:, 0] >= 0).sum()))
    if comm.allreduce(len(samples.parts)) == edge:
        raise InputError("No point falls inside the domain, which is too thin for so few. Raise points.count.")
    with together(comm):
        extent = model.region.high - model.region.low
        probes = model.region.low + np.round(16 * kronecker(np.arange(600), model.dimension)) / 16 * extent
        check_boundary(model, on_part, probes[model.region.contains(probes)])
        sloped = any(symbol.name.startswith("normal:") for symbol in symbols_in(e.residual for e in model.everything))
        if sloped and not getattr(model.region.outer, "has_normals", True):
            raise InputError(
                f"dn() needs normals, and {problem.domain.file} has none. Add the columns nx, ny (and nz)."
            )
    return model, plan, samples


def count_by_part(comm: Comm, model: Model, samples: Samples) -> Floats:
    return total(comm, np.bincount(samples.parts[samples.parts >= 0], minlength=len(model.region.parts)).astype(float))


def discretise(comm: Comm, model: Model, plan: Plan, samples: Samples, progress: Progress) -> Collocation:
    with progress.phase("partition"):
        partition = Partition(comm, plan.metric, samples.coordinates, samples.identity, 1 if plan.dense else None)
        samples = samples.map(partition.move)
    with progress.phase("data"):
        groups = make_groups(comm, model, samples)
    with progress.phase("ordering"):
        cloud, ordering = partition.cloud, maximin(partition.cloud)
        level = Collocation(model, cloud, ordering, groups, *grading(model, cloud, ordering), np.empty(len(cloud)))
        level.singular_distance[:] = singular_distance(level, samples)
    if model.scope.fluxes:
        steps = level.spacing[:, None] * plan.metric.unit
        with together(comm):
            refuse_steep_coefficients(model.scope, cloud.coordinates, steps, model.region.contains)
    return level


def exact_values(comm: Comm, model: Model, coordinates: Floats) -> Floats:
    """Return the values of [exact], a column for each entry."""
    with together(comm):
        values = model.scope.evaluate(Formula(model.exact.values()), coordinates)
        for point, k in np.argwhere(~np.isfinite(values))[:1]:
            where = model.region.describe(coordinates[point])
            raise InputError(f"exact.{list(model.exact)[k]} is not finite at {where}. Correct it.")
    return values


def _errors(comm: Comm, model: Model, snapshot: Snapshot) -> dict[str, dict[str, float]]:
    exact, errors = exact_values(comm, model, snapshot.cloud.coordinates), {}
    for name, truth in zip(model.exact, exact.T, strict=True):
        error = snapshot.fields[k := model.unknowns.index(name)].values[:, 0] - truth
        error = np.abs(error - mean(comm, error) * (k in model.floating))
        errors[name] = {"rms": rms(comm, error), "max": largest(comm, error)}
    return errors


def _note_corners(solved: Solved, progress: Progress) -> None:
    """Say where conditions that meet disagree, and which was used."""
    level, reduced, found = solved.level, solved.iterate.reduced, []
    size = largest(
        level.comm, np.abs(level.layout.values(solved.iterate.z)) / [f.kernel.amplitude for f in solved.fields]
    )
    for group, unmet in zip(level.groups, reduced.unmet, strict=True):
        for point, row in np.argwhere(unmet[:, : group.rule.conditions] > 1e-6 * size)[:1]:
            where = level.model.region.describe(level.cloud.coordinates[group.points[point]])
            used = [label for label, on in zip(group.rule.labels, unmet[point] == 0, strict=True) if on]
            found.append(f"at {where}, {group.rule.labels[row]} disagrees with {used[0]}, which was used")
    for message in sorted(set().union(*level.comm.allgather(found)))[:8]:
        progress.note(message)


def solve(problem: Problem, comm: Comm | None = None, **tables: Any) -> Solution:
    """Solve ``problem`` on all ranks of ``comm`` (by default the world). Collective.

    ``tables`` replace keys of the problem, as in ``points=10_000`` or ``solver={"rho": 4}``.
    Raises InputError or ConvergenceError, on every rank.
    """
    comm = MPI.COMM_WORLD if comm is None else comm
    progress = Progress(comm.rank)
    with progress.phase("setup"):
        model, plan, samples = prepare(comm, problem.updated(**tables) if tables else problem)
        exact_values(comm, model, samples.coordinates[:100_000])
    began = time.perf_counter()
    with threadpool_limits(1 if comm.size > 1 else None):
        level = discretise(comm, model, plan, samples, progress)
        del samples
        count = level.cloud.count
        progress.say(f"{count:,} points on {comm.size} rank{'s' * (comm.size > 1)}; method: {plan.describe(count)}")
        solved, estimate = solve_steady(level, plan, progress)
    progress.seconds["solve"] = time.perf_counter() - began
    _note_corners(solved, progress)
    snapshot = Snapshot(level.cloud, solved.fields)
    summary = {
        "points": count,
        "ranks": comm.size,
        "method": "dense" if plan.dense else "sparse",
        "newton_steps": solved.iterate.steps,
        "krylov_iterations": progress.krylov_iterations,
        "nonzeros": comm.allgather(solved.nonzeros),
        "error_estimate": dict(zip(model.unknowns, estimate.tolist(), strict=True)),
        **({"errors": _errors(comm, model, snapshot)} if model.exact else {}),
        "kernel": kernel_keys(model, [field.kernel for field in solved.fields]),
        "parameters": {},
        "seconds": progress.slowest(comm),
        "peak_memory_mb": comm.allgather(peak_memory_mb()),
    }
    return Solution(comm, model, [snapshot], summary)
