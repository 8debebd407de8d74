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

_IDLE_RANK = 0.3e9
_ENTRY = 12  # Bytes for one entry of a sparse matrix.
_PARSED_ROW = 450  # Bytes for one observation while its table is read, on every rank.
_OBSERVED_ENTRY = (
    75  # Bytes for one weight of an observation, which is in several matrices at once.
)
_SAMPLED = 16  # Bytes for one entry of z in one sample: as drawn, and by field.
_MOST_INDICES = 2**31 - 1


def _group_limit() -> float:
    """Return the limit that a container or SLURM sets through this process's control group."""
    limits, listing = [math.inf], Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        folder, name = (
            ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
        )
        for group in (Path(path), *Path(path).parents):
            file = Path("/sys/fs/cgroup", folder, group.relative_to("/"), name)
            if file.is_file() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


@dataclass(frozen=True)
class Memory:
    """A model of the peak, fitted to measured runs; ``per_rank`` is the least that any rank can have."""

    ranks: int
    per_rank: float
    on_first_node: float
    functionals: tuple[int, ...]  # Of each unknown, at an interior point.
    equations: int
    pattern: Pattern
    dimension: int
    observations: int
    observed_entries: int  # Of z, that the observations read, added up.
    samples: int

    @classmethod
    def of(cls, comm: Comm, model: Model, pattern: Pattern, reach: int) -> "Memory":
        """Each observation reads ``reach`` points. Collective."""
        node = comm.Split_type(MPI.COMM_TYPE_SHARED)
        free = min(psutil.virtual_memory().available + node.size * _IDLE_RANK, _group_limit())
        per_rank = comm.allreduce(free / node.size, MPI.MIN)
        node.Free()
        interior = model.rule(())
        measured = Counter(model.unknowns[variable.unknown] for variable in interior.variables)
        read = sum(
            len(seen.values) * measured[jet.field]
            for seen in model.observations
            for jet in seen.jets
        )
        return cls(
            ranks=comm.size,
            per_rank=per_rank,
            on_first_node=comm.bcast(free),
            functionals=tuple(measured.values()),
            equations=len(interior.labels),
            pattern=pattern,
            dimension=model.dimension,
            observations=sum(len(seen.values) for seen in model.observations),
            observed_entries=reach * read,
            samples=model.samples,
        )

    def _points_read(self, count: int) -> float:
        """Return the points in a column's pattern, once its supernode's sets are united."""
        own, members, d = (
            self.pattern.typical(self.dimension),
            0.5 * self.pattern.supernode,
            self.dimension,
        )
        return min(count, (own ** (1 / d) + max(members ** (1 / d) - 1, 0)) ** d * 1.15)

    def needed(self, count: int, solver: str) -> float:
        """Return the bytes in all."""
        tables = self.ranks * self.observations * _PARSED_ROW
        samples = count * sum(self.functionals) * self.samples * _SAMPLED
        observed = self.observed_entries * _OBSERVED_ENTRY
        return self.ranks * _IDLE_RANK + tables + samples + observed + self._solving(count, solver)

    def _solving(self, count: int, solver: str) -> float:
        measured = sum(self.functionals)
        if solver == "dense":
            grams = sum(each**2 for each in self.functionals)
            rows = count * self.equations + self.observations
            squares = 4 if self.observations else 1
            return 8.0 * (
                count**2 * grams + 2 * rows * count * max(self.functionals) + squares * rows**2
            )
        read, free, d = self._points_read(count), max(measured - self.equations, 1), self.dimension
        factor = read * sum(each**2 for each in self.functionals)
        jacobian = read * measured * free
        normal = min(count, read * (1.5, 3.6, 6.0, 9.0)[min(d, 4) - 1]) * free**2
        if solver == "multigrid":
            extra = normal * 2.2
        else:
            width = max(normal / free**2, 1) ** (1 / d) / 2  # Of a separator, in points.
            fill = (2.0, 2.6 * math.log2(count + 1), 3.5 * count ** (1 - 2 / d))[
                min(d, 3) - 1
            ] * width**2
            extra = normal * 2 + min(fill, count / 2) * free**2 * (
                6 if solver == "augmented" else 0.8
            )
        block = 64.0 * (read * 1.5 * max(self.functionals)) ** 2
        return self.ranks * block + count * (400 + _ENTRY * (factor + 2 * jacobian + extra))

    def fits(self, count: int, solver: str) -> bool:
        available = self.on_first_node if solver == "dense" else self.ranks * self.per_rank
        return self.needed(count, solver) <= available

    def check(self, count: int, solver: str) -> None:
        """Refuse a solve that cannot fit."""
        if not self.fits(count, solver):
            available = self.on_first_node if solver == "dense" else self.ranks * self.per_rank
            remedy = {
                "dense": "The dense method suits a few thousand points and observations. Use fewer, or the sparse one.",
                "direct": 'Use fewer points or neighbours, more nodes, or solver.linear = "auto".',
            }.get(solver, "Use fewer points or neighbours, or more nodes.")
            if self.observed_entries * _OBSERVED_ENTRY > self._solving(count, solver):
                remedy = "Average observations that are close together, or use more nodes."
            observed = f" and {self.observations:,} observations" if self.observations else ""
            raise InputError(
                f"{count:,} points{observed} need about {self.needed(count, solver) / 1e9:,.1f} GB of memory, and "
                f"{available / 1e9:,.1f} GB is available. {remedy}"
            )
        if count * sum(self.functionals) > _MOST_INDICES:
            raise InputError(f"{count:,} points are too many for 32-bit indices. Use fewer.")
