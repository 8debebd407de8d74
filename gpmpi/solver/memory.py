"""How much memory a solve will need, known before it starts, and how much there is."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
from mpi4py import MPI

from gpmpi.errors import InputError
from gpmpi.gp.sparsity import Pattern
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm

# In bytes, fitted to measured runs.
_IDLE_RANK = 0.3e9
_POINT = 400
_ENTRY = 12  # Of a sparse matrix.
_PARSED_ROW = 450  # An observation while its table is read, on every rank.
_OBSERVED_ENTRY = 75  # One weight of an observation, which is in several matrices at once.
_SAMPLED = 16  # One entry of z in one sample: as drawn, and by field.
_GRAM_ENTRY = 64  # Of a block's square matrix: half of it, in double-double, in eight lanes.

# Counts, fitted likewise. A tuple has one for each dimension from 1, and its last serves above.
_RAGGED = 1.15  # A supernode's points, over those of a ball that holds its members' sets.
_LARGEST_BLOCK = 1.5  # Over the usual one.
_ROW_OF_H = (1.5, 3.6, 6.0, 9.0)  # Its points, over those of a column of U.
_COPIES_OF_H = {"multigrid": 2.2, "direct": 2.0, "augmented": 2.0}
_COPIES_OF_FILL = {"multigrid": 0.0, "direct": 0.8, "augmented": 6.0}
_MOST_INDICES = 2**31 - 1

_REMEDIES = {
    "dense": (
        "The dense method suits a few thousand points and observations. Use fewer, or the sparse "
        "one."
    ),
    "direct": 'Use fewer points or neighbours, more nodes, or solver.linear = "auto".',
    "multigrid": "Use fewer points or neighbours, or more nodes.",
}


def _group_limit() -> float:
    """Return the limit that a container or SLURM sets through this process's control group."""
    listing = Path("/proc/self/cgroup")
    limits = [math.inf]
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        is_version_1 = "memory" in controllers
        root = Path("/sys/fs/cgroup/memory" if is_version_1 else "/sys/fs/cgroup")
        name = "memory.limit_in_bytes" if is_version_1 else "memory.max"
        for group in (Path(path), *Path(path).parents):
            file = root / group.relative_to("/") / name
            text = file.read_text().strip() if file.is_file() else ""
            if text.isdigit():
                limits.append(int(text))
    return min(limits)


def _families(model: Model, folds: bool) -> tuple[int, ...]:
    """Return how much is measured at an interior point, in each set that shares a factorisation."""
    interior = model.inner_rule
    if folds:  # At worst the equations join all the fields.
        return (len(model.unknowns) + len(interior.labels),)
    return tuple(Counter(variable.unknown for variable in interior.variables).values())


@dataclass(frozen=True)
class Memory:
    """A model of the peak. ``per_rank`` is the least that any rank can have."""

    ranks: int
    per_rank: float
    on_first_node: float
    families: tuple[int, ...]
    entries: int  # Of z, at an interior point.
    equations: int
    pattern: Pattern
    dimension: int
    observations: int
    observed_entries: int  # Of z, that the observations read, added up.
    samples: int

    @classmethod
    def of(cls, comm: Comm, model: Model, pattern: Pattern, reach: int, folds: bool) -> "Memory":
        """Each observation reads ``reach`` points. Collective."""
        node = comm.Split_type(MPI.COMM_TYPE_SHARED)
        free = min(psutil.virtual_memory().available + node.size * _IDLE_RANK, _group_limit())
        per_rank = comm.allreduce(free / node.size, MPI.MIN)
        node.Free()
        interior = model.inner_rule
        by_name = Counter(model.unknowns[variable.unknown] for variable in interior.variables)
        observed = model.observations
        read = sum(len(each.values) * by_name[jet.field] for each in observed for jet in each.jets)
        return cls(
            ranks=comm.size,
            per_rank=per_rank,
            on_first_node=comm.bcast(free),
            families=_families(model, folds),
            entries=len(interior.variables),
            equations=len(interior.labels),
            pattern=pattern,
            dimension=model.dimension,
            observations=sum(len(each.values) for each in observed),
            observed_entries=reach * read,
            samples=model.samples,
        )

    def _points_read(self, count: int) -> float:
        """Return the points in a column's pattern, once its supernode's sets are united."""
        d = self.dimension
        own_radius = self.pattern.typical(d) ** (1 / d)
        members_radius = max((self.pattern.supernode / 2) ** (1 / d) - 1, 0)
        return min(count, _RAGGED * (own_radius + members_radius) ** d)

    def _fill(self, count: int, row: float) -> float:
        """Return the points in a row of H's Cholesky factor, under nested dissection."""
        d = self.dimension
        separator_width = max(row, 1) ** (1 / d) / 2
        if d == 1:
            growth = 2.0
        elif d == 2:
            growth = 2.6 * math.log2(count + 1)
        else:
            growth = 3.5 * count ** (1 - 2 / d)
        return min(growth * separator_width**2, count / 2)

    def _dense(self, count: int) -> float:
        grams = count**2 * sum(size**2 for size in self.families)
        rows = count * self.equations + self.observations
        products = 2 * rows * count * max(self.families)
        copies = 4 if self.observations else 1
        return 8.0 * (grams + products + copies * rows**2)

    def _sparse(self, count: int, solver: str) -> float:
        read = self._points_read(count)
        measured = sum(self.families)
        free = max(measured - self.equations, 1)
        factor = read * sum(size**2 for size in self.families)
        jacobian = read * measured * free
        row = min(count, read * _ROW_OF_H[min(self.dimension, len(_ROW_OF_H)) - 1])
        normal = _COPIES_OF_H[solver] * row + _COPIES_OF_FILL[solver] * self._fill(count, row)
        block = _GRAM_ENTRY * (_LARGEST_BLOCK * read * max(self.families)) ** 2
        entries = factor + 2 * jacobian + normal * free**2
        return self.ranks * block + count * (_POINT + _ENTRY * entries)

    def _solving(self, count: int, solver: str) -> float:
        return self._dense(count) if solver == "dense" else self._sparse(count, solver)

    def needed(self, count: int, solver: str) -> float:
        """Return the bytes that so many points need with this solver, on all ranks."""
        tables = self.ranks * self.observations * _PARSED_ROW
        samples = count * self.entries * self.samples * _SAMPLED
        observed = self.observed_entries * _OBSERVED_ENTRY
        return self.ranks * _IDLE_RANK + tables + samples + observed + self._solving(count, solver)

    def _available(self, solver: str) -> float:
        return self.on_first_node if solver == "dense" else self.ranks * self.per_rank

    def fits(self, count: int, solver: str) -> bool:
        return self.needed(count, solver) <= self._available(solver)

    def check(self, count: int, solver: str) -> None:
        """Raise InputError for a solve that cannot fit."""
        if not self.fits(count, solver):
            remedy = _REMEDIES[solver]
            if self.observed_entries * _OBSERVED_ENTRY > self._solving(count, solver):
                remedy = "Average observations that are close together, or use more nodes."
            observed = f" and {self.observations:,} observations" if self.observations else ""
            raise InputError(
                f"{count:,} points{observed} need about {self.needed(count, solver) / 1e9:,.1f} GB "
                f"of memory, and {self._available(solver) / 1e9:,.1f} GB is available. {remedy}"
            )
        if count * self.entries > _MOST_INDICES:
            raise InputError(f"{count:,} points are too many for 32-bit indices. Use fewer.")
