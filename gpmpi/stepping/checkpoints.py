"""What a time-dependent run keeps on disk, so that it can go on after any end. All is collective.

The folder RESULT.run holds a file for each snapshot so far, and one checkpoint, which is a result
of its own and says how many snapshots precede it. Each is replaced whole. A finished result serves
as a checkpoint too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpmpi.errors import InputError, explained
from gpmpi.model.model import Model
from gpmpi.parallel.collective import together
from gpmpi.results.claims import NO_SPACE, Claim
from gpmpi.results.snapshot import Snapshot
from gpmpi.results.solution import Solution
from gpmpi.results.storage import read, read_snapshot, write
from gpmpi.stepping.changes import differences


class Checkpoints:
    """The ``folder`` beside the ``result`` that a claim holds."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._comm = claim.comm
        self.result = claim.path
        self.folder = self.result.with_name(f"{self.result.name}.run")
        self._latest = self.folder / "checkpoint.h5"
        self._written = 0  # Snapshots that the folder holds.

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

    def recover(self, model: Model) -> tuple[list[Snapshot], Snapshot, dict[str, Any]] | None:
        """Return the saved snapshots, the last state and its summary; or None if no run has begun.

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
            return list(stored.snapshots), stored.snapshots[-1], stored.summary
        self._written = stored.summary["snapshots"]
        saved: list[Snapshot] = []
        with self._readable():
            for number in range(self._written):
                previous = saved[-1] if saved else None
                saved.append(
                    read_snapshot(
                        self._comm, self._snapshot(number), "snapshots/0", model, previous
                    )
                )
        return saved, stored.snapshots[0], stored.summary

    def _snapshot(self, number: int) -> Path:
        return self.folder / f"snapshot-{number:05}.h5"

    def write(
        self, model: Model, saved: list[Snapshot], latest: Snapshot, summary: dict[str, Any]
    ) -> None:
        """Write those of the ``saved`` snapshots that are new, and then the ``latest`` state."""
        with together(self._comm), explained("make the folder", self.folder, NO_SPACE):
            if self._comm.rank == 0:
                self.folder.mkdir(exist_ok=True)
        for number in range(self._written, len(saved)):
            alone = Solution(self._comm, model, [replace(saved[number], state=None)], summary)
            write(alone, self._claim, self._snapshot(number), with_inputs=False)
        self._written = len(saved)
        checkpoint = Solution(self._comm, model, [latest], summary | {"snapshots": len(saved)})
        write(checkpoint, self._claim, self._latest)

    def finish(self, solution: Solution) -> None:
        """Write the result, and remove the checkpoint and its snapshots."""
        write(solution, self._claim, self.result)
        self._clear()

    def keep_partial(self, solution: Solution) -> Path:
        """Write what a failed run reached, beside any earlier result, and return where."""
        path = self._claim.partial if self._exists(self.result) else self.result
        write(solution, self._claim, path)
        self._clear()
        return path

    def _clear(self) -> None:
        with together(self._comm):
            if self._comm.rank == 0 and self.folder.exists():
                # First, so that a kill at any moment leaves no checkpoint without its snapshots.
                self._latest.unlink(missing_ok=True)
                for own in (*self.folder.glob("snapshot-*.h5"), *self.folder.glob(".*.part")):
                    own.unlink()
                if not any(self.folder.iterdir()):
                    self.folder.rmdir()
