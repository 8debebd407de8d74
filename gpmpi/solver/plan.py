"""The settings of a solve, with every default filled in."""

from dataclasses import dataclass, replace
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
from gpmpi.results.solution import Solution
from gpmpi.solver.memory import Memory
from gpmpi.solver.studies import Study, study_of
from gpmpi.spatial.cloud import Metric

FITTED_ON = 700  # Points, for the kernels of an inverse problem.
_SMOOTHEST = 6.5  # The ν beyond which the default patterns are too small, if the order allows.
_HIGHEST_NU = 9.5  # With more neighbours. Beyond it the Gram matrices defeat double-double.
_MORE_NEIGHBOURS = 1.2  # Along each axis, for a ν that is higher by 2.
_ROUGHEST = 2.5
_GAUSSIAN_LENGTH = 0.2  # Of the domain's size, as in the papers.
_MULTIGRID_FROM = {2: 30_000, 3: 15_000}  # Points. Below these the direct solver is as quick.
_LEAST_FOR_MULTIGRID = 1000  # Points. With fewer, its coarse level is too small to help.


def highest_order(model: Model, name: str) -> int:
    """Return the highest order to which anything differentiates this unknown."""
    observed = [jet for seen in model.observations for jet in seen.jets if jet.field == name]
    return max([model.order(model.everything, [name]), *(sum(jet.orders) for jet in observed)])


def domain_sizes(model: Model) -> Floats:
    """Return the domain's longest side, in the unit of each coordinate."""
    region = model.region
    return np.max((region.high - region.low) / region.unit) * region.unit


def _kernel(model: Model, study: Study, name: str, keys: KernelKeys, dense: bool) -> Kernel:
    order = highest_order(model, name)
    nu = max(min(order + study.smoothness, _SMOOTHEST), order + 1.5, _ROUGHEST)
    length = study.dense_length if dense else study.length
    if keys.family == "gaussian":
        length = _GAUSSIAN_LENGTH
    nugget = study.dense_nugget if dense else 0.0
    kernel = make_kernel(keys, model.region.names, length * domain_sizes(model), nu, nugget)
    if not kernel.admits(order):
        raise InputError(
            f"The Matérn kernel with nu = {kernel.nu} is too rough: the equations take derivatives "
            f"of {name} of order {order}. Set kernel.nu to at least {order + 0.5}."
        )
    return kernel


def _refuse_conflicts(model: Model, dense: bool) -> None:
    time = model.problem.time
    if time and dense:
        raise InputError(
            "[time] steps with the sparse method and a Matérn kernel. For a dense solve, make t a "
            "coordinate of the box in its place."
        )
    if time and time.adapt and (model.density or model.region.is_cloud or model.dimension > 3):
        raise InputError(
            "time.adapt sets the density itself, on a shape in at most 3 dimensions. Remove one."
        )


