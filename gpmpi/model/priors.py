"""From the keys of [kernel] to a kernel, and back."""

import math
from collections.abc import Iterable
from typing import Any

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.gp.kernels import Kernel
from gpmpi.inputs.problem import KernelKeys, Solver
from gpmpi.model.checks import refuse_unknown_keys


def _lengthscale(given: Any, names: list[str], usual: Floats) -> tuple[float, ...]:
    by_axis = given if isinstance(given, dict) else dict.fromkeys(names, given or "learn")
    refuse_unknown_keys("kernel.lengthscale", by_axis, names, "a coordinate")
    if missing := [name for name in names if name not in by_axis]:
        raise InputError(
            f"kernel.lengthscale has no entry for {', '.join(missing)}. "
            "Give one for each coordinate."
        )
    return tuple(
        float(length if by_axis[name] == "learn" else by_axis[name])
        for name, length in zip(names, usual, strict=True)
    )


def make_kernel(
    keys: KernelKeys, names: list[str], lengthscale: Floats, nu: float, nugget: float
) -> Kernel:
    """Return the kernel that ``keys`` give on the coordinates ``names``.

    ``lengthscale``, by coordinate, ``nu`` and ``nugget`` stand in for keys that are left out or
    still to be learnt, as 1 does for the amplitude. Raises InputError if the keys do not fit the
    family or the coordinates.
    """
    if keys.family == "gaussian" and keys.nu is not None:
        raise InputError(
            'kernel.nu belongs to the Matérn family. Remove it, or set kernel.family = "matern".'
        )
    return Kernel(
        family=keys.family or "matern",
        lengthscale=_lengthscale(keys.lengthscale, names, lengthscale),
        nu=math.inf if keys.family == "gaussian" else keys.given("nu") or nu,
        amplitude=keys.given("amplitude") or 1.0,
        nugget=nugget if keys.given("nugget") is None else keys.given("nugget"),
    )


def stated(kernel: Kernel, names: list[str]) -> dict[str, Any]:
    """Return the keys that would give this kernel on the coordinates ``names``."""
    keys: dict[str, Any] = {"family": kernel.family}
    if kernel.family == "matern":
        keys["nu"] = kernel.nu
    by_axis = dict(zip(names, kernel.lengthscale, strict=True))
    isotropic = len(set(kernel.lengthscale)) == 1
    keys["lengthscale"] = kernel.lengthscale[0] if isotropic else by_axis
    keys["amplitude"] = kernel.amplitude
    keys["nugget"] = kernel.nugget
    return keys


def is_dense(keys: Iterable[KernelKeys], settings: Solver) -> bool:
    """Tell whether the dense method is asked for, or is needed for a Gaussian kernel.

    Raises InputError if the sparse method is asked for with one.
    """
    gaussian = any(own.family == "gaussian" for own in keys)
    if gaussian and settings.method == "sparse":
        raise InputError(
            "The Gaussian kernel has no sparse factor, because it does not screen. "
            'Set solver.method = "dense" or kernel.family = "matern".'
        )
    return gaussian or settings.method == "dense"
