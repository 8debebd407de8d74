"""From the keys of [kernel] to a kernel, and back."""

import math
from collections.abc import Iterable
from typing import Any

from gpmpi.arrays import Floats
from gpmpi.errors import InputError, suggest
from gpmpi.gp.kernels import Kernel
from gpmpi.inputs.problem import KernelKeys, Solver


def _lengthscale(given: Any, names: list[str], usual: Floats) -> tuple[float, ...]:
    by_axis = given if isinstance(given, dict) else dict.fromkeys(names, given or "learn")
    for name in by_axis.keys() - set(names):
        raise InputError(
            f"Unknown key 'kernel.lengthscale.{name}': it is not a coordinate. {suggest(name, names)}"
        )
    if missing := [name for name in names if name not in by_axis]:
        raise InputError(
            f"kernel.lengthscale has no entry for {', '.join(missing)}. Give one for each coordinate."
        )
    return tuple(
        float(length if by_axis[n] == "learn" else by_axis[n])
        for n, length in zip(names, usual, strict=True)
    )


def make_kernel(
    keys: KernelKeys, names: list[str], lengthscale: Floats, nu: float, nugget: float
) -> Kernel:
    """Return the kernel on the coordinates ``names``, with these values for what the keys leave open."""
    if keys.family == "gaussian" and keys.nu is not None:
        raise InputError(
            'kernel.nu belongs to the Matérn family. Remove it, or set kernel.family = "matern".'
        )
    return Kernel(
        keys.family or "matern",
        _lengthscale(keys.lengthscale, names, lengthscale),
        math.inf if keys.family == "gaussian" else keys.given("nu") or nu,
        keys.given("amplitude") or 1.0,
        nugget if keys.given("nugget") is None else keys.given("nugget"),
    )


def stated(kernel: Kernel, names: list[str]) -> dict[str, Any]:
    """Return the keys that would give this kernel."""
    by_axis = dict(zip(names, kernel.lengthscale, strict=True))
    return {
        "family": kernel.family,
        **({"nu": kernel.nu} if kernel.family == "matern" else {}),
        "lengthscale": by_axis if len(set(kernel.lengthscale)) > 1 else kernel.lengthscale[0],
        "amplitude": kernel.amplitude,
        "nugget": kernel.nugget,
    }


def is_dense(keys: Iterable[KernelKeys], settings: Solver) -> bool:
    gaussian = any(own.family == "gaussian" for own in keys)
    if gaussian and settings.method == "sparse":
        raise InputError(
            "The Gaussian kernel has no sparse factor, because it does not screen. "
            'Set solver.method = "dense" or kernel.family = "matern".'
        )
    return gaussian or settings.method == "dense"
