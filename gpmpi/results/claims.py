"""One run's sole right to a result's path, and replacing files whole under it."""

import errno
import fcntl
import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpmpi.errors import InputError, explained
from gpmpi.parallel.collective import Comm, together

type PathLike = str | os.PathLike[str]

NO_SPACE = "Free some space, or choose another path."
# From Lustre and NFS, mounted without them.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_TOKEN_DIGITS = 8


@dataclass(frozen=True)
class Claim:
    """A run's right to write ``path``. ``lock`` is a file that holds this run's ``token``.

    Where locks do not reach across nodes, a later run overwrites the token, and this one stops at
    its next write.
    """

    comm: Comm
    path: Path
    lock: Path
    token: str

    @property
    def partial(self) -> Path:
        """Where an unfinished result goes that must not take the place of a finished one."""
        return self.path.with_suffix(".partial.h5")

    def _usurped(self) -> bool:
        return self.lock.exists() and self.lock.read_text() not in (self.token, "")

    def _remove_leftovers(self) -> None:
        """Remove the scratch files of runs that were killed."""
        any_token = "[0-9a-f]" * _TOKEN_DIGITS
        for file in self.lock.parent.glob(f"{glob.escape(self.lock.stem)}.{any_token}.part"):
            file.unlink()

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """Yield a scratch file that takes the place of ``path``, whole, if the block succeeds.

        Collective. Raises InputError if that fails, or if another run has taken the claim.
        """
        target = path.resolve()
        scratch = self.comm.bcast(target.with_name(f"{self.lock.stem}.{self.token}.part"))
        try:
            yield scratch
            with together(self.comm), explained("write", path, NO_SPACE):
                if self.comm.rank == 0:
                    with scratch.open("rb") as stream:
                        os.fsync(stream.fileno())
                    if self._usurped():
                        raise InputError(
                            f"Another run has begun to write {self.path}. "
                            "Give each run its own --out."
                        )
                    scratch.replace(target)
        finally:
            if self.comm.rank == 0:
                scratch.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock, which the system drops if this process is killed. Not collective."""
        with self.lock.open("ab", buffering=0) as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another run is writing {self.path}. "
                    "Wait for it to end, or give each run its own --out."
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            try:
                self._remove_leftovers()
                stream.truncate(0)
                stream.write(self.token.encode())
                os.fsync(stream.fileno())
                yield
            finally:
                if not self._usurped():
                    self.lock.unlink(missing_ok=True)


@contextmanager
def claimed(comm: Comm, path: PathLike) -> Iterator[Claim]:
    """Keep other runs from ``path`` while the block lasts. Collective.

    Raises InputError if another run has it, or if it cannot be written.
    """
    target = Path(path).resolve()
    token = comm.bcast(secrets.token_hex(_TOKEN_DIGITS // 2))
    claim = Claim(comm, Path(path), target.parent / f".{target.name}.lock", token)
    with ExitStack() as held:
        with together(comm), explained("write", path, "Choose another path for the result."):
            if comm.rank == 0:
                held.enter_context(claim.locked())
        yield claim
