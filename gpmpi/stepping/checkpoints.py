"""What a time-dependent run keeps on disk, so that it can go on after any end. All is collective.

The folder RESULT.run holds a file for each snapshot so far and one checkpoint, each a result of its own and
replaced whole. The checkpoint says how many snapshots precede it. A finished result serves as one too.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpmpi.errors import InputError
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, together
from gpmpi.results.solution import Snapshot, Solution
from gpmpi.results.storage import PathLike, load, save


def _differences(old: Model, new: Model) -> list[str]:
    before, after = (model.problem.as_keys("json") for model in (old, new))
    for keys in (before, after):
        keys["time"] = keys.get("time", {}) | {"end": None, "checkpoint_seconds": None}
    changed = [key for key in sorted({*before, *after}) if before.get(key) != after.get(key)]
    return changed + [name for name, content in new.files.contents.items() if old.files.contents.get(name) != content]


class Checkpoints:
    def __init__(self, comm: Comm, result: PathLike) -> None:
        self._comm, self.result = comm, Path(result)
        self.folder = self.result.with_name(f"{self.result.name}.run")
        self._latest, self._written = self.folder / "checkpoint.h5", 0

    def _exists(self, path: Path) -> bool:
        return self._comm.bcast(path.exists())

    def refuse_unfinished(self) -> None:
        if self._exists(self._latest):
            raise InputError(
                f"{self.folder} holds an unfinished run. Add --resume to go on with it, or delete it to start afresh."
            )

    def recover(self, model: Model) -> tuple[list[Snapshot], Snapshot, dict[str, Any]] | None:
        """Return the saved snapshots, the last state and its summary; or nothing, if no run has begun."""
        source = self._latest if self._exists(self._latest) else self.result
        if not self._exists(source):
            return None
        stored = load(source, self._comm)
        if changed := _differences(stored.model, model):
            raise InputError(
                f"Cannot resume from {source}: the problem has changed, in {', '.join(changed)}. "
                "Only time.end may change. Restore the problem, or choose another --out."
            )
        if source == self.result:
            return list(stored.snapshots), stored.snapshots[-1], stored.summary
        self._written = stored.summary["snapshots"]
        saved = [load(self._snapshot(k), self._comm).snapshots[0] for k in range(self._written)]
        return saved, stored.snapshots[0], stored.summary

    def _snapshot(self, number: int) -> Path:
        return self.folder / f"snapshot-{number:05}.h5"

    def write(self, model: Model, saved: list[Snapshot], latest: Snapshot, summary: dict[str, Any]) -> None:
        with together(self._comm):
            if self._comm.rank == 0:
                self.folder.mkdir(exist_ok=True)
        for number in range(self._written, len(saved)):
            save(Solution(self._comm, model, [replace(saved[number], state=None)], summary), self._snapshot(number))
        self._written = len(saved)
        save(Solution(self._comm, model, [latest], summary | {"snapshots": len(saved)}), self._latest)

    def finish(self, solution: Solution) -> None:
        save(solution, self.result)
        self._clear()

    def keep_partial(self, solution: Solution) -> Path:
        """Write what a failed run reached, beside any earlier result, and return where."""
        path = self.result.with_suffix(".partial.h5") if self._exists(self.result) else self.result
        save(solution, path)
        self._clear()
        return path

    def _clear(self) -> None:
        with together(self._comm):
            if self._comm.rank == 0 and self.folder.exists():
                self._latest.unlink(missing_ok=True)  # First, so that a kill now leaves nothing half there.
                shutil.rmtree(self.folder)
