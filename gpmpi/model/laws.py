"""Conservation laws and boundary conditions at quadrature nodes, with their slopes."""

from collections.abc import Iterator
from operator import sub
from typing import NamedTuple

import numpy as np
from sympy import Add, Expr, S, Symbol

from gpmpi.arrays import Flags, Floats
from gpmpi.geometry.quadrature import Nodes
from gpmpi.language.calculus import partial
from gpmpi.language.formula import Formula
from gpmpi.language.symbols import Jet, jets_in, normal, on_twins, substitute, symbols_in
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


class Cancelling(NamedTuple):
    """The ``multiples`` of the conditions that are taken from the flux at some ``nodes``.

    Those are on a ``part`` of a ``zone``, and ``twins`` marks them for each of its sides.
    """

    zone: int
    part: int
    twins: list[Flags]
    nodes: Nodes
    multiples: Floats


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
        self.outflow_terms = [
            Add(*(normal(axis) * term for axis, term in enumerate(law.flux))) for law in self.laws
        ]
        self._across = [jet._replace(twin=1).symbol for jet in jets]
        self._formulas: dict[tuple[int, int, bool], Formula] = {}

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

    def _terms(self, zone: int, part: int) -> list[Expr]:
        """Return the sources and fluxes in a zone, or the outflows and conditions on a part."""
        model = self._model
        in_zone = model.materials.in_zone
        if part < 0:
            return in_zone([term for law in self.laws for term in (law.source, *law.flux)], zone)
        outflows = in_zone(self.outflow_terms, zone)
        conditions = list(model.conditions[model.conditions_of[part]])
        if part < model.region.first_interface:
            conditions = model.in_zone(conditions, zone)
        else:
            inflows = in_zone(self.outflow_terms, model.interfaces.zones(part)[1])
            outflows = list(map(sub, outflows, on_twins(inflows, model.unknowns, {0: 1})))
        return [*outflows, *(each.residual for each in conditions if model.order([each]) < 2)]

    def _symbols(self, is_interface: bool) -> list[Symbol]:
        return [*self.jets, *self._across * is_interface, *self._model.constants]

    def _formula(self, zone: int, part: int, slopes: bool) -> Formula:
        model = self._model
        key = (zone, model.conditions_of[part] if part >= 0 else -1, slopes)
        if key not in self._formulas:
            terms = self._terms(zone, part)
            if model.evolution is not None:
                terms = [model.evolution.implicit(term) for term in terms]
            symbols = self._symbols(part >= model.region.first_interface) if slopes else []
            columns = zip(terms, *(partial(terms, symbol) for symbol in symbols), strict=True)
            self._formulas[key] = Formula(each for row in columns for each in row)
        return self._formulas[key]

    def _evaluate(
        self, zone: int, part: int, nodes: Nodes, twins: list[AtNodes], slopes: bool = True
    ) -> Floats:
        model = self._model
        at = twins[0]
        symbols = self._symbols(len(twins) > 1)
        jets = [column for each in twins for column in each.jets.T]
        given = dict(zip(symbols, [*jets, *at.constants], strict=True))
        given |= model.stage_inputs(at.rate, [each.pasts for each in twins])
        given |= {normal(axis): column for axis, column in enumerate(nodes.normals.T)}
        places = model.at_time(nodes.coordinates, at.time)
        table = model.scope.evaluate(self._formula(zone, part, slopes), places, given)
        width = 1 + len(symbols) * slopes
        # A node may lie just within a round hole, or on a singularity of the data.
        table[~np.isfinite(table).all(axis=1)] = 0.0
        return table.reshape(len(table), table.shape[1] // width, width)

    def inside(self, nodes: Nodes, at: AtNodes, slopes: bool = True) -> Floats:
        """Return each law's source and flux: shape (nodes, laws, 1 + d, 1 + slopes)."""
        model = self._model
        shape = (len(self.laws), 1 + model.dimension, 1 + len(self._symbols(False)) * slopes)
        if len(model.materials) == 1:
            return self._evaluate(0, -1, nodes, [at], slopes).reshape(-1, *shape)
        table = np.empty((len(nodes.weights), *shape))
        for zone in np.unique(nodes.zones).tolist():
            here = nodes.zones == zone
            found = self._evaluate(zone, -1, nodes.subset(here), [at.subset(here)], slopes)
            table[here] = found.reshape(-1, *shape)
        return table

    def _groups(self, nodes: Nodes) -> Iterator[tuple[int, int, list[Flags]]]:
        """Yield a zone, a part, and the nodes of each twin, for all that share their conditions."""
        model = self._model
        entries = np.array(model.conditions_of)[nodes.parts]
        codes = np.where(entries < 0, -1, entries * len(model.materials) + nodes.zones)
        for code, example in zip(*np.unique(codes, return_index=True), strict=True):
            zone, part = int(nodes.zones[example]), int(nodes.parts[example])
            if code < 0:
                continue
            if part < model.region.first_interface:
                yield zone, part, [codes == code]
            elif zone == model.interfaces.zones(part)[0]:
                yield zone, part, [codes == code, (nodes.parts == part) & (codes != code)]

    def outflows(
        self, nodes: Nodes, at: AtNodes, amplitudes: Floats, side: Floats
    ) -> tuple[Floats, Flags, list[Cancelling]]:
        """Return each law's flux · n, shape (nodes, laws, 1 + slopes), and where it is not given.

        From each is taken the multiple of the conditions that best cancels its slopes, so their
        data stand in for the stencils if they can. The domain has this ``side`` along each axis.
        The outflow of both sides of an interface is at the first, and each has its own slopes.
        """
        sizes = np.outer(amplitudes, np.append(1, 1 / (_STIFF * side))).ravel()
        count = len(self.laws)
        outflows = np.zeros((len(at.jets), count, 1 + len(self._symbols(False))))
        is_open = np.zeros((len(at.jets), count), bool)
        cancelling = []
        for zone, part, twins in self._groups(nodes):
            on_part = nodes.subset(twins[0])
            table = self._evaluate(zone, part, on_part, [at.subset(each) for each in twins])
            both = np.tile(sizes, len(twins))
            flux, conditions = np.split(table, [count], axis=1)
            cancelling.append(
                Cancelling(zone, part, twins, on_part, _multiples(flux, conditions, both))
            )
            left = flux - cancelling[-1].multiples @ conditions
            before, after = (_across(each, on_part, both) for each in (flux, left))
            is_open[twins[0]] = after > _UNCANCELLED * before
            further = slice(1 + len(sizes), 1 + len(both))
            outflows[twins[0]] = np.delete(left, further, axis=2)
            if len(twins) > 1:
                outflows[twins[1], :, 1 : 1 + len(sizes)] = left[..., further]
        return outflows, is_open, cancelling

    def outflows_again(self, cancelling: list[Cancelling], at: AtNodes) -> Floats:
        """Return the outflows alone, shape (nodes, laws), with the multiples of an earlier call."""
        count = len(self.laws)
        outflows = np.zeros((len(at.jets), count))
        for zone, part, twins, nodes, multiples in cancelling:
            table = self._evaluate(zone, part, nodes, [at.subset(each) for each in twins], False)
            outflows[twins[0]] = (table[:, :count] - multiples @ table[:, count:])[..., 0]
        return outflows


def _multiples(flux: Floats, conditions: Floats, sizes: Floats) -> Floats:
    """Return the multiples of the conditions that best cancel the flux's slopes."""
    scaled = conditions[..., 1 : 1 + len(sizes)] * sizes
    lengths = np.linalg.norm(scaled, axis=2, keepdims=True).clip(np.finfo(float).tiny)
    inverse = np.linalg.pinv(scaled / lengths, _INDEPENDENT)
    multiples = (flux[..., 1 : 1 + len(sizes)] * sizes) @ inverse
    return multiples / lengths.swapaxes(1, 2)


def _across(flux: Floats, nodes: Nodes, sizes: Floats) -> Floats:
    """Return how strongly a flux depends on the unknowns' normal slopes: shape (nodes, laws)."""
    dimension = nodes.normals.shape[1]
    slopes = flux[..., 1 : 1 + len(sizes)].reshape(*flux.shape[:2], -1, 1 + dimension)[..., 1:]
    along_normal = np.einsum("nlkd,nd->nlk", slopes, nodes.normals)
    return np.linalg.norm(along_normal * sizes[:: 1 + dimension], axis=2)
