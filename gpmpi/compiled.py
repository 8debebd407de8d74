"""The one way in which gpmpi's loops are compiled and cached."""

import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

_SEAL_BYTES = hashlib.sha256().digest_size
_NAME_DIGITS = 16  # Names that clash would cost only a compilation, since the seals differ.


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
    """Return a hash of all the source that a module's compiled code depends on."""
    files = (Path(str(sys.modules[name].__file__)) for name in sorted(_sources(module)))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _Entries(IndexDataCacheFile):
    """A function's compiled code: one sealed file for each signature and kind of processor.

    Numba numbers its files through an index that it rewrites without a lock, so that unlike
    processors which compile at once can get each other's code. Here a file's name says what it
    holds, and its seal proves that.
    """

    def _path(self, key: tuple[Any, ...]) -> str:
        signature, processor = key[:2]
        described = repr((self._version, signature, processor))
        name = hashlib.sha256(described.encode()).hexdigest()[:_NAME_DIGITS]
        return f"{self._index_path.removesuffix('.nbi')}.{name}.nbc"

    def _seal(self, key: tuple[Any, ...], code: bytes) -> bytes:
        described = repr((self._version, self._source_stamp, key))
        return hashlib.sha256(described.encode() + code).digest()

    def save(self, key: tuple[Any, ...], data: Any) -> None:
        code = self._dump(data)
        # The file takes its name only once it is whole.
        with self._open_for_write(self._path(key)) as file:
            file.write(self._seal(key, code) + code)

    def load(self, key: tuple[Any, ...]) -> Any:
        """Return None for an entry that is absent, stale or damaged, to have it compiled again."""
        try:
            content = Path(self._path(key)).read_bytes()
        except OSError:
            return None
        seal, code = content[:_SEAL_BYTES], content[_SEAL_BYTES:]
        return pickle.loads(code) if seal == self._seal(key, code) else None


@cache
def _say_unsaved(cause: str) -> None:
    logging.getLogger("gpmpi").info(
        f"Compiling will be needed again, since its results cannot be saved: {cause}. "
        "Make room, or set NUMBA_CACHE_DIR to another folder."
    )


class _Cache(FunctionCache):
    """Numba watches only a function's own file; this also watches the files of what it calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Entries(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Start only Numba's runtime. Its compiler takes 0.2 s to start, and may go unused."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError as error:  # Such as a full quota. The code is in memory, so the run goes on.
            _say_unsaved(error.strerror)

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
    """Like ``jit``, but let sums be reordered to vectorise. That would ruin double-double code."""
    return _cached(function, fastmath={"reassoc", "contract", "nsz"})


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a small helper into the loops that call it."""
    return numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)(function)
