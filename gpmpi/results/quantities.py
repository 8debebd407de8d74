"""What a picture or an export shows of a solution. Collective."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.language.formula import Formula
from gpmpi.parallel.collective import mean, together
from gpmpi.results.solution import Solution


class Quantity(NamedTuple):
    of: str
    kind: Literal["value", "error", "std"]
    values: Floats

    @property
    def title(self) -> str:
        return self.of if self.kind == "value" else f"{self.kind}({self.of})"


def quantities(solution: Solution, of: Sequence[str], points: Floats) -> list[Quantity]:
    """Return each expression at this rank's points, with its error and its deviation where those are known."""
    model, found = solution.model, []
    values = solution.evaluate(points, of)
    spread = (
        None
        if solution.snapshots[-1].fields[0].samples is None
        else solution.evaluate(points, of, std=True)
    )
    for k, text in enumerate(of):
        found.append(Quantity(text, "value", values[:, k]))
        # An [exact] that was a Python function is not stored with a result, and then there is no error to show.
        with suppress(InputError):
            if text in model.exact:
                with together(solution.comm):
                    error = (
                        values[:, k]
                        - model.scope.evaluate(Formula([model.exact[text]]), points)[:, 0]
                    )
                floating = model.unknowns.index(text) in model.floating
                found.append(
                    Quantity(
                        text, "error", error - (mean(solution.comm, error) if floating else 0.0)
                    )
                )
        if spread is not None:
            found.append(Quantity(text, "std", spread[:, k]))
    return found
