"""What a picture or an export shows of a solution. Collective."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.errors import InputError
from gpmpi.language.formula import Formula
from gpmpi.parallel.collective import mean, share, together
from gpmpi.results.solution import Solution


class Quantity(NamedTuple):
    """The ``values`` of the expression ``of``, or of its error or its standard deviation."""

    of: str
    kind: Literal["value", "error", "std"]
    values: Floats

    @property
    def title(self) -> str:
        return self.of if self.kind == "value" else f"{self.kind}({self.of})"


def _error(solution: Solution, unknown: str, points: Floats, values: Floats) -> Floats:
    """Return ``values`` less the exact ones, and less their mean if any constant may be added."""
    model = solution.model
    with together(solution.comm):
        exact = model.scope.evaluate(Formula([model.exact[unknown]]), points)[:, 0]
        error = values - exact
    if model.unknowns.index(unknown) in model.floating:
        error -= mean(solution.comm, error[np.isfinite(error)])
    return error


def on_every_rank(solution: Solution, of: str, points: Floats) -> Floats:
    """Evaluate at points that all the ranks hold, each taking its share. Collective."""
    own = points[share(solution.comm, len(points))]
    return np.concatenate(solution.comm.allgather(solution.evaluate(own, of)))


def quantities(solution: Solution, of: Sequence[str], points: Floats) -> list[Quantity]:
    """Return each expression at this rank's points, then its error and deviation if known.

    A vector or a matrix gives one for each of its components.
    """
    values = solution.evaluate(points, of)
    spread = solution.evaluate(points, of, std=True) if solution.sampled else None
    found = []
    for k, text in enumerate(title for each in of for title in solution.components(each)):
        found.append(Quantity(text, "value", values[:, k]))
        # An [exact] that was a Python function is not stored with a result, and then there is no
        # error to show.
        with suppress(InputError):
            if text in solution.model.exact:
                found.append(Quantity(text, "error", _error(solution, text, points, values[:, k])))
        if spread is not None:
            found.append(Quantity(text, "std", spread[:, k]))
    return found
