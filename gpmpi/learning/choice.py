"""From what is to be learnt to the kernel that was chosen. No MPI."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from gpmpi.learning.search import Range, Trial, Values, described, search


@dataclass(frozen=True)
class Question:
    """Which ``loss`` is to be least, over which ``ranges``, on how many ``points``.

    With ``rescale``, the amplitudes are then multiplied by the likelihood's best factor.
    """

    loss: str
    ranges: list[Range]
    points: int
    rescale: bool


class Subject(Protocol):
    """Equations or data, on which kernels can be tried. All is collective."""

    question: Question

    def trial(self, values: Values) -> Trial:
        """Score the kernel with these keys. One that fails gives a reason, and does not raise."""


def _rescaled(table: dict[str, Any], factor: float) -> dict[str, Any]:
    """Multiply every amplitude, in nested tables or under a dotted path."""
    rescaled = dict(table)
    for key, value in table.items():
        if isinstance(value, dict):
            rescaled[key] = _rescaled(value, factor)
        elif key.split(".")[-1] == "amplitude":
            rescaled[key] = value * factor
    return rescaled


@dataclass(frozen=True)
class Learnt:
    """The answer to a ``question``, and the ``trials`` that led to it.

    ``kernel`` is the [kernel] table that was chosen, and ``values`` its learnt keys by their
    dotted paths.
    """

    question: Question
    kernel: dict[str, Any]
    values: Values
    trials: list[Trial]

    @classmethod
    def of(cls, question: Question, evaluate: Callable[[list[Values]], list[Trial]]) -> "Learnt":
        """Search, with ``evaluate`` trying each batch. Raises ConvergenceError if all fail."""
        best, trials = search(question.ranges, question.loss, evaluate)
        factor = best.scale if question.rescale else 1.0
        return cls(question, _rescaled(best.kernel, factor), _rescaled(best.values, factor), trials)

    @property
    def on_bound(self) -> list[str]:
        """The keys whose best value is an end of their range, so a better one may lie beyond."""
        searched = [each for each in self.question.ranges if len(each.values) > 1]
        return [
            each.path
            for each in searched
            if self.values[each.path] in (each.values[0], each.values[-1])
        ]

    @property
    def notes(self) -> list[str]:
        """What the user should be warned of."""
        return [
            f"kernel.{path} is best at the end of its range, {self.values[path]:.4g}"
            for path in self.on_bound
        ]

    @property
    def summary(self) -> dict[str, Any]:
        """The entry "learning" of a run's summary."""
        return {
            "loss": self.question.loss,
            "values": self.values,
            "on_bound": self.on_bound,
            "points": self.question.points,
            "candidates": len(self.trials),
            "dropped": sum(bool(trial.reason) for trial in self.trials),
        }

    def __str__(self) -> str:
        found = described(self.values) or "the kernel"
        return (
            f"Learnt {found} from {len(self.trials)} candidates on {self.question.points:,} "
            f"points, by the {self.question.loss} loss; {self.summary['dropped']} did not converge"
        )
