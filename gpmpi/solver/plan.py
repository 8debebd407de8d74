"""The settings of a solve, with every default filled in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.sparsity import Pattern
from gpmpi.inputs.problem import KernelKeys, Kernels, Solver
from gpmpi.model.model import Model
from gpmpi.model.priors import is_dense, make_kernel, stated
from gpmpi.parallel.collective import Comm, together
from gpmpi.solver.memory import Memory
from gpmpi.spatial.cloud import Metric

FITTED_ON = 700  # Points, for the kernels of an inverse problem.
_NEIGHBOURS = {1: 8, 2: 15, 3: 24}
_MULTIGRID_FROM = {2: 30_000, 3: 15_000}  # Points; below these the direct solver is as quick.
_LEAST_FOR_MULTIGRID = 1000


def highest_order(model: Model, name: str) -> int:
    """Return the highest order to which anything differentiates this unknown."""
    observed = (
        sum(jet.orders) for seen in model.observations for jet in seen.jets if jet.field == name
    )
    return max([model.order(model.everything, [name]), *observed])


def domain_sizes(model: Model) -> Floats:
    """Return the domain's longest side, in the unit of each coordinate."""
    region = model.region
    return np.max((region.high - region.low) / region.unit) * region.unit


def _kernel(model: Model, name: str, keys: KernelKeys, dense: bool) -> Kernel:
    order, inverse = highest_order(model, name), bool(model.observations)
    waves = (
        model.evolution is not None and max(model.evolution.orders) == 2
    )  # Smoother kernels make those less stable.
    # With an unknown coefficient, smooth priors on it and on the solution count the same smoothness twice.
    margin = 1.5 if model.seeks_fields else 2.5 if waves or inverse else 3.5
    usual_nu = max(min(order + margin, 6.5), order + 1.5, 2.5)
    usual_length = 0.2 if keys.family == "gaussian" else 0.4 if inverse else 0.7 if dense else 2.0
    usual_nugget = (1e-10 if inverse else 1e-13) if dense else 0.0
    kernel = make_kernel(
        keys, model.region.names, usual_length * domain_sizes(model), usual_nu, usual_nugget
    )
    if not kernel.admits(order):
        raise InputError(
            f"The Matérn kernel with nu = {kernel.nu} is too rough: the equations take derivatives of {name} of "
            f"order {order}. Set kernel.nu to at least {order + 0.5}."
        )
    return kernel


@dataclass(frozen=True)
class Plan:
    """``keys`` holds what the user gave of each kernel. A prediction is conditioned on ``reach`` points."""

    settings: Solver
    dense: bool
    keys: list[KernelKeys]
    kernels: list[Kernel]
    metric: Metric
    pattern: Pattern
    reach: int
    memory: Memory
    reuse: int  # Many solves with one matrix keep the direct solver ahead for longer.
    floors: Floats | None = (
        None  # For each unknown, the least deviation that a column may leave its value.
    )

    @classmethod
    def of(cls, comm: Comm, model: Model, table: Kernels | None = None) -> "Plan":
        """``table`` stands in for the problem's [kernel]. Collective."""
        settings, region, dimension = model.problem.solver, model.region, model.dimension
        with together(comm):
            keys = [(table or model.problem.kernel).for_unknown(name) for name in model.unknowns]
            dense = is_dense(keys, settings)
            if dense and model.evolution:
                raise InputError(
                    "[time] steps with the sparse method and a Matérn kernel. For a dense solve, "
                    "make t a coordinate of the box in its place."
                )
            if (
                model.problem.time
                and model.problem.time.adapt
                and (model.density or region.is_cloud or dimension > 3)
            ):
                raise InputError(
                    "time.adapt sets the density itself, on a shape in at most 3 dimensions. Remove one."
                )
            kernels = [
                _kernel(model, name, own, dense)
                for name, own in zip(model.unknowns, keys, strict=True)
            ]
            interior = model.rule(())
        if (
            model.observations and settings.linear == "auto"
        ):  # Observations pin single points, which multigrid misses.
            settings = settings.model_copy(update={"linear": "direct"})
        usual = _NEIGHBOURS.get(dimension, 10 * dimension) * (
            1 + (model.order(model.equations) > 2)
        )
        # An unknown coefficient brings many functionals to each point, so that fewer points say as much.
        lean = model.seeks_fields and len(interior.variables) > 5
        neighbours = (
            None if settings.rho else settings.neighbours or (2 * usual // 3 if lean else usual)
        )
        supernode = settings.supernode or (
            4 if dimension == 1 and model.evolution else 8 if lean else 16
        )
        pattern = Pattern(neighbours, settings.rho, supernode, settings.ordering != "interleaved")
        metric = Metric.of_box(
            region.low,
            region.high,
            np.array(kernels[0].lengthscale),
            region.periodic,
            region.barrier,
        )
        reach = max(2 * usual, pattern.typical(dimension))
        memory = Memory.of(comm, model, pattern, reach)
        return cls(
            settings,
            dense,
            keys,
            kernels,
            metric,
            pattern,
            reach,
            memory,
            4 if model.evolution else 1,
        )

    def solver_for(self, count: int) -> str:
        """Return "dense", "direct" or "multigrid" for a level of ``count`` points."""
        dimension, asked = len(self.metric.unit), self.settings.linear
        if self.dense:
            return "dense"
        if (
            asked == "direct"
            or count < _LEAST_FOR_MULTIGRID
            or (asked == "auto" and dimension == 1)
        ):
            return "direct"
        large = count >= _MULTIGRID_FROM[
            min(max(dimension, 2), 3)
        ] * self.reuse or not self.memory.fits(count, "direct")
        return "multigrid" if asked == "multigrid" or large else "direct"

    def obstacle(self, count: int, solver: str) -> str:
        """Return why the solve may not change to this solver, with a remedy; or nothing, if it may."""
        if solver == "direct" and self.settings.linear == "multigrid":
            return 'Set solver.linear = "auto" or "direct".'
        if not self.memory.fits(count, solver):
            return f"The {solver} solver would not fit in memory instead: use fewer points or more nodes."
        return ""

    def describe(self, count: int) -> str:
        if self.dense:
            why = (
                ", because the Gaussian kernel has no sparse factor"
                if self.settings.method == "auto"
                else ""
            )
            return f"dense{why}"
        pattern = self.pattern
        sets = f"rho = {pattern.rho:g}" if pattern.rho else f"{pattern.neighbours} neighbours"
        return f"sparse, {sets}, {self.settings.ordering} ordering, {self.solver_for(count)} linear solver"


def kernel_keys(model: Model, kernels: list[Kernel]) -> dict[str, Any]:
    """Return the [kernel] table that would give these kernels."""
    tables = {
        name: stated(kernel, model.region.names)
        for name, kernel in zip(model.unknowns, kernels, strict=True)
    }
    return tables if len(tables) > 1 else tables[model.unknowns[0]]
