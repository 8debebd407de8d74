"""The keys of [kernel] as the axes of a search, and the order in which they are tried. No MPI."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpmpi.errors import ConvergenceError
from gpmpi.gp.search import Axis, Search, Spot

type Values = dict[str, float]  # Keys of [kernel], by their dotted paths.


def described(values: Values) -> str:
    """Return the values as one line of a log."""
    return ", ".join(f"{path} = {value:.4g}" for path, value in values.items())


def key_of(path: str) -> str:
    """Return the key that a dotted path belongs to: "lengthscale" for "u.lengthscale.x"."""
    words = path.split(".")
    return "lengthscale" if "lengthscale" in words else words[-1]


@dataclass(frozen=True)
class Range:
    """The rising ``values`` that the key at ``path`` may take.

    A scan tries every ``stride``-th. Until then the key has the value at the place ``start``.
    """

    path: str
    values: list[float]
    start: int = 0
    stride: int = 1

    @property
    def key(self) -> str:
        return key_of(self.path)


@dataclass(frozen=True)
class Trial:
    """A candidate with its ``losses``, or with the ``reason`` why it has none.

    ``scale`` is the factor on the amplitudes that the likelihood prefers, and ``kernel`` is the
    whole [kernel] table that was tried.
    """

    values: Values
    losses: dict[str, float] = field(default_factory=dict)
    scale: float = 1.0
    kernel: dict[str, Any] = field(default_factory=dict)
    reason: str = ""

    def loss(self, name: str) -> float:
        """Return that loss, or infinity if it is missing or not finite."""
        value = self.losses.get(name, math.nan)
        return value if math.isfinite(value) else math.inf


def _best_spot(lattice: Search, ranges: Sequence[Range]) -> Spot:
    searched = [k for k, each in enumerate(ranges) if len(each.values) > 1]
    regularities = [k for k in searched if ranges[k].key == "nu"]
    lengthscales = [k for k in searched if ranges[k].key == "lengthscale"]
    others = [k for k in searched if ranges[k].key not in ("nu", "lengthscale")]

    def settled(spot: Spot) -> Spot:
        """Scan the lengthscales together and each other key alone, and then descend."""
        if lengthscales:
            spot = lattice.best(lattice.line(spot, lengthscales))
        for k in others:
            spot = lattice.best(lattice.line(spot, [k]))
        return lattice.descend(spot, lengthscales + others)

    spot = tuple(each.start for each in ranges)
    if not regularities:
        return settled(spot)
    # Each regularity has a search of its own, since the best lengthscale changes with it.
    for k in regularities:
        spot = lattice.best([settled(start) for start in lattice.line(spot, [k])])
    return spot


def search(
    ranges: Sequence[Range], loss: str, evaluate: Callable[[list[Values]], list[Trial]]
) -> tuple[Trial, list[Trial]]:
    """Return the trial with the least ``loss``, and all trials in the order that they were made.

    ``evaluate`` gets batches of candidates that do not depend on one another, and none twice.
    Raises ConvergenceError if no candidate has a finite loss.
    """
    tried: dict[Spot, Trial] = {}

    def values_at(spot: Spot) -> Values:
        return {each.path: each.values[place] for each, place in zip(ranges, spot, strict=True)}

    def losses(spots: list[Spot]) -> list[float]:
        batch = evaluate([values_at(spot) for spot in spots])
        tried.update(zip(spots, batch, strict=True))
        return [trial.loss(loss) for trial in batch]

    lattice = Search([Axis(len(each.values), each.stride) for each in ranges], losses)
    best = tried[_best_spot(lattice, ranges)]
    trials = list(tried.values())
    if best.loss(loss) == math.inf:
        typical = trials[len(trials) // 2]
        cause = (
            typical.reason or "The data are all zero, so they say nothing of a kernel. Give one."
        )
        raise ConvergenceError(
            f"None of the {len(trials)} kernels that were tried could be scored. {cause}"
        )
    return best, trials
