"""The equations at the collocation points: F(z) = 0, and its linearisation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from sympy import Add, Expr, Symbol

from gpmpi.arrays import Flags, Floats, Indices, Ints
from gpmpi.errors import InputError
from gpmpi.geometry.samples import Samples
from gpmpi.gp.kernels import Functional
from gpmpi.gp.layout import Layout
from gpmpi.gp.prediction import Field, predict
from gpmpi.gp.sparsity import local_spacing
from gpmpi.language.formula import Formula, Values
from gpmpi.language.scope import reading
from gpmpi.language.symbols import normal
from gpmpi.model.model import Model
from gpmpi.model.rules import Rule
from gpmpi.parallel.collective import Comm, together, total
from gpmpi.solver.kinds import sort_by_kind
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.ordering import Ordering

type Catalogue = tuple[tuple[Functional, ...], ...]


@dataclass(frozen=True)
class Group:
    """This rank's ``points`` at which one rule holds, with their normals and the rule's data there."""

    rule: Rule
    points: Ints
    normals: Floats
    data: Floats

    def subset(self, keep: Flags) -> "Group":
        kept = keep[self.points]
        return Group(
            self.rule, (np.cumsum(keep) - 1)[self.points[kept]], self.normals[kept], self.data[kept]
        )


class Linearisation(NamedTuple):
    """For one group: F, shape (points, equations), and ∂F/∂v, shape (points, equations, variables)."""

    residual: Floats
    jacobian: Floats

    def reach(self, sizes: Floats) -> Floats:
        """Return the most that F can change when the variables change by ``sizes``, shape (points, variables)."""
        return np.abs(self.jacobian * sizes[:, None, :]).sum(axis=2)


def evaluate_data(
    model: Model, rule: Rule, coordinates: Floats, normals: Floats, inputs: Values
) -> Floats:
    """Return the rule's data at these points, all finite. Not collective."""
    given = {normal(k, side): normals[:, side, k] for side, k in np.ndindex(normals.shape[1:])}
    data = model.scope.evaluate(rule.data, coordinates, {**given, **inputs})
    if not np.isfinite(data).all():
        point, column = np.argwhere(~np.isfinite(data))[0]
        where = ", ".join(
            f"{name} = {x:.6g}"
            for name, x in zip(model.scope.coordinates, coordinates[point], strict=True)
        )
        raise InputError(
            f"The data in {rule.origins[column]} is not finite ({data[point, column]}) at "
            f"{where}. Look for a root or logarithm of a negative "
            "number, or a division by zero; where(condition, a, b) can give the value at such points."
        )
    return data


def make_groups(comm: Comm, model: Model, samples: Samples) -> list[Group]:
    """Return the groups, the interior's first. Collective."""
    kinds, groups = sort_by_kind(comm, model, samples), []
    with together(comm):
        for kind, points in kinds.items():
            rule, normals = model.rule(kind), samples.normals[points, : len(kind)]
            groups.append(
                Group(
                    rule,
                    points,
                    normals,
                    evaluate_data(
                        model,
                        rule,
                        model.at_time(samples.coordinates[points]),
                        normals,
                        model.stage_inputs(1.0),
                    ),
                )
            )
    return groups


def catalogue(model: Model, rules: list[Rule]) -> Catalogue:
    """Return the functionals that the rules read of each unknown, by rising order."""
    return tuple(
        tuple(
            sorted(
                {v.functional for rule in rules for v in rule.variables if v.unknown == k},
                key=lambda functional: (functional.order, functional),
            )
        )
        for k in range(len(model.unknowns))
    )


