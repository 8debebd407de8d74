"""Outputs with their errors.

An output is taken of the solution and of others like it: coarser ones, or posterior samples. Its
error is what they differ by, plus that of the quadrature.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sympy import Expr, Symbol

from gpmpi.arrays import Floats, uniform
from gpmpi.errors import excerpt
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.prediction import Field
from gpmpi.language.algebra import Value, entries, shape
from gpmpi.language.formula import Formula
from gpmpi.model.model import Model
from gpmpi.model.outputs import reductions_in
from gpmpi.parallel.collective import mean, rms, together
from gpmpi.results.reductions import Reducer, Variant
from gpmpi.results.snapshot import Comparison, Snapshot, check_orders
from gpmpi.timing import phase

_ROUNDING = 1e-13  # Of a value.
_MOST_SAMPLES = 30  # Each costs a prediction. They give a deviation to 13 %.
_SLIGHT = 0.01  # Of each, since they are right only to first order.
_KEPT = 0.6  # Of the points, to see what interpolating between them costs.
_THINNED_SHARE = 0.3  # Of the difference from that. Its error is several times as large.
_REACH = 30  # Points, for predicting a changed copy of a dense solution.


class Output(NamedTuple):
    """A ``value`` and its estimated ``error``. For a vector or a matrix both are lists."""

    value: Any
    error: Any


def component_titles(model: Model, title: str, sizes: tuple[int, ...]) -> list[str]:
    """Return a title such as U[x] for each entry of a value of this shape, row by row."""
    if not sizes:
        return [title]
    along = [name for name in model.region.names if name != "t"]
    axes = [along if size == len(along) else [str(k + 1) for k in range(size)] for size in sizes]
    whole = title if title.isidentifier() else f"({title})"
    return [f"{whole}[{', '.join(index)}]" for index in itertools.product(*axes)]


def flattened(model: Model, outputs: Mapping[str, Mapping[str, Any]]) -> dict[str, Output]:
    """Return a summary's outputs with an entry for each component."""
    flat: dict[str, Output] = {}
    for name, output in outputs.items():
        titles = component_titles(model, name, np.shape(output["value"]))
        figures = (np.array(output[key], float).ravel().tolist() for key in Output._fields)
        flat |= dict(zip(titles, map(Output, *figures), strict=True))
    return flat


def check_outputs(model: Model, kernels: list[Kernel], outputs: Mapping[str, Value]) -> None:
    """Raise InputError if an output takes a derivative that the kernels lack."""
    for name, value in outputs.items():
        integrands = [each.of for each in reductions_in(model.scope, entries(value)).values()]
        check_orders(model, kernels, integrands, f"The output {excerpt(name)}")


def _changed(field: Field, change: Floats) -> Field:
    return replace(
        field, values=field.values + change, weights=None, neighbours=field.neighbours or _REACH
    )


def _stand_ins(snapshot: Snapshot, estimates: Sequence[float]) -> list[Comparison]:
    """Return solutions that are off by their estimated errors, for want of coarser ones.

    One is shifted, one is scaled about its mean, and one has fewer points.
    """
    comm = snapshot.cloud.comm
    shifted = []
    scaled = []
    for field, estimate in zip(snapshot.fields, estimates, strict=True):
        is_value = np.arange(len(field.functionals)) == 0
        lives = np.isfinite(field.values[:, 0])
        centred = field.values - mean(comm, field.values[lives, 0]) * is_value
        shifted.append(_changed(field, estimate * is_value))
        scaled.append(_changed(field, centred * estimate / (rms(comm, centred[lives, 0]) or 1.0)))
    cloud = snapshot.cloud
    kept = uniform(cloud.start + np.arange(len(cloud)), 0) < _KEPT
    fewer = [replace(field, values=field.values[kept]) for field in shifted]
    return [
        Comparison(replace(snapshot, fields=shifted), 1.0),
        Comparison(replace(snapshot, fields=scaled), 1.0),
        Comparison(Snapshot(cloud.subset(kept), fewer, snapshot.time), _THINNED_SHARE),
    ]


