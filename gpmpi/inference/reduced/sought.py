"""All that a fit seeks, as one vector, and the forward problem that it sets. Not collective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sympy import Float

from gpmpi.arrays import Floats
from gpmpi.inference.reduced.cosines import Cosines, TrialField
from gpmpi.inputs.problem import Problem
from gpmpi.model.model import Model
from gpmpi.model.sought import TrialConstant, coupled_to
from gpmpi.solver.plan import Plan

_PROBES = 500  # Of the domain's box, at which a field is sized.
_FIRST_MODES = {1: 24, 2: 100, 3: 120}  # By dimension.


@dataclass(frozen=True)
class Changes:
    """So many changes of the sought fields.

    For a field's name, a derivative's orders and some places, ``of`` gives that derivative of each:
    shape (places, changes).
    """

    count: int
    of: Callable[[str, tuple[int, ...], Floats], Floats]


def _kernel_table(model: Model, plan: Plan, states: list[str]) -> dict[str, Any]:
    """Return the keys that the user gave for the fields that the equations solve for."""
    keys = dict(zip(model.unknowns, plan.keys, strict=True))
    given = {name: keys[name].model_dump(exclude_none=True) for name in states}
    return {
        name: {key: value for key, value in table.items() if "learn" not in str(value)}
        for name, table in given.items()
        if table
    }


def _edges(model: Model, plan: Plan) -> dict[str, str]:
    """Name a further field for each solved one, if their values on a part with [] are to be sought.

    One who gives a kernel for them means it to be their prior, as in a joint fit.
    """
    states = np.compress(model.states, model.unknowns).tolist()
    is_open = not all(model.problem.boundary.values()) and model.evolution is None
    are_of_second_order = all(model.order(model.equations, [name]) == 2 for name in states)
    are_given = any(_kernel_table(model, plan, states).values())
    if is_open and are_of_second_order and not are_given:
        return {name: f"{name}_on_the_open_boundary" for name in states}
    return {}


class Sought:
    """The ``constants``, and then so many ``modes`` of each of the ``fields``.

    ``vector`` holds them all. Setting it changes the data of the ``forward`` problem. ``edges``
    names the field that stands for each solved one on an open part of the boundary.
    """

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model = model
        problem = model.problem
        earlier = {} if plan.guess is None else plan.guess.summary["parameters"]
        self.constants = {
            name: TrialConstant(earlier[name]["value"] if name in earlier else keys.guess)
            for name, keys in problem.parameters.items()
        }
        centres = {name: model.centre_of(name) for name in model.sought}
        self.edges = _edges(model, plan)
        for state, name in self.edges.items():
            readings = model.readings_of(state)
            is_read = readings.size and state not in model.guess
            centres[name] = Float(readings.mean()) if is_read else model.centre_of(state)
        cosines = Cosines(model.region) if centres else None
        self.fields = {
            name: TrialField(model, cosines, centre) for name, centre in centres.items() if cosines
        }
        self.modes = 0
        self.resize(_FIRST_MODES[min(model.dimension, 3)] if self.fields else 0)
        self.forward = self._forward(plan)
        names = {*model.unknowns, *problem.parameters}
        self._couplings = {
            name: coupled_to(name, model.expressions) & names
            for name in (*self.constants, *self.fields)
        }
        self.probes = model.region.probes(_PROBES)

    def _forward(self, plan: Plan) -> Problem:
        problem = self.model.problem
        states = [name for name in problem.unknowns if name not in self.fields]
        keys = problem.as_keys()
        keys.update(unknowns=states, parameters={}, observations=[])
        keys["define"] |= self.constants | self.fields
        keys["kernel"] = _kernel_table(self.model, plan, states)
        keys["solver"].pop("samples", None)
        keys["guess"] = {name: text for name, text in problem.guess.items() if name in states}
        keys["exact"] = {}
        closing = [f"{state} = {name}" for state, name in self.edges.items()]
        keys["boundary"] = {part: texts or closing for part, texts in problem.boundary.items()}
        return Problem(**keys).within(problem.folder)

    def resize(self, modes: int) -> None:
        """Give each field more modes, which start at zero."""
        self.modes = modes
        for field in self.fields.values():
            field.coefficients = np.pad(field.coefficients, (0, modes - len(field.coefficients)))

    @property
    def size(self) -> int:
        return len(self.constants) + self.modes * len(self.fields)

    def block(self, name: str) -> slice:
        """Return where a field's coefficients are in the vector."""
        first = len(self.constants) + self.modes * list(self.fields).index(name)
        return slice(first, first + self.modes)

    @property
    def vector(self) -> Floats:
        values = [constant.value for constant in self.constants.values()]
        return np.concatenate([values, *(field.coefficients for field in self.fields.values())])

    @vector.setter
    def vector(self, vector: Floats) -> None:
        for constant, value in zip(self.constants.values(), vector.tolist(), strict=False):
            constant.value = value
        for name, field in self.fields.items():
            field.coefficients = vector[self.block(name)].copy()

    @property
    def coefficients(self) -> list[int]:
        """The numbers of the constants that multiply something, and whose guesses give a scale."""
        parameters = self.model.problem.parameters.items()
        return [
            number
            for number, (name, keys) in enumerate(parameters)
            if keys.guess and self.constants[name].value and not self.is_additive(name)
        ]

    def is_additive(self, name: str) -> bool:
        """Tell whether it is a source, or a boundary or initial value, and not a coefficient."""
        return not self._couplings[name]

    def is_nonlinear(self, name: str) -> bool:
        return name in self._couplings[name]

    def values(self, name: str, places: Floats) -> Floats:
        return self.fields[name](places, self.model.value(name).orders)

    def unit_changes(self, name: str, modes: slice) -> Changes:
        """Return one change for each of these modes of one field."""
        cosines = self.fields[name].cosines

        def changes(field: str, orders: tuple[int, ...], places: Floats) -> Floats:
            if field != name:
                return np.zeros((len(places), modes.stop - modes.start))
            return cosines.modes(places, orders, modes)

        return Changes(modes.stop - modes.start, changes)

    def changes(self, vectors: Floats) -> Changes:
        """Return the fields' part of changes of the vector, which are the columns given."""

        def changes(field: str, orders: tuple[int, ...], places: Floats) -> Floats:
            modes = self.fields[field].cosines.modes(places, orders, slice(self.modes))
            return modes @ vectors[self.block(field)]

        return Changes(vectors.shape[1], changes)