@dataclass(frozen=True)
class Plan:
    """How a model is to be solved."""

    settings: Solver
    study: Study
    dense: bool
    keys: list[KernelKeys]  # What the user gave of each kernel.
    kernels: list[Kernel]
    metric: Metric
    pattern: Pattern
    reach: int  # The points that a prediction or a stencil is conditioned on.
    memory: Memory
    floors: Floats | None = None  # For each unknown, the least deviation that a column leaves it.
    guess: Solution | None = None  # An earlier result to start from.

    @classmethod
    def of(cls, comm: Comm, model: Model, table: Kernels | None = None) -> "Plan":
        """Fill in the defaults. ``table`` stands in for the problem's [kernel]. Collective.

        Raises InputError if the settings contradict each other or the equations.
        """
        settings = model.problem.solver
        table = table or model.problem.kernel
        with together(comm):
            keys = [table.for_unknown(name) for name in model.unknowns]
            dense = is_dense(keys, settings)
            _refuse_conflicts(model, dense)
            study = study_of(model, dense)
            kernels = [
                _kernel(model, study, name, own, dense)
                for name, own in zip(model.unknowns, keys, strict=True)
            ]
        if settings.linear == "auto" and not study.multigrid:
            settings = settings.model_copy(update={"linear": "direct"})
        pattern = Pattern(
            neighbours=None if settings.rho else settings.neighbours or study.neighbours,
            rho=settings.rho,
            supernode=settings.supernode or study.supernode,
            values_first=settings.ordering == "values-first",
        )
        region = model.region
        lengths = np.array(kernels[0].lengthscale)
        metric = Metric.of_box(
            region.low, region.high, lengths, region.periodic, region.barrier, region.zones.of
        )
        reach = max(study.reach, pattern.typical(model.dimension))
        memory = Memory.of(comm, model, pattern, reach, study.folds)
        return cls(settings, study, dense, keys, kernels, metric, pattern, reach, memory)

    def smoother(self) -> "Plan | None":
        """Return the plan of the next higher order, unless there is none or the user has set it."""
        settings = self.settings
        is_set = settings.rho or settings.neighbours or any(keys.nu for keys in self.keys)
        if is_set or self.dense or max(kernel.nu for kernel in self.kernels) > _HIGHEST_NU - 2:
            return None
        growth = _MORE_NEIGHBOURS ** len(self.metric.unit)
        neighbours = round(growth * self.pattern.typical(len(self.metric.unit)))
        pattern = replace(self.pattern, neighbours=neighbours)
        return replace(
            self,
            kernels=[replace(kernel, nu=kernel.nu + 2) for kernel in self.kernels],
            pattern=pattern,
            reach=round(growth * self.reach),
            memory=replace(self.memory, pattern=pattern),
        )

    def rougher(self) -> "Plan":
        """Return the plan of the next lower order, for each kernel that the user has not set."""
        kernels = [
            kernel if keys.nu else replace(kernel, nu=max(kernel.nu - 1, _ROUGHEST))
            for kernel, keys in zip(self.kernels, self.keys, strict=True)
        ]
        return replace(self, kernels=kernels)

    def solver_for(self, count: int) -> str:
        """Return "dense", "direct" or "multigrid" for a level of ``count`` points."""
        dimension = len(self.metric.unit)
        if self.dense:
            return "dense"
        if count < _LEAST_FOR_MULTIGRID:
            return "direct"
        if self.settings.linear != "auto":
            return self.settings.linear
        if dimension == 1:
            return "direct"
        # In 3-D the fill grows so fast that each further unknown counts as more points do.
        size = count if dimension == 2 else count * len(self.kernels)
        small = size < _MULTIGRID_FROM[min(dimension, 3)] * self.study.reuse
        return "direct" if small and self.memory.fits(count, "direct") else "multigrid"

    def obstacle(self, count: int, solver: str) -> str:
        """Return why the solve may not change to this solver, with a remedy; or "", if it may."""
        if solver == "direct" and self.settings.linear == "multigrid":
            return 'Set solver.linear = "auto" or "direct".'
        if not self.memory.fits(count, solver):
            return (
                f"The {solver} solver would not fit in memory instead: use fewer points or more "
                "nodes."
            )
        return ""

    def describe(self, count: int) -> str:
        """Return the method for so many points, in words."""
        if self.dense and self.settings.method == "auto":
            return "dense, because the Gaussian kernel has no sparse factor"
        if self.dense:
            return "dense"
        pattern = self.pattern
        sets = f"rho = {pattern.rho:g}" if pattern.rho else f"{pattern.neighbours} neighbours"
        solver = self.solver_for(count)
        return f"sparse, {sets}, {self.settings.ordering} ordering, {solver} linear solver"


def kernel_keys(model: Model, kernels: list[Kernel]) -> dict[str, Any]:
    """Return the [kernel] table that would give these kernels."""
    tables = {
        name: stated(kernel, model.region.names)
        for name, kernel in zip(model.unknowns, kernels, strict=True)
    }
    return tables if len(tables) > 1 else tables[model.unknowns[0]]
