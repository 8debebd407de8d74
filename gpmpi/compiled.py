"""The one way in which gpmpi's loops are compiled and cached."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache


@cache
def _sources(module: str) -> frozenset[str]:
    """Return ``module`` and the gpmpi modules whose compiled code it can reach."""
    homes = {
        str(value.__module__)
        for value in vars(sys.modules[module]).values()
        if isinstance(value, numba.core.dispatcher.Dispatcher | numba.core.extending._Intrinsic)
    }
    return frozenset({module}).union(*(_sources(home) for home in homes - {module}))


@cache
def _fingerprint(module: str) -> str:
    files = (Path(str(sys.modules[name].__file__)) for name in sorted(_sources(module)))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _Cache(FunctionCache):
    """Numba watches only a function's own file; this also watches the files of what it calls."""

    def _index_key(self, sig: Any, codegen: Any) -> tuple[Any, ...]:
        return (*super()._index_key(sig, codegen), _fingerprint(self._py_func.__module__))


def _cached(function: Callable[..., Any], **options: Any) -> Any:
    compiled = numba.njit(error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # Nowhere to write: each run compiles for itself.
        compiled._cache = _Cache(function)
    return compiled


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile ``function`` on first call, in strict IEEE arithmetic, and keep the code on disk."""
    return _cached(function)


def jit_reordering[F: Callable[..., Any]](function: F) -> F:
    """Likewise, but let sums be reordered so that they vectorise. That would ruin double-double code."""
    return _cached(function, fastmath={"reassoc", "contract", "nsz"})


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a small helper into the loops that call it."""
    return numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)(function)
