"""Whether a problem is still the one that a stored run began. All is collective."""

import math

import numpy as np

from gpmpi.arrays import uniform
from gpmpi.model.model import Model
from gpmpi.parallel.collective import together, total
from gpmpi.results.solution import Solution
from gpmpi.spatial.cloud import Cloud

_PROBES = 65_536  # Pairs of a point and a time at which a function is read, if each point gets enough times.
_LEAST_TIMES = 4
_SAME = 1e-11  # Of the sum of magnitudes. Other ranks and processors round the sum otherwise.


def fingerprints(model: Model, cloud: Cloud, end: float) -> dict[str, list[float]]:
    """Return, for each Python function, a weighted sum of its values and the sum of their magnitudes.

    It is read at the points, each at its own random times up to ``end``.
    """
    functions = [name for name, value in model.problem.define.items() if callable(value)]
    if not functions:
        return {}
    repeats = max(math.ceil(_PROBES / cloud.count), _LEAST_TIMES)
    probes = cloud.start * repeats + np.arange(len(cloud) * repeats)
    at = np.column_stack([np.repeat(cloud.coordinates, repeats, axis=0), end * uniform(probes, 0)])
    sums = np.zeros((len(functions), 2))
    with together(cloud.comm), np.errstate(all="ignore"):
        for row, name in zip(sums, functions if len(at) else [], strict=False):
            values = model.scope.sources[name](at, model.value(name).orders)
            values = np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
            row[:] = values @ uniform(probes, 1), np.abs(values).sum()
    return dict(zip(functions, total(cloud.comm, sums).tolist(), strict=True))


def _changed_functions(stored: Solution, model: Model) -> list[str]:
    assert stored.problem.time is not None
    now = fingerprints(model, stored.snapshots[-1].cloud, stored.problem.time.end)
    return [
        name
        for name, then in stored.summary.get("fingerprints", {}).items()
        if name not in now or not np.allclose(now[name], then, rtol=0, atol=_SAME * then[1])
    ]


def differences(stored: Solution, model: Model) -> list[str]:
    """Return the keys and files in which ``model`` differs, apart from those that a resumed run may change."""
    before = stored.problem.as_keys("json")
    after = model.problem.as_keys("json")
    for keys in (before, after):
        keys["time"] = keys.get("time", {}) | {"end": None, "checkpoint_seconds": None}
    changed = [key for key in sorted({*before, *after}) if before.get(key) != after.get(key)]
    if changed:
        return changed
    files = [
        name
        for name, text in model.files.contents.items()
        if stored.model.files.contents.get(name) != text
    ]
    arrays = [
        name
        for name, old in stored.problem.arrays.items()
        if not np.array_equal(old, model.problem.define[name])
    ]
    return files + [f"define.{name}" for name in (*arrays, *_changed_functions(stored, model))]
