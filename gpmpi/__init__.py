"""Nonlinear PDEs by Gaussian-process collocation, with sparse Cholesky factors across MPI ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpmpi.errors import ConvergenceError, GpmpiError, InputError, Paused
from gpmpi.parallel.signals import sigterm_deferred

if TYPE_CHECKING:
    from gpmpi.driver import solve
    from gpmpi.inputs.problem import Problem
    from gpmpi.inputs.problem_file import read_problem
    from gpmpi.inputs.shapes import Box
    from gpmpi.learning.api import learn, learn_scattered
    from gpmpi.results.solution import Solution
    from gpmpi.results.storage import load, save
    from gpmpi.sparse_factor import SparseFactor

__version__ = "0.1.0"
__all__ = [
    "Box",
    "ConvergenceError",
    "GpmpiError",
    "InputError",
    "Paused",
    "Problem",
    "Solution",
    "SparseFactor",
    "learn",
    "learn_scattered",
    "load",
    "read_problem",
    "save",
    "solve",
]

# Imported on first use, so that importing gpmpi is quick and does not start MPI.
_HOMES = {
    "Box": "inputs.shapes",
    "Problem": "inputs.problem",
    "Solution": "results.solution",
    "SparseFactor": "sparse_factor",
    "learn": "learning.api",
    "learn_scattered": "learning.api",
    "load": "results.storage",
    "read_problem": "inputs.problem_file",
    "save": "results.storage",
    "solve": "driver",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpmpi' has no attribute {name!r}")
    with sigterm_deferred():  # MPI and BLAS start their threads here.
        return getattr(import_module(f"gpmpi.{_HOMES[name]}"), name)
