"""From a problem to its equations at ordered points. All is collective."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.geometry.samples import Samples
from gpmpi.geometry.sampling import sample
from gpmpi.geometry.sequences import kronecker
from gpmpi.inputs.problem import Points, Problem
from gpmpi.language.steepness import lost_share
from gpmpi.language.symbols import jets_in, symbols_in
from gpmpi.model.model import Model
from gpmpi.model.posedness import check_boundary
from gpmpi.model.reading import read_model
from gpmpi.model.sought import trial_fields
from gpmpi.parallel.collective import Comm, largest, together, total
from gpmpi.solver.anchors import with_cancellations
from gpmpi.solver.grading import Density, grade
from gpmpi.solver.level import Group, Level, make_groups
from gpmpi.solver.peaks import missed_share
from gpmpi.solver.plan import Plan
from gpmpi.solver.singularities import singular_distance
from gpmpi.solver.twins import Twins, zoned_maximin
from gpmpi.spatial.cloud import Cloud, Partition
from gpmpi.spatial.ordering import maximin
from gpmpi.spatial.spacing import Spacing
from gpmpi.timing import phase

# Of the run: where coefficients are checked. They are uneven, so as not to miss a periodic one.
_SHARES_OF_THE_RUN = (0.0, 0.23, 0.51, 0.76, 1.0)
_ON_A_BEAM = 80  # Points for each zone.
_TO_FOLLOW = {1: 120, 2: 1200, 3: 2000}  # By dimension: the points that a stepped run starts from.
_PROBES = 600  # Where the type of the equations is tested.
_PROBE_GRID = 16  # They are rounded to so many cells a side, which puts some on the boundary.


def check_conditions(model: Model, on_part: Floats) -> bool:
    """Do as ``check_boundary`` does, and refuse normals that the domain lacks. Not collective."""
    region = model.region
    fractions = np.round(_PROBE_GRID * kronecker(np.arange(_PROBES), model.dimension)) / _PROBE_GRID
    probes = region.low + fractions * (region.high - region.low)
    is_known = check_boundary(model, on_part, model.at_time(probes[region.contains(probes)]))
    symbols = symbols_in(equation.residual for equation in model.everything)
    if any(symbol.name.startswith("normal:") for symbol in symbols) and not region.has_normals:
        raise InputError(
            f"dn() needs normals, and {model.problem.domain.file} has none. Add the columns nx, ny "
            "(and nz)."
        )
    return is_known


def first_points(model: Model) -> Points:
    """Return the keys of the even points, with a count. Not collective.

    A beam's equation would be singular in float64 on the usual number of points along a line.
    """
    keys = model.problem.points
    count = keys.even
    if model.follows:
        count = _TO_FOLLOW[model.dimension]
    elif model.dimension == 1 and model.order(model.equations) > 2 and not model.evolution:
        count = _ON_A_BEAM * len(model.materials)
    return keys.model_copy(update={"count": keys.count or min(keys.even, count)})


def prepare(comm: Comm, problem: Problem) -> tuple[Model, Plan, Samples]:
    """Do all that can refuse a problem cheaply, up to making this rank's share of the points.

    Raises InputError if the problem is badly stated or would not fit in memory.
    """
    with together(comm):
        model = read_model(problem)
        model.refuse_jumps()
    plan = Plan.of(comm, model)
    if plan.dense or not model.observations:  # A fit checks once it has chosen its way.
        plan.memory.check(problem.points.even, plan.solver_for(problem.points.even))
    samples = sample(comm, model.region, first_points(model), model.density, model.selectors)
    on_part = count_by_part(comm, model, samples)
    if comm.allreduce(int((samples.parts[:, 0] < 0).sum())) == 0:
        raise InputError(
            "No point falls inside the domain, which is too thin for so few. Raise points.count."
        )
    with together(comm):
        check_conditions(model, on_part)
    return with_cancellations(comm, model, samples), plan, samples


def count_by_part(comm: Comm, model: Model, samples: Samples) -> Floats:
    """Return the number of points on each part, over all ranks: shape (zones, parts)."""
    counts = np.zeros((len(model.materials), len(model.region.parts)))
    point, side = np.nonzero(samples.parts >= 0)
    np.add.at(counts, (samples.zones[point], samples.parts[point, side]), 1)
    return total(comm, counts)


def thinned(comm: Comm, model: Model, plan: Plan, samples: Samples, count: int) -> Samples:
    """Return the ``count`` points that a coarser level would keep."""
    partition = Partition(comm, plan.metric, samples.coordinates, samples.identity)
    grading = grade(model.region, model.density, partition.cloud, maximin(partition.cloud))
    return samples.map(partition.move).subset(grading.tier < count)


def _times_to_check(model: Model) -> list[float | None]:
    """Return several times if a differentiated coefficient changes with time, or else None."""
    scope = model.scope
    if model.problem.time is None:
        return [None]
    fluxes = [flux for flux, _, _ in scope.fluxes]
    tables = [scope.sources[jet.field] for jet in jets_in(fluxes, scope.sources)]
    tables_in_time = any(model.dimension in table.axes for table in tables)
    if tables_in_time or scope.coordinates[-1] in symbols_in(fluxes):
        return [share * model.problem.time.end for share in _SHARES_OF_THE_RUN]
    return [None]


def _lost_in_coefficients(level: Level) -> float:
    model = level.model
    # A field that is sought is smooth, and only the solution's error tells whether it is resolved.
    sought = trial_fields(model.scope)
    given = [flux for flux in dict.fromkeys(model.scope.fluxes) if not jets_in(flux[:1], sought)]
    if not given:
        return 0.0
    steps = level.spacing[:, None] * level.cloud.metric.unit
    operands, axes, origins = zip(*given, strict=True)
    shares = []
    with together(level.comm):
        for zone, time in product(range(len(model.materials)), _times_to_check(model)):
            own = level.cloud.own_zones == zone
            at = model.at_time(level.cloud.coordinates[own], time)
            padded = np.pad(steps[own], [(0, 0), (0, at.shape[1] - model.dimension)])
            fluxes = zip(model.materials.in_zone(operands, zone), axes, origins, strict=True)
            shares.append(
                lost_share(model.scope, fluxes, at, padded, partial(model.contains, zone=zone))
            )
    return largest(level.comm, np.array(shares))


def _with_twins(
    model: Model, cloud: Cloud, samples: Samples, groups: list[Group]
) -> tuple[Cloud, Samples, list[Group], Twins]:
    """Give each place a point in each of its zones."""
    zones = np.full((len(cloud), max(len(group.rule.zones) for group in groups)), -1, np.int32)
    for group in groups:
        zones[group.points, : len(group.rule.zones)] = group.rule.zones
    twins = Twins(zones)
    points = twins.samples(model.region, samples)
    cloud = Cloud(
        cloud.comm, cloud.metric, points.coordinates, cloud.keys[twins.place], twins.zones
    )
    return (
        cloud,
        points,
        [replace(group, points=twins.first[group.points]) for group in groups],
        twins,
    )


def ordered(
    comm: Comm,
    model: Model,
    plan: Plan,
    samples: Samples,
    placed_by: Density | Spacing | None = None,
) -> Level:
    """Share out the points, order them, and evaluate the data at them.

    They were placed by a density, by default the model's, or by the spacing of a refinement. Raises
    InputError if the data are not finite there.
    """
    with phase("partition"):
        ranks = 1 if plan.dense else comm.size
        partition = Partition(comm, plan.metric, samples.coordinates, samples.identity, ranks)
        samples = samples.map(partition.move)
    with phase("data"):
        groups = make_groups(comm, model, samples)
    with phase("ordering"):
        cloud = partition.cloud
        twins = None
        if len(model.materials) > 1:
            cloud, samples, groups, twins = _with_twins(model, cloud, samples, groups)
        ordering = zoned_maximin(cloud, len(model.materials))
        grading = grade(model.region, placed_by or model.density, cloud, ordering, twins)
        level = Level.of(model, cloud, ordering, grading, groups)
        if isinstance(placed_by, Spacing):
            level = replace(level, is_refined=True)
            if model.dimension < 3:  # An edge cannot be graded deeply enough to do without weights.
                return level
        return replace(level, singular_distance=singular_distance(level, samples))


def with_losses(level: Level) -> Level:
    """Note how much of the data falls between the points, or raise InputError if that is much."""
    return replace(level, lost=max(_lost_in_coefficients(level), missed_share(level)))


def discretise(
    comm: Comm, model: Model, plan: Plan, samples: Samples, density: Density | None = None
) -> Level:
    """Return the level on points that stay as they are. It raises as ``with_losses`` does."""
    return with_losses(ordered(comm, model, plan, samples, density))
