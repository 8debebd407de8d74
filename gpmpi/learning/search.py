"""A search of bounded lattices for the least loss, in batches that can be computed side by side. No MPI."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpmpi.errors import ConvergenceError

type Values = dict[str, float]
type Spot = tuple[int, ...]  # A place in each range.


def described(values: Values) -> str:
    return ", ".join(f"{path} = {value:.4g}" for path, value in values.items())


@dataclass(frozen=True)
class Range:
    """The ``values`` that the key at ``path`` may take. A scan tries every ``stride``-th, with others at ``start``."""

    path: str
    values: list[float]
    start: int = 0
    stride: int = 1

    @property
    def key(self) -> str:
        return "lengthscale" if "lengthscale" in self.path.split(".") else self.path.split(".")[-1]


@dataclass(frozen=True)
class Trial:
    """A candidate, with its losses and the amplitude's best factor; or with the ``reason`` why it has none."""

    values: Values
    losses: dict[str, float] = field(default_factory=dict)
    scale: float = 1.0
    kernel: dict[str, Any] = field(default_factory=dict)
    reason: str = ""

    def loss(self, name: str) -> float:
        return value if math.isfinite(value := self.losses.get(name, math.nan)) else math.inf


class _Search:
    def __init__(
        self, ranges: Sequence[Range], loss: str, evaluate: Callable[[list[Values]], list[Trial]]
    ) -> None:
        self._ranges, self._loss, self._evaluate = ranges, loss, evaluate
        self.tried: dict[Spot, Trial] = {}

    def _best(self, spots: Iterable[Spot]) -> Spot:
        """Return the first of those with the least loss."""
        sizes = [len(each.values) for each in self._ranges]
        spots = list(
            dict.fromkeys(
                tuple(min(max(i, 0), n - 1) for i, n in zip(s, sizes, strict=True)) for s in spots
            )
        )
        new = [spot for spot in spots if spot not in self.tried]
        batch = [
            {each.path: each.values[i] for each, i in zip(self._ranges, spot, strict=True)}
            for spot in new
        ]
        self.tried.update(zip(new, self._evaluate(batch) if batch else [], strict=True))
        return min(spots, key=lambda spot: self.tried[spot].loss(self._loss))

    def _scan(self, spot: Spot, axes: list[int]) -> list[Spot]:
        size, stride = len(self._ranges[axes[0]].values), self._ranges[axes[0]].stride
        return [
            tuple(at if k in axes else i for k, i in enumerate(spot))
            for at in range(0, size + stride - 1, stride)
        ]

    def _around(self, spot: Spot, groups: list[list[int]], share: int) -> list[Spot]:
        """Step along each group of axes and each pair of groups, since the valleys run aslant."""
        steps = np.array([max(each.stride // share, 1) for each in self._ranges])
        ways = [steps * np.isin(range(len(steps)), group) for group in groups]
        moves = [sign * way for way in ways for sign in (-1, 1)]
        moves += [a + b for a, b in itertools.combinations(moves, 2) if not (a * b).any()]
        return [spot, *(tuple((spot + move).tolist()) for move in moves)]

    def _settled(self, spot: Spot, axes: list[int]) -> Spot:
        """Scan, with the lengthscales together, and then refine: these losses have several minima."""
        lengths = [k for k in axes if self._ranges[k].key == "lengthscale"]
        for together in [lengths] * bool(lengths) + [[k] for k in axes if k not in lengths]:
            spot = self._best(self._scan(spot, together))
        share, groups = 1, [[k] for k in axes] + [lengths] * (len(lengths) > 1)
        while share <= max((self._ranges[k].stride for k in axes), default=1):
            spot, before = self._best(self._around(spot, groups, share)), spot
            share *= 1 + (spot == before)
        return spot

    def run(self) -> Spot:
        """Each regularity has a search of its own, since the best lengthscale changes with it."""
        axes = [k for k, each in enumerate(self._ranges) if len(each.values) > 1]
        inner = [k for k in axes if self._ranges[k].key != "nu"]
        spot = tuple(each.start for each in self._ranges)
        for k in set(axes) - set(inner):
            spot = self._best([self._settled(each, inner) for each in self._scan(spot, [k])])
        return spot if len(inner) < len(axes) else self._settled(spot, inner)


def search(
    ranges: Sequence[Range], loss: str, evaluate: Callable[[list[Values]], list[Trial]]
) -> tuple[Trial, list[Trial]]:
    """Return the best trial, and all of them."""
    state = _Search(ranges, loss, evaluate)
    best, trials = state.tried[state.run()], list(state.tried.values())
    if best.loss(loss) == math.inf:
        cause = (
            trials[len(trials) // 2].reason
            or "The data are all zero, so they say nothing of a kernel. Give one."
        )
        raise ConvergenceError(
            f"None of the {len(trials)} kernels that were tried could be scored. {cause}"
        )
    return best, trials
