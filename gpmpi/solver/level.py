"""The equations on one set of points: F(z) = 0, and its linearisation there."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from sympy import Symbol

from gpmpi.arrays import Flags, Floats, Indices, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.samples import Samples
from gpmpi.gp.kernels import Functional
from gpmpi.gp.layout import Layout, State
from gpmpi.gp.prediction import Field, predict
from gpmpi.gp.sparsity import local_spacing
from gpmpi.language.formula import Values
from gpmpi.language.symbols import normal
from gpmpi.model.diffusion import BLUR
from gpmpi.model.model import Model
from gpmpi.model.rules import Rule
from gpmpi.parallel.collective import Comm, anywhere, largest, mean, together, total
from gpmpi.solver.grading import Grading
from gpmpi.solver.kinds import sort_by_kind
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.ordering import Ordering

_OFFSET_COUNTS = 1e-3  # Of a field's mean, in its variation, so that a constant field has a size.


@dataclass(frozen=True)
class Group:
    """This rank's ``points`` at which one rule holds, with their normals and the rule's data.

    Where the rule has several twins, those are the first ones.
    """

    rule: Rule
    points: Ints
    normals: Floats
    data: Floats

    def subset(self, keep: Flags) -> "Group":
        kept = keep[self.points]
        renumbered = (np.cumsum(keep) - 1)[self.points[kept]]
        return Group(self.rule, renumbered, self.normals[kept], self.data[kept])


class Tangent(NamedTuple):
    """One group's equations to first order.

    ``residual`` is F, of shape (points, equations). A third axis of ``jacobian`` runs over the
    rule's variables, and one of ``on_constants`` over the unknown constants.
    """

    residual: Floats
    jacobian: Floats
    on_constants: Floats

    def reach(self, sizes: Floats) -> Floats:
        """Return the most that F changes, if the variables change by ``sizes``."""
        return np.einsum("pev,pv->pe", np.abs(self.jacobian), sizes)

    def applied(self, changes: Floats) -> Floats:
        """Return F after the variables have changed by ``changes`` (points, variables)."""
        return self.residual + np.einsum("pev,pv->pe", self.jacobian, changes)


def _data(model: Model, rule: Rule, coordinates: Floats, normals: Floats, inputs: Values) -> Floats:
    """Return the rule's data at these points, all finite. Not collective."""
    given = {normal(k, side): normals[:, side, k] for side, k in np.ndindex(normals.shape[1:])}
    data = model.scope.evaluate(rule.data, coordinates, {**given, **inputs})
    if not np.isfinite(data).all():
        point, column = np.argwhere(~np.isfinite(data))[0]
        place = zip(model.scope.coordinates, coordinates[point], strict=True)
        where = ", ".join(f"{name} = {x:.6g}" for name, x in place)
        raise InputError(
            f"The data in {rule.origins[column]} is not finite ({data[point, column]}) at "
            f"{where}. Look for a root or logarithm of a negative number, or a division by zero; "
            "where(condition, a, b) can give the value at such points."
        )
    return data


def make_groups(comm: Comm, model: Model, samples: Samples) -> list[Group]:
    """Return the groups of some places, with the interior of each zone first. Collective.

    Raises InputError if the data are not finite at some point.
    """
    kinds = sort_by_kind(comm, model, samples)
    groups = []
    with together(comm):
        for kind, points in kinds.items():
            rule = model.rule(kind)
            normals = samples.normals[points, : len(kind.sides)]
            coordinates = model.at_time(samples.coordinates[points])
            data = _data(model, rule, coordinates, normals, model.stage_inputs(1.0))
            groups.append(Group(rule, points, normals, data))
    return groups


def _layout(cloud: Cloud, unknowns: int, groups: list[Group]) -> Layout:
    """Give each point the functionals that its rule reads, by rising order. Collective."""
    read: list[set[Functional]] = [set() for _ in range(unknowns)]
    for group in groups:
        for variable in group.rule.variables:
            read[variable.unknown].add(variable.functional)
    functionals = tuple(
        tuple(sorted(each, key=lambda functional: functional.rank)) for each in read
    )
    present = [np.zeros((len(cloud), len(each)), bool) for each in functionals]
    for group in groups:
        for k, functional, _, twin in group.rule.variables:
            present[k][group.points + twin, functionals[k].index(functional)] = True
    return Layout.of(cloud.comm, functionals, np.hstack(present))


