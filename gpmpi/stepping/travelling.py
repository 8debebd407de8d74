"""The data of a stepped problem that stay in place, and those that travel. Not collective."""

from sympy import Expr

from gpmpi.language.formula import separate
from gpmpi.language.symbols import Where, nodes, symbols_in
from gpmpi.model.model import Model
from gpmpi.refinement.data import Survey, surveys
from gpmpi.stepping.forcing import reads_of
from gpmpi.stepping.residuals import sources_in_time


def _in_place(model: Model, data: list[Expr]) -> list[Expr]:
    time = {model.scope.coordinates[-1], *(jet.symbol for jet in sources_in_time(model, data))}
    return [part for part in separate(data, time)[1].values() if symbols_in([part])]


def _travelling(model: Model, data: list[Expr]) -> list[Expr]:
    """Return the largest parts that are no sum or product of a shape and a strength."""
    reads = reads_of(model.scope, list(nodes(data)))
    found = []
    pending = list(data)
    while pending:
        node = pending.pop()
        if not (reads[node].time and reads[node].place):
            continue
        is_a_switch = isinstance(node, Where) and not reads[node.args[0]].place
        if node.is_Add or node.is_Mul or is_a_switch:
            pending += node.args
        else:
            found.append(node)
    return list(dict.fromkeys(found))


def in_place_and_travelling(model: Model) -> tuple[list[Survey], list[Survey]]:
    """Return the surveys that one look serves, and those that must be made again and again."""
    every = surveys(model)
    travelling = [each._replace(data=_travelling(model, each.data)) for each in every]
    return (
        [each._replace(data=_in_place(model, each.data)) for each in every],
        [each for each in travelling if each.data],
    )
