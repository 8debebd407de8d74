"""The settings of a solve, with every default filled in."""

from dataclasses import dataclass

import numpy as np

from gpmpi.errors import InputError, suggest
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.sparsity import Pattern
from gpmpi.model import Model
from gpmpi.problem import Solver
from gpmpi.spatial.cloud import Metric

_NEIGHBOURS = {1: 10, 2: 25, 3: 50}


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
    size = float(np.max(model.region.high - model.region.low))
    nugget = (1e-13 if dense else 0.0) if keys.nugget is None else keys.nugget
    if keys.family == "gaussian":
        if keys.nu is not None:
            raise InputError('kernel.nu belongs to the Matérn family. Remove it, or set kernel.family = "matern".')
        return Kernel("gaussian", _lengthscale(model, keys.lengthscale or 0.2 * size), np.inf, keys.amplitude or 1.0, nugget)
    lengthscale = _lengthscale(model, keys.lengthscale or (0.7 if dense else 2.0) * size)
    kernel = Kernel("matern", lengthscale, keys.nu or order + 2.5, keys.amplitude or 1.0, nugget)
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

    @classmethod
    def of(cls, model: Model) -> "Plan":
        settings, region, dimension = model.problem.solver, model.region, model.dimension
        gaussian = any(model.problem.kernel.for_unknown(name).family == "gaussian" for name in model.unknowns)
        if gaussian and settings.method == "sparse":
            raise InputError(
                "The Gaussian kernel has no sparse factor, because it does not screen. "
                'Set solver.method = "dense" or kernel.family = "matern".'
            )
        dense = gaussian or settings.method == "dense"
        kernels = [_kernel(model, name, dense) for name in model.unknowns]
        usual = _NEIGHBOURS.get(dimension, 20 * dimension)
        neighbours = None if settings.rho else settings.neighbours or usual
        pattern = Pattern(neighbours, settings.rho, settings.supernode or 1, settings.ordering == "values-first")
        metric = Metric.of_box(region.low, region.high, np.array(kernels[0].lengthscale), region.periodic)
        return cls(settings, dense, kernels, metric, pattern, max(usual, pattern.typical(dimension)) + 2 * dimension)

    def linear_for(self, count: int) -> str:
        return "multigrid" if self.settings.linear == "multigrid" and count > 2000 else "direct"

    def fits(self, count: int, linear: str) -> bool:
        return True
