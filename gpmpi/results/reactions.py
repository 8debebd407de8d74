"""A flux through part of the boundary, from the balance of the whole body. All is collective.

Where a fixed value ends, the flux is singular and its integral converges slowly. But for a law
div F + s = 0 and any smooth weight g,

    ∮ g F · n over the part = ∫ (∇g · F - g s) - ∮ g F · n over the rest,

and on the rest the conditions mostly give F · n. Finite elements find their reactions so.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sympy import Add, Expr, Matrix, S

from gpmpi.arrays import Floats
from gpmpi.geometry.quadrature import Nodes
from gpmpi.language.calculus import partial
from gpmpi.language.symbols import Jet, Where, jets_in, nodes, normal, substitute
from gpmpi.model.laws import AtNodes, Laws
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, together

# It gives expressions at some nodes, with a column for each.
type Evaluator = Callable[[list[Expr], Nodes], Floats]


class Reaction(NamedTuple):
    """An integrand as each law's outflow times its entry of ``weights``, plus a ``remainder``."""

    model: Model
    laws: Laws
    weights: list[Expr]
    remainder: Expr

    @classmethod
    def of(cls, model: Model, laws: Laws, integrand: Expr) -> "Reaction | None":
        """Return None unless it reads normal slopes as the fluxes do. Not collective."""
        facing: dict[Expr, Expr] = {normal(k): S(int(k == 0)) for k in range(model.dimension)}
        orders = (1,) + (0,) * (model.dimension - 1)
        slopes = [Jet(name, orders).symbol for name in model.unknowns]
        terms = substitute([*laws.outflow_terms, integrand], facing)
        table = Matrix([partial(terms, slope) for slope in slopes])
        # Each law must have a slope of its own, as those of heat, stress and viscous flow do.
        weights = []
        for law in range(len(laws.laws)):
            read = [k for k in range(len(slopes)) if table[k, law] != 0]
            if len(read) > 1:
                return None
            weights.append(table[read[0], -1] / table[read[0], law] if read else S.Zero)
        is_rough = any(isinstance(node, Where) for node in nodes(weights))
        if (
            not any(weights)
            or is_rough
            or jets_in(weights, [*model.unknowns, *model.scope.sources])
        ):
            return None
        flux = Add(*(g * term for g, term in zip(weights, laws.outflow_terms, strict=True)))
        return cls(model, laws, weights, integrand - flux)

    def inside(self) -> Expr:
        """Return the integrand over the volume. Not collective."""
        terms = []
        for weight, law in zip(self.weights, self.laws.laws, strict=True):
            terms.append(-weight * law.source)
            for orders, flux in zip(
                np.eye(len(law.flux), dtype=int).tolist(), law.flux, strict=True
            ):
                terms.append(self.model.scope.derivatives(weight, orders) * flux)
        return Add(*terms)

    def on_the_rest(
        self, comm: Comm, rest: Nodes, evaluate: Evaluator, amplitudes: Floats, side: Floats
    ) -> Floats:
        """Return the integrand at nodes of the other parts, for a domain of this ``side``."""
        laws = self.laws
        found = evaluate([*self.weights, *laws.jets, *self.model.constants], rest)
        weights, jets, constants = np.split(
            found, np.cumsum([len(self.weights), len(laws.jets)]), 1
        )
        at = AtNodes(
            np.nan_to_num(jets), constants[:1].ravel(), None, 0.0, np.empty((len(jets), 0))
        )
        with together(comm):
            outflows, _, _ = laws.outflows(rest, at, amplitudes, side)
        return -(weights * outflows[..., 0]).sum(axis=1)
