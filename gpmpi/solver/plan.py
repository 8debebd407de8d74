"""The settings of a solve, with every default filled in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpmpi.errors import InputError, suggest
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.sparsity import Pattern
from gpmpi.model import Model
from gpmpi.parallel.collective import Comm, together
from gpmpi.problem import Solver
from gpmpi.solver.memory import Memory
from gpmpi.spatial.cloud import Metric

_NEIGHBOURS = {1: 8, 2: 15, 3: 24}
_MULTIGRID_FROM = {2: 30_000, 3: 15_000}  # Points; below these the direct solver is as quick.
_LEAST_FOR_MULTIGRID = 1000


def _lengthscale(model: Model, given: float | dict[str, float]) -> tuple[float, ...]:
    names = model.region.names
    if not isinstance(given, dict):
        return (float(given),) * len(names)
    for name in given.keys() - set(names):
        raise InputError(f"Unknown key 'kernel.lengthscale.{name}': it is not a coordinate. {suggest(name, names)}")
    if missing := [name for name in names if name not in given]:
        raise InputError(f"kernel.lengthscale has no entry for {', '.join(missing)}. Give one for each coordinate.")
    return tuple(float(given[name]) for name in names)


def _kernel(model: Model, name: str, dense: bool) -> Kernel:
    keys, order = model.problem.kernel.for_unknown(name), model.order(model.everything, [name])
    order = max([order, *(sum(jet.orders) for seen in model.observations for jet in seen.jets if jet.field == name)])
    region = model.region
    sizes = np.max((region.high - region.low) / region.unit) * region.unit

    def lengthscale(usual: float) -> tuple[float, ...]:
        return _lengthscale(model, keys.lengthscale) if keys.lengthscale else tuple((usual * sizes).tolist())

    nugget = ((1e-10 if model.observations else 1e-13) if dense else 0.0) if keys.nugget is None else keys.nugget
    if keys.family == "gaussian":
        if keys.nu is not None:
            raise InputError('kernel.nu belongs to the Matérn family. Remove it, or set kernel.family = "matern".')
        return Kernel("gaussian", lengthscale(0.2), np.inf, keys.amplitude or 1.0, nugget)
    waves = model.evolution is not None and max(model.evolution.orders) == 2  # Smoother kernels make those less stable.
    usual_nu = min(order + (2.5 if waves or model.observations else 3.5), max(6.5, order + 1.5))
    kernel = Kernel(
        "matern",
        lengthscale(0.4 if model.observations else 0.7 if dense else 2.0),
        keys.nu or usual_nu,
        keys.amplitude or 1.0,
        nugget,
    )
    if not kernel.admits(order):
        raise InputError(
            f"The Matérn kernel with nu = {kernel.nu} is too rough: the equations take derivatives of {name} of "
            f"order {order}. Set kernel.nu to at least {order + 0.5}."
        )
    return kernel


@dataclass(frozen=True)
class Plan:
    """``reach`` is the number of points that a prediction is conditioned on."""

    settings: Solver
    dense: bool
    kernels: list[Kernel]
    metric: Metric
    pattern: Pattern
    reach: int
    memory: Memory
    reuse: int  # Many solves with one matrix keep the direct solver ahead for longer.

    @classmethod
    def of(cls, comm: Comm, model: Model) -> "Plan":
        """Collective."""
        settings, region, dimension = model.problem.solver, model.region, model.dimension
        with together(comm):
            gaussian = any(model.problem.kernel.for_unknown(name).family == "gaussian" for name in model.unknowns)
            if gaussian and settings.method == "sparse":
                raise InputError(
                    "The Gaussian kernel has no sparse factor, because it does not screen. "
                    'Set solver.method = "dense" or kernel.family = "matern".'
                )
            dense = gaussian or settings.method == "dense"
            if dense and model.evolution:
                raise InputError(
                    "[time] steps with the sparse method and a Matérn kernel. For a dense solve, "
                    "make t a coordinate of the box in its place."
                )
            if model.problem.time and model.problem.time.adapt and (model.density or region.is_cloud or dimension > 3):
                raise InputError("time.adapt sets the density itself, on a shape in at most 3 dimensions. Remove one.")
            kernels = [_kernel(model, name, dense) for name in model.unknowns]
            interior = model.rule(())
        if model.observations and settings.linear == "auto":  # Observations pin single points, which multigrid misses.
            settings = settings.model_copy(update={"linear": "direct"})
        usual = _NEIGHBOURS.get(dimension, 10 * dimension) * (1 + (model.order(model.equations) > 2))
        neighbours = None if settings.rho else settings.neighbours or usual
        pattern = Pattern(
            neighbours,
            settings.rho,
            settings.supernode or (4 if dimension == 1 and model.evolution else 16),
            settings.ordering != "interleaved",
        )
        metric = Metric.of_box(
            region.low, region.high, np.array(kernels[0].lengthscale), region.periodic, region.barrier
        )
        reach = max(2 * usual, pattern.typical(dimension))
        return cls(
            settings,
            dense,
            kernels,
            metric,
            pattern,
            reach,
            Memory.of(comm, interior, pattern, dimension),
            4 if model.evolution else 1,
        )

    def solver_for(self, count: int) -> str:
        """Return "dense", "direct" or "multigrid" for a level of ``count`` points."""
        dimension, asked = len(self.metric.unit), self.settings.linear
        if self.dense:
            return "dense"
        if asked == "direct" or count < _LEAST_FOR_MULTIGRID or (asked == "auto" and dimension == 1):
            return "direct"
        large = count >= _MULTIGRID_FROM[min(max(dimension, 2), 3)] * self.reuse or not self.memory.fits(
            count, "direct"
        )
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
            why = ", because the Gaussian kernel has no sparse factor" if self.settings.method == "auto" else ""
            return f"dense{why}"
        pattern = self.pattern
        sets = f"rho = {pattern.rho:g}" if pattern.rho else f"{pattern.neighbours} neighbours"
        return f"sparse, {sets}, {self.settings.ordering} ordering, {self.solver_for(count)} linear solver"


def kernel_keys(model: Model, kernels: list[Kernel]) -> dict[str, Any]:
    """Return the [kernel] table that would give these kernels."""
    tables = {}
    for name, kernel in zip(model.unknowns, kernels, strict=True):
        by_axis = dict(zip(model.region.names, kernel.lengthscale, strict=True))
        tables[name] = {
            "family": kernel.family,
            **({"nu": kernel.nu} if kernel.family == "matern" else {}),
            "lengthscale": by_axis if len(set(kernel.lengthscale)) > 1 else kernel.lengthscale[0],
            "amplitude": kernel.amplitude,
            "nugget": kernel.nugget,
        }
    return tables if len(tables) > 1 else tables[model.unknowns[0]]
