"""Conservation laws and boundary conditions at quadrature nodes, with their slopes."""

from typing import NamedTuple

import numpy as np
from sympy import Add, Expr, S, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.quadrature import Nodes
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import Jet, jets_in, normal, substitute, symbols_in
from gpmpi.model.fluxes import Law, conservation_laws
from gpmpi.model.model import Model

# Of the domain's size: the length over which a value counts as much as a slope does, when the
# conditions are to cancel the flux. A Robin condition then cancels the slope unless it is stiffer.
_STIFF = 1e-3
_UNCANCELLED = 0.1  # Of the flux's dependence on the normal slope. With more left, it is not given.
_INDEPENDENT = 1e-8  # Conditions that differ by less at a node count as one.


class AtNodes(NamedTuple):
    """What the laws read at some nodes. All but the first two are for a stage of a time step."""

    jets: Floats
    constants: Floats
    time: float | None
    rate: float
    pasts: Floats

    def subset(self, keep: Flags | slice) -> "AtNodes":
        return self._replace(jets=self.jets[keep], pasts=self.pasts[keep])


class Laws:
    """A model's conservation laws and conditions, with their slopes. Not collective.

    They are functions of each unknown's value and gradient, and of the constants.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.laws: list[Law] = conservation_laws(model)
        coordinates = len(model.scope.coordinates)
        orders = np.eye(1 + model.dimension, coordinates, -1, dtype=int).tolist()
        jets = [Jet(name, tuple(each)) for name in model.unknowns for each in orders]
        self.jets = [jet.symbol for jet in jets]
        self._symbols: list[Symbol] = [*self.jets, *model.constants]
        self._inside = self._with_slopes([t for law in self.laws for t in (law.source, *law.flux)])
        self.outflow_terms = [
            Add(*(normal(axis) * term for axis, term in enumerate(law.flux))) for law in self.laws
        ]
        self._on_boundary = [
            self._with_slopes(
                [*self.outflow_terms, *(c.residual for c in each if model.order([c]) < 2)]
            )
            for each in model.conditions
        ]

    @property
    def only_diffuse(self) -> bool:
        """Whether no source reads a slope, and no flux moves an unknown that has none."""
        model = self._model
        terms = [term for law in self.laws for term in (law.source, *law.flux)]
        jets = jets_in(terms, model.unknowns)
        slopes = {jet.symbol for jet in jets if any(jet.orders[: model.dimension])}
        fluxes = [term for law in self.laws for term in law.flux]
        carried = substitute(fluxes, dict.fromkeys(slopes, S.Zero))
        sources = [law.source for law in self.laws]
        return not (jets_in(carried, model.unknowns) or symbols_in(sources) & slopes)

    def _with_slopes(self, terms: list[Expr]) -> Formula:
        if self._model.evolution is not None:
            terms = [self._model.evolution.implicit(term) for term in terms]
        slopes = [partial(terms, symbol) for symbol in self._symbols]
        return Formula(each for row in zip(terms, *slopes, strict=True) for each in row)

    def _evaluate(self, formula: Formula, nodes: Nodes, at: AtNodes) -> Floats:
        model = self._model
        given = dict(zip(self._symbols, [*at.jets.T, *at.constants], strict=True))
        given |= model.stage_inputs(at.rate, at.pasts)
        given |= {normal(axis): column for axis, column in enumerate(nodes.normals.T)}
        table = model.scope.evaluate(formula, model.at_time(nodes.coordinates, at.time), given)
        width = 1 + len(self._symbols)
        # A node may lie just within a round hole, or on a singularity of the data.
        table[~np.isfinite(table).all(axis=1)] = 0.0
        return table.reshape(len(table), table.shape[1] // width, width)

    def inside(self, nodes: Nodes, at: AtNodes) -> Floats:
        """Return each law's source and flux: shape (nodes, laws, 1 + d, 1 + slopes)."""
        table = self._evaluate(self._inside, nodes, at)
        return table.reshape(len(table), len(self.laws), 1 + self._model.dimension, table.shape[2])

    def outflows(
        self, nodes: Nodes, at: AtNodes, amplitudes: Floats, side: Floats
    ) -> tuple[Floats, Flags]:
        """Return each law's flux · n, shape (nodes, laws, 1 + slopes), and where it is not given.

        From each is taken the multiple of the conditions that best cancels its slopes, so their
        data stand in for the stencils if they can. The domain has this ``side`` along each axis.
        """
        sizes = np.outer(amplitudes, np.append(1, 1 / (_STIFF * side))).ravel()
        count = len(self.laws)
        outflows = np.zeros((len(at.jets), count, 1 + len(self._symbols)))
        is_open = np.zeros((len(at.jets), count), bool)
        entries = np.array(self._model.conditions_of)[nodes.parts]
        for entry in np.unique(entries[entries >= 0]):
            here = entries == entry
            on_part = nodes.subset(here)
            table = self._evaluate(self._on_boundary[entry], on_part, at.subset(here))
            flux, conditions = np.split(table, [count], axis=1)
            scaled = conditions[..., 1 : 1 + len(sizes)] * sizes
            lengths = np.linalg.norm(scaled, axis=2, keepdims=True).clip(np.finfo(float).tiny)
            inverse = np.linalg.pinv(scaled / lengths, _INDEPENDENT)
            multiples = (flux[..., 1 : 1 + len(sizes)] * sizes) @ inverse
            outflows[here] = flux - (multiples / lengths.swapaxes(1, 2)) @ conditions
            before, after = (_across(each, on_part, sizes) for each in (flux, outflows[here]))
            is_open[here] = after > _UNCANCELLED * before
        return outflows, is_open


def _across(flux: Floats, nodes: Nodes, sizes: Floats) -> Floats:
    """Return how strongly a flux depends on the unknowns' normal slopes: shape (nodes, laws)."""
    dimension = nodes.normals.shape[1]
    slopes = flux[..., 1 : 1 + len(sizes)].reshape(*flux.shape[:2], -1, 1 + dimension)[..., 1:]
    along_normal = np.einsum("nlkd,nd->nlk", slopes, nodes.normals)
    return np.linalg.norm(along_normal * sizes[:: 1 + dimension], axis=2)