def _indices(layout: Layout, group: Group) -> Indices:
    return np.column_stack(
        [
            layout.index[k][group.points + twin, layout.functionals[k].index(functional)]
            for k, functional, _, twin in group.rule.variables
        ]
    )


def _pins(
    comm: Comm, layout: Layout, grading: Grading, groups: list[Group], floating: list[int]
) -> Indices:
    """Return the place in z of each of these unknowns' coarsest value. Collective.

    None is on an interface, whose conditions would be solved for it.
    """
    is_alone = np.zeros(len(grading.tier), bool)
    for group in groups:
        is_alone[group.points] = len(group.rule.zones) == 1
    pins = [np.empty(0, np.int32)]
    for k in floating:
        tiers = np.where(layout.support[:, k] & is_alone, grading.tier, np.inf)
        first = np.flatnonzero(tiers == -largest(comm, -tiers))[:1]
        pins.append(layout.value_index[first, k])
    return np.concatenate(pins)


@dataclass(frozen=True)
class Level:
    """A model on a set of points.

    For each of the ``groups``, ``indices`` says where its variables are in z: shape (points,
    variables). ``singular_distance`` is each point's distance to a likely singularity. ``lost`` is
    the largest share of a coefficient's change, or of a table's integral, that falls between the
    points.
    """

    model: Model
    cloud: Cloud
    ordering: Ordering
    grading: Grading
    groups: list[Group]
    layout: Layout
    indices: list[Indices]
    spacing: Floats
    singular_distance: Floats
    pinned: Indices  # The value in z that holds each floating unknown still, if on this rank.
    lost: float = 0.0
    is_refined: bool = False  # If so, its points count by the volumes that they stand for.
    blur: float = 0.0  # Spacings, over which a stage smooths a coefficient of diffusion.

    @classmethod
    def of(
        cls, model: Model, cloud: Cloud, ordering: Ordering, grading: Grading, groups: list[Group]
    ) -> "Level":
        """Return the level, with no singularity marked. Collective."""
        layout = _layout(cloud, len(model.unknowns), groups)
        return cls(
            model=model,
            cloud=cloud,
            ordering=ordering,
            grading=grading,
            groups=groups,
            layout=layout,
            indices=[_indices(layout, group) for group in groups],
            spacing=local_spacing(cloud),
            singular_distance=np.full(len(cloud), np.inf),
            pinned=_pins(cloud.comm, layout, grading, groups, model.floating),
        )

    @property
    def comm(self) -> Comm:
        return self.cloud.comm

    @property
    def is_linear(self) -> bool:
        return all(group.rule.linear for group in self.groups)

    @cached_property
    def is_singular(self) -> bool:
        """Whether it has a likely singularity. Collective."""
        return anywhere(self.comm, np.isfinite(self.singular_distance).any())

    @cached_property
    def blurs(self) -> Floats:
        """The ``blur`` at each point, as a length."""
        meant = self.grading.pitch * mean(self.comm, self.spacing / self.grading.pitch)
        return self.blur * meant * self.cloud.metric.unit.min()

    @property
    def inner_groups(self) -> range:
        """The numbers of the groups that are the zones' interiors."""
        return range(len(self.model.materials))

    @cached_property
    def nudged(self) -> Floats:
        """The points' coordinates, with those on an interface just within their own zones."""
        return self.model.region.zones.within(self.cloud.coordinates, self.cloud.zones)

    def subset(self, keep: Flags) -> "Level":
        """Return the level on some of the points, which stay on their ranks. Collective."""
        level = Level.of(
            self.model,
            self.cloud.subset(keep),
            self.ordering.subset(keep),
            self.grading.subset(keep),
            [group.subset(keep) for group in self.groups],
        )
        return replace(
            level, singular_distance=self.singular_distance[keep], is_refined=self.is_refined
        )

    def coarsened(self, count: int) -> "Level":
        """Return the level on the first ``count`` points by tier. Collective."""
        return self if count >= self.cloud.count else self.subset(self.grading.tier < count)

    def at_stage(self, time: float, rate: float, pasts: Floats) -> "Level":
        """Return the level with the data of an implicit stage. Collective.

        ``pasts`` has a row for each point, and a column for each level of the evolution.
        """
        groups = []
        blurs = self.blurs
        with together(self.comm):
            for group in self.groups:
                twins = range(len(group.rule.zones))
                inputs = self.model.stage_inputs(rate, [pasts[group.points + k] for k in twins])
                inputs[BLUR] = blurs[group.points]
                coordinates = self.model.at_time(self.cloud.coordinates[group.points], time)
                data = _data(self.model, group.rule, coordinates, group.normals, inputs)
                groups.append(Group(group.rule, group.points, group.normals, data))
        return replace(self, groups=groups)

    def with_present_data(self) -> "Level":
        """Return a steady level with its data read again, after a fit has changed them."""
        return self.at_stage(0.0, 1.0, np.empty((len(self.cloud), 0)))

    def sizes(self, length: Floats | float, amplitudes: Floats) -> Floats:
        """Return the size of each entry of z, for fields that vary over ``length``."""
        unit = self.cloud.metric.unit
        tables = [
            amplitude * np.stack([functional.size(length, unit) for functional in each], axis=-1)
            for amplitude, each in zip(amplitudes, self.layout.functionals, strict=True)
        ]
        return self.layout.entries(tables)

    def smooth_sizes(self, amplitudes: Floats) -> Floats:
        """Return the size of each entry of z, for half a sine wave across the domain."""
        return self.sizes(self.cloud.metric.side / np.pi, amplitudes)

    @property
    def volumes(self) -> Floats:
        """How much of the domain each point stands for, up to a factor."""
        return self.grading.pitch ** (self.model.dimension * self.is_refined)

    @cached_property
    def shares(self) -> Floats:
        """How much each point counts in each field's mean: shape (points, fields). Collective."""
        volumes = self.volumes[:, None] * self.layout.support
        return volumes / total(self.comm, volumes.sum(axis=0))

    def rms(self, values: Floats) -> Floats:
        """Return each field's RMS, given values of shape (..., points, fields). Collective."""
        with np.errstate(over="ignore"):
            squares = np.einsum("...pk,...pk->...k", values * self.shares, values)
        return np.sqrt(total(self.comm, squares))

    def norms(self, state: State) -> Floats:
        """Return the RMS of each unknown's values. Collective."""
        return self.rms(state.values)

    def centred(self, state: State) -> Floats:
        """Return the values less nearly all of their means. Collective."""
        return self._centred(state.values)

    def _centred(self, values: Floats) -> Floats:
        means = total(self.comm, (values * self.shares).sum(axis=0))
        return values - (1 - _OFFSET_COUNTS) * means * self.layout.support

    def variation(self, state: State) -> Floats:
        """Return each unknown's size, for which an offset counts little. Collective."""
        if self.model.evolution:  # Its known parts are too narrow to count.
            return self.rms(self.centred(state))
        known = self.model.known_parts(self.cloud.coordinates, state.constants)
        return self.rms(self._centred(state.values + known))

    def state(self, entries: Floats | float = 0.0, constants: Floats | None = None) -> State:
        """Return a state on this level. By default its constants are those guessed."""
        if constants is None:
            guesses = [each.guess for each in self.model.problem.parameters.values()]
            constants = np.array(guesses + [0.0] * len(self.model.floating))
        return State(self.layout, np.zeros(self.layout.size) + entries, constants)

    def predicted(
        self,
        cloud: Cloud,
        fields: list[Field],
        constants: Floats | None = None,
        derivatives: bool = True,
    ) -> State:
        """Return the state that fields on another ``cloud`` give here. Collective.

        Without ``derivatives`` those are 0, which is quicker.
        """
        functionals = self.layout.functionals
        wanted = [each if derivatives else each[:1] for each in functionals]
        found = predict(cloud, fields, wanted, self.cloud.coordinates, zones=self.cloud.zones)
        tables = [
            np.pad(table, [(0, 0), (0, len(each) - table.shape[1])])
            for table, each in zip(found, functionals, strict=True)
        ]
        return self.state(self.layout.entries(tables), constants)

    def tangents(self, state: State) -> list[Tangent]:
        """Return each group's equations, linearised about the state. Not collective."""
        constants = dict(zip(self.model.constants, state.constants.tolist(), strict=True))
        tangents = []
        for group, index in zip(self.groups, self.indices, strict=True):
            rule = group.rule
            points, variables = index.shape
            values: dict[Symbol, Floats | float] = dict(constants)
            values.update(zip(rule.data_symbols, group.data.T, strict=True))
            values.update(zip(rule.symbols, state.entries[index.T], strict=True))
            columns = 1 + variables + len(constants)
            table = rule.tangent(values, points).reshape(points, len(rule.labels), columns)
            slopes = table[..., 1:]
            tangents.append(
                Tangent(table[..., 0], slopes[..., :variables], slopes[..., variables:])
            )
        return tangents