def _samples(snapshot: Snapshot, summary: Mapping[str, Any]) -> list[Variant]:
    draws = summary["parameter_samples"]
    variants = []
    drawn = [field.samples for field in snapshot.fields if field.samples is not None]
    for k in range(min(_MOST_SAMPLES, drawn[0].shape[2])):
        pairs = zip(snapshot.fields, drawn, strict=True)
        fields = [_changed(field, _SLIGHT * samples[..., k]) for field, samples in pairs]
        numbers = {
            Symbol(name): parameter["value"] + _SLIGHT * draw[k]
            for (name, parameter), draw in zip(summary["parameters"].items(), draws, strict=True)
        }
        variants.append(Variant(replace(snapshot, fields=fields), numbers))
    return variants


def _combined(model: Model, expressions: list[Expr], variant: Variant) -> Floats:
    origin = model.at_time(model.region.low[None], variant.snapshot.time)
    return model.scope.evaluate(Formula(expressions), origin, variant.numbers)[0]


def measured(
    model: Model,
    snapshot: Snapshot,
    comparisons: Sequence[Comparison],
    sampled: Snapshot | None,
    summary: Mapping[str, Any],
    outputs: Mapping[str, Value],
) -> dict[str, Output]:
    """Return the outputs of a snapshot, which may not be finite. Collective.

    Their errors come from a fit's ``sampled`` snapshot, or else from the ``comparisons``. The
    ``summary`` gives the error estimate, and any fitted parameters.
    """
    numbers = {Symbol(name): each["value"] for name, each in summary["parameters"].items()}
    is_refined = bool(comparisons) and sampled is None
    if sampled is not None:
        others = [Variant(sampled, dict(numbers)), *_samples(sampled, summary)]
    else:
        comparisons = comparisons or _stand_ins(snapshot, list(summary["error_estimate"].values()))
        others = [Variant(comparison.snapshot, dict(numbers)) for comparison in comparisons]
    variants = [Variant(snapshot, numbers), *others]
    expressions = [entry for value in outputs.values() for entry in entries(value)]
    reducer = Reducer(model, variants, is_refined)
    errors = {}
    with phase("outputs"):
        for symbol, reduction in reductions_in(model.scope, expressions).items():
            values, errors[symbol] = reducer(reduction)
            for variant, value in zip(variants, values.tolist(), strict=True):
                variant.numbers[symbol] = value
            errors[symbol] += _ROUNDING * abs(values[0])

    nudged = [
        Variant(snapshot, numbers | {key: numbers[key] + error}) for key, error in errors.items()
    ]
    with together(snapshot.cloud.comm):
        table = np.array([_combined(model, expressions, each) for each in [*variants, *nudged]])
    with np.errstate(invalid="ignore"):
        by_others, by_rules = np.split(np.abs(table[1:] - table[0]), [len(others)])
        if sampled is not None:
            error = np.sqrt(np.square(table[2 : len(variants)] - table[1]).mean(axis=0)) / _SLIGHT
        else:
            error = np.max(by_others.T * [comparison.share for comparison in comparisons], axis=1)
    figures = np.stack([table[0], error + by_rules.sum(axis=0)])
    cuts = np.cumsum([len(entries(value)) for value in outputs.values()])[:-1]
    return {
        name: Output(*each.reshape(2, *shape(value)).tolist())
        for (name, value), each in zip(
            outputs.items(), np.split(figures, cuts, axis=1), strict=True
        )
    }


def not_finite(name: str) -> str:
    """Return the message for an output that has no finite value."""
    return (
        f"the output {excerpt(name)} is not finite. Look for a root or logarithm of a negative "
        "number, a division by zero, or a part that holes have removed"
    )
