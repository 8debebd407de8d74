"""Unknowns of a stepped problem whose mean nothing decides, though their value is read.

Gauss's law on a periodic domain gives a field only up to a constant. The force on the charges reads
that constant, but no choice of it changes how much charge there is. Not collective.
"""

from sympy import Expr

from gpmpi.language.symbols import jets_in
from gpmpi.model.floating import floating_unknowns
from gpmpi.model.fluxes import conservation_laws
from gpmpi.model.model import Model


def _fields(model: Model, expression: Expr, in_time: bool = False) -> set[str]:
    return {j.field for j in jets_in([expression], model.unknowns) if j.orders[-1] or not in_time}


def free_means(model: Model) -> list[int]:
    """Return the numbers of such unknowns."""
    if model.evolution is None or not model.region.periodic.all() or model.region.holes:
        return []
    residuals = [equation.residual for equation in model.equations]
    evolved = [_fields(model, residual, in_time=True) for residual in residuals]
    constraints = [row for row, names in enumerate(evolved) if not names]
    own = [model.equations[row] for row in constraints]
    candidates = [
        k
        for k in floating_unknowns(own, model.unknowns, model.dimension)
        if not model.evolution.orders[k] and model.order(own, [model.unknowns[k]]) > 0
    ]
    if not candidates:
        return []

    # What the integrals of the constraints read, and what the integrals of that read in turn.
    sources = dict(enumerate(residuals)) | {law.row: law.source for law in conservation_laws(model)}
    rows = set(constraints)
    read: set[str] = set()
    for _ in residuals:
        read = read.union(*(_fields(model, sources[row]) for row in rows))
        rows |= {row for row, names in enumerate(evolved) if names & read}
    return [k for k in candidates if model.unknowns[k] not in read]
