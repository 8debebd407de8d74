"""From a problem to its equations at ordered points. All is collective."""

from dataclasses import replace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sampling import sample
from gpmpi.geometry.sequences import kronecker
from gpmpi.inputs.problem import Problem
from gpmpi.language.steepness import lost_share
from gpmpi.language.symbols import jets_in, symbols_in
from gpmpi.model.model import Model
from gpmpi.model.posedness import check_boundary
from gpmpi.model.reading import read_model
from gpmpi.parallel.collective import Comm, largest, together, total
from gpmpi.progress import Progress
from gpmpi.solver.collocation import Collocation, make_groups
from gpmpi.solver.grading import grading
from gpmpi.solver.levels import Solved
from gpmpi.solver.peaks import missed_share
from gpmpi.solver.plan import Plan
from gpmpi.solver.singularities import singular_distance
from gpmpi.spatial.cloud import Partition
from gpmpi.spatial.ordering import maximin

_SHARES_OF_THE_RUN = (
    0.0,
    0.23,
    0.51,
    0.76,
    1.0,
)  # At which coefficients are checked; uneven, for periodic ones.


def prepare(comm: Comm, problem: Problem) -> tuple[Model, Plan, Samples]:
    """Do everything that can refuse a problem cheaply, up to making this rank's share of the points."""
    with together(comm):
        model = read_model(problem)
        model.refuse_jumps()
    plan = Plan.of(comm, model)
    plan.memory.check(problem.points.count, plan.solver_for(problem.points.count))
    samples = sample(comm, model.region, problem.points, model.density, model.selectors)
    on_part = count_by_part(comm, model, samples)
    edge = comm.allreduce(int((samples.parts[:, 0] >= 0).sum()))
    if comm.allreduce(len(samples.parts)) == edge:
        raise InputError(
            "No point falls inside the domain, which is too thin for so few. Raise points.count."
        )
    with together(comm):
        extent = model.region.high - model.region.low
        probes = (
            model.region.low
            + np.round(16 * kronecker(np.arange(600), model.dimension)) / 16 * extent
        )
        check_boundary(model, on_part, model.at_time(probes[model.region.contains(probes)]))
        sloped = any(
            symbol.name.startswith("normal:")
            for symbol in symbols_in(e.residual for e in model.everything)
        )
        if sloped and not getattr(model.region.outer, "has_normals", True):
            raise InputError(
                f"dn() needs normals, and {problem.domain.file} has none. Add the columns nx, ny (and nz)."
            )
    return model, plan, samples


def count_by_part(comm: Comm, model: Model, samples: Samples) -> Floats:
    return total(
        comm,
        np.bincount(samples.parts[samples.parts >= 0], minlength=len(model.region.parts)).astype(
            float
        ),
    )


def thinned(comm: Comm, model: Model, plan: Plan, samples: Samples, count: int) -> Samples:
    """Return the ``count`` points that a coarser level would keep."""
    partition = Partition(comm, plan.metric, samples.coordinates, samples.identity)
    tier = grading(model, partition.cloud, maximin(partition.cloud))[0]
    return samples.map(partition.move).subset(tier < count)


def _times_to_check(model: Model) -> list[float | None]:
    """Return several times if a differentiated coefficient changes with time. Else the end, as None, is enough."""
    scope = model.scope
    fluxes = [flux for flux, _, _ in scope.fluxes]
    tables_in_time = any(
        model.dimension in scope.sources[jet.field].axes for jet in jets_in(fluxes, scope.sources)
    )
    if model.problem.time and (tables_in_time or scope.coordinates[-1] in symbols_in(fluxes)):
        return [share * model.problem.time.end for share in _SHARES_OF_THE_RUN]
    return [None]


def _lost(level: Collocation, plan: Plan) -> float:
    model = level.model
    steps = level.spacing[:, None] * plan.metric.unit
    shares = []
    with together(level.comm):
        for time in _times_to_check(model):
            at = model.at_time(level.cloud.coordinates, time)
            padded = np.pad(steps, [(0, 0), (0, at.shape[1] - model.dimension)])
            shares.append(lost_share(model.scope, at, padded, model.contains))
    return largest(level.comm, np.array(shares))


def discretise(
    comm: Comm, model: Model, plan: Plan, samples: Samples, progress: Progress
) -> Collocation:
    with progress.phase("partition"):
        partition = Partition(
            comm, plan.metric, samples.coordinates, samples.identity, 1 if plan.dense else None
        )
        samples = samples.map(partition.move)
    with progress.phase("data"):
        groups = make_groups(comm, model, samples)
    with progress.phase("ordering"):
        cloud, ordering = partition.cloud, maximin(partition.cloud)
        level = Collocation(
            model, cloud, ordering, groups, *grading(model, cloud, ordering), np.empty(len(cloud))
        )
        level.singular_distance[:] = singular_distance(level, samples)
    lost = max(_lost(level, plan) if model.scope.fluxes else 0.0, missed_share(level))
    return replace(level, lost=lost) if lost else level


def note_corners(solved: Solved, progress: Progress) -> None:
    """Say where conditions that meet disagree, and which was used."""
    level, reduced, found = solved.level, solved.iterate.reduced, []
    size = largest(
        level.comm,
        np.abs(level.layout.values(solved.iterate.z)) / [f.kernel.amplitude for f in solved.fields],
    )
    for group, unmet in zip(level.groups, reduced.unmet, strict=True):
        for point, row in np.argwhere(unmet[:, : group.rule.conditions] > 1e-6 * size)[:1]:
            where = level.model.region.describe(level.cloud.coordinates[group.points[point]])
            used = [
                label for label, on in zip(group.rule.labels, unmet[point] == 0, strict=True) if on
            ]
            found.append(
                f"at {where}, {group.rule.labels[row]} disagrees with {used[0]}, which was used"
            )
    for message in sorted(set().union(*level.comm.allgather(found)))[:8]:
        progress.note(message)
