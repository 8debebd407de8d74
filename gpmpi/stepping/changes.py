"""Whether a problem is still the one that a stored run began. All is collective."""

import math

import numpy as np

from gpmpi.arrays import uniform
from gpmpi.model.model import Model
from gpmpi.parallel.collective import together, total
from gpmpi.results.solution import Solution
from gpmpi.spatial.cloud import Cloud

_MAY_CHANGE = ("end", "adapt", "checkpoint_seconds")  # Of [time].
_PROBES = 65_536  # Pairs of a point and a time at which a function is read,
_LEAST_TIMES = 4  # unless that would leave each point fewer times than this.
_SAME = 1e-11  # Of the sum of magnitudes. Other ranks and processors round the sum otherwise.


def fingerprints(model: Model, cloud: Cloud, end: float) -> dict[str, list[float]]:
    """Return a weighted sum of each Python function's values, and the sum of their magnitudes.

    It is read at the points, each at its own random times up to ``end``. Every rank gets the same
    sums. An error in a function is raised on all ranks.
    """
    functions = [name for name, value in model.problem.define.items() if callable(value)]
    if not functions:
        return {}
    repeats = max(math.ceil(_PROBES / cloud.count), _LEAST_TIMES)
    probes = cloud.start * repeats + np.arange(len(cloud) * repeats)
    places = np.repeat(cloud.coordinates, repeats, axis=0)
    at = np.column_stack([places, end * uniform(probes, 0)])
    weights = uniform(probes, 1)
    sums = np.zeros((len(functions), 2))
    with together(cloud.comm), np.errstate(all="ignore"):
        if len(at):  # A user's function need not take empty arrays.
            for row, name in enumerate(functions):
                values = model.scope.sources[name](at, model.value(name).orders)
                values = np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
                sums[row, 0] = values @ weights
                sums[row, 1] = np.abs(values).sum()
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
    """Return the keys in which ``model`` differs from a stored run's, or else the files and data.

    [outputs] and some keys of [time] are left out, since they may change.
    """
    before = stored.problem.as_keys("json")
    after = model.problem.as_keys("json")
    for keys, points in ((before, stored.problem.points), (after, model.problem.points)):
        keys["points"] |= {"count": points.even, "layout": points.layout or "even"}
        keys["outputs"] = None
        keys["time"] = keys.get("time", {}) | dict.fromkeys(_MAY_CHANGE)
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
    functions = _changed_functions(stored, model)
    return files + [f"define.{name}" for name in arrays + functions]