@dataclass(frozen=True)
class Collocation:
    """A model on a set of points. Making one, and reading ``layout`` or ``spacing``, is collective.

    ``pitch`` is the spacing that was meant for each point's place, up to a constant. ``tier`` ranks the points
    for coarser levels: as the ordering does, but keeping that grading. ``lost`` is the largest share of a
    coefficient's change, or of a table's integral, that falls between the points.
    """

    model: Model
    cloud: Cloud
    ordering: Ordering
    groups: list[Group]
    tier: Ints
    pitch: Floats
    singular_distance: Floats
    lost: float = 0.0

    @property
    def comm(self) -> Comm:
        return self.cloud.comm

    def subset(self, keep: Flags) -> "Collocation":
        groups, ordering = [group.subset(keep) for group in self.groups], self.ordering.subset(keep)
        tier, pitch, distance = self.tier[keep], self.pitch[keep], self.singular_distance[keep]
        return Collocation(
            self.model, self.cloud.subset(keep), ordering, groups, tier, pitch, distance
        )

    def bind(self, time: float, inputs: Values) -> None:
        """Evaluate the data again, in place, for a stage whose ``inputs`` are numbers or have a row for each point."""
        with together(self.comm):
            for group in self.groups:
                own = {
                    key: value[group.points] if isinstance(value, np.ndarray) else value
                    for key, value in inputs.items()
                }
                at = self.model.at_time(self.cloud.coordinates[group.points], time)
                group.data[:] = evaluate_data(self.model, group.rule, at, group.normals, own)

    def coarsened(self, count: int) -> "Collocation":
        """Return the first ``count`` points by tier."""
        return self.subset(self.tier < count)

    @cached_property
    def spacing(self) -> Floats:
        return local_spacing(self.cloud)

    @cached_property
    def layout(self) -> Layout:
        functionals = catalogue(self.model, [group.rule for group in self.groups])
        measured = [np.zeros((len(self.cloud), len(each)), bool) for each in functionals]
        for group in self.groups:
            for k, functional, _ in group.rule.variables:
                measured[k][group.points, functionals[k].index(functional)] = True
        return Layout.of(self.comm, functionals, np.hstack(measured), len(self.model.constants))

    @cached_property
    def indices(self) -> list[Indices]:
        """For each group, where its variables are in z: shape (points, variables)."""
        layout, indices = self.layout, []
        for group in self.groups:
            own = [
                layout.index[k][group.points, layout.functionals[k].index(f)]
                for k, f, _ in group.rule.variables
            ]
            shared = [
                np.full(len(group.points), layout.size + j, np.int32)
                for j in range(layout.constants)
            ]
            indices.append(np.column_stack(own + shared))
        return indices

    @cached_property
    def pinned(self) -> Ints:
        """Where in z the value is that holds each floating unknown still, if on this rank."""
        first = np.flatnonzero(self.tier == 0)
        return np.array(
            [self.layout.index[k][i, 0] for k in self.model.floating for i in first], np.int64
        )

    def sizes(self, length: Floats | float, amplitudes: Floats) -> Floats:
        """Return the size of each entry of z for fields of these amplitudes that vary over ``length``."""
        unit = self.cloud.metric.unit
        return self.layout.vector(
            [
                amplitude
                * np.stack([functional.size(length, unit) for functional in each], axis=-1)
                for amplitude, each in zip(amplitudes, self.layout.functionals, strict=True)
            ]
        )

    def norms(self, z: Floats) -> Floats:
        """Return the RMS of each unknown's values. Collective."""
        with np.errstate(over="ignore"):
            return np.sqrt(
                total(self.comm, np.square(self.layout.values(z)).sum(axis=0)) / self.cloud.count
            )

    def predicted(
        self, cloud: Cloud, fields: list[Field], constants: Floats | float = 0.0
    ) -> Floats:
        """Return the z that fields on another ``cloud`` give here. Collective."""
        tables = predict(cloud, fields, list(self.layout.functionals), self.cloud.coordinates)
        return self.layout.vector(tables, constants)

    def _evaluate(self, which: str, z: Floats) -> list[Floats]:
        results = []
        for group, index in zip(self.groups, self.indices, strict=True):
            values: dict[Symbol, Floats] = dict(
                zip(group.rule.data_symbols, group.data.T, strict=True)
            )
            values |= dict(zip(group.rule.symbols, z[index.T], strict=True))
            results.append(getattr(group.rule, which)(values, len(index)))
        return results

    def residuals(self, z: Floats) -> list[Floats]:
        return self._evaluate("residual", z)

    def linearise(self, z: Floats) -> list[Linearisation]:
        return [
            Linearisation(residual, jacobian.reshape(*residual.shape, index.shape[1]))
            for residual, jacobian, index in zip(
                self.residuals(z), self._evaluate("jacobian", z), self.indices, strict=True
            )
        ]

    @property
    def guessed(self) -> Floats:
        """The constants to start from."""
        return np.array(
            [each.guess for each in self.model.problem.parameters.values()]
            + [0.0] * len(self.model.floating)
        )

    def measure(self, fields: list[Expr], label: str) -> Floats:
        """Return z for unknowns that equal these expressions. Not collective."""
        scope, tables = self.model.scope, []
        for field, functionals in zip(fields, self.layout.functionals, strict=True):
            with reading(label, ""):
                terms = [
                    Add(*(c * scope.derivatives(field, orders) for orders, c in f.terms))
                    for f in functionals
                ]
            tables.append(
                scope.evaluate(Formula(terms), self.model.at_time(self.cloud.coordinates, 0.0))
            )
        return self.layout.vector(tables, self.guessed)
