"""What a time-dependent run keeps on disk, so that it can go on after any end. All is collective.

The folder RESULT.run holds the snapshots so far in batches, and one checkpoint, which is a result
of its own and says how many batches precede it. Each is replaced whole. A finished result serves
as a checkpoint too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpmpi.errors import InputError, explained
from gpmpi.model.model import Model
from gpmpi.parallel.collective import together
from gpmpi.results.claims import NO_SPACE, Claim
from gpmpi.results.snapshot import Snapshot
from gpmpi.results.solution import Solution
from gpmpi.results.storage import MAPPED_FROM, read, read_snapshots, write
from gpmpi.stepping.archive import Archive
from gpmpi.stepping.changes import differences


class Recovered(NamedTuple):
    """A ``stored`` state, with the snapshots so far: those ``saved`` and those ``between``."""

    stored: Solution
    saved: list[Snapshot]
    between: list[Snapshot]


class Checkpoints:
    """The ``folder`` beside the ``result`` that a claim holds."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._comm = claim.comm
        self.result = claim.path
        self.folder = self.result.with_name(f"{self.result.name}.run")
        self._latest = self.folder / "checkpoint.h5"
        self._files = 0  # Of snapshots, in the folder.
        self._written = (0, 0)  # The snapshots in them: saved, and between.

    def _exists(self, path: Path) -> bool:
        """Take the word of rank 0, so that all ranks go the same way."""
        return self._comm.bcast(path.exists())

    def refuse_unfinished(self) -> None:
        """Raise InputError if there is a checkpoint, which a fresh run would overwrite."""
        if self._exists(self._latest):
            raise InputError(
                f"{self.folder} holds an unfinished run. "
                "Add --resume to go on with it, or delete it to start afresh."
            )

    @contextmanager
    def _readable(self) -> Iterator[None]:
        """Say how to start afresh if the block cannot read a file."""
        try:
            yield
        except InputError as error:
            how = f"delete {self.folder}" if self._latest.exists() else "leave out --resume"
            raise InputError(f"{error} To start afresh, {how}.") from None

    @contextmanager
    def offered(self) -> Iterator[None]:
        """Point to any checkpoint when the block is interrupted or cannot write. Not collective."""
        try:
            yield
        except (KeyboardInterrupt, InputError) as error:
            if self._latest.exists():
                error.add_note(f"--resume goes on from the checkpoint in {self.folder}.")
            raise

    def recover(self, model: Model) -> Recovered | None:
        """Return what a run has kept, or None if none has begun.

        Raises InputError if a file cannot be read, or the run was of another problem.
        """
        source = self._latest if self._exists(self._latest) else self.result
        if not self._exists(source):
            return None
        with self._readable():
            stored = read(self._comm, source)
        if changed := differences(stored, model):
            raise InputError(
                f"Cannot resume from {source}: the problem has changed, in {', '.join(changed)}. "
                "Only time.end may change. Restore the problem, or choose another --out."
            )
        if source == self.result:
            return Recovered(stored, list(stored.snapshots), list(stored.between))
        found = Recovered(stored, [], [])
        self._files = stored.summary["snapshots"]
        with self._readable():
            for number in range(self._files):
                saved, between = read_snapshots(self._comm, self._batch(number), model)
                found.saved.extend(saved)
                found.between.extend(between)
        self._written = (len(found.saved), len(found.between))
        return found

    def _batch(self, number: int) -> Path:
        return self.folder / f"snapshot-{number:05}.h5"

    def _write_batch(self, archive: Archive, model: Model) -> None:
        """Write the archive's new snapshots. It gets them back as the file maps them."""
        lists = (archive.saved, archive.between)
        saved, between = (
            [replace(each, state=None) for each in kept[count:]]
            for kept, count in zip(lists, self._written, strict=True)
        )
        if not (saved or between):
            return
        path = self._batch(self._files)
        write(Solution(self._comm, model, saved, {}, (), between), self._claim, path, False)
        if archive.unwritten > MAPPED_FROM:
            mapped = read_snapshots(self._comm, path, model)
            for kept, count, new in zip(lists, self._written, mapped, strict=True):
                kept[count:] = new
        self._files += 1
        self._written = (len(archive.saved), len(archive.between))

    def write(self, archive: Archive, latest: Solution) -> None:
        """Write those of the archive's snapshots that are new, and then the ``latest`` state."""
        with together(self._comm), explained("make the folder", self.folder, NO_SPACE):
            if self._comm.rank == 0:
                self.folder.mkdir(exist_ok=True)
        self._write_batch(archive, latest.model)
        latest.summary["snapshots"] = self._files
        write(latest, self._claim, self._latest)

    def finish(self, solution: Solution) -> None:
        """Write the result, and remove the checkpoint and its snapshots."""
        write(solution, self._claim, self.result)
        self.clear()

    def keep_partial(self, solution: Solution) -> Path:
        """Write what a failed run reached, beside any earlier result, and return where."""
        path = self._claim.partial if self._exists(self.result) else self.result
        write(solution, self._claim, path)
        self.clear()
        return path

    def clear(self) -> None:
        """Remove the checkpoint and its snapshots."""
        self._files = 0
        self._written = (0, 0)
        with together(self._comm):
            if self._comm.rank == 0 and self.folder.exists():
                # First, so that a kill at any moment leaves no checkpoint without its snapshots.
                self._latest.unlink(missing_ok=True)
                for own in (*self.folder.glob("snapshot-*.h5"), *self.folder.glob(".*.part")):
                    own.unlink()
                if not any(self.folder.iterdir()):
                    self.folder.rmdir()
