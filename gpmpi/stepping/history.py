"""The outputs of a run at every step, with their errors. Not collective."""

from typing import Any

import numpy as np
from scipy.ndimage import maximum_filter1d

from gpmpi.arrays import Floats
from gpmpi.language.algebra import entries, shape
from gpmpi.model.model import Model

_NEIGHBOURING = 5  # Comparisons, of which the largest counts. One may agree by chance.


def _listed(numbers: Floats) -> list[Any]:
    """JSON has no NaN."""
    listed = numbers.astype(object)
    listed[~np.isfinite(numbers)] = None
    return listed.tolist()


class History:
    """Each row has a time, and then the entries of all outputs or else their errors."""

    def __init__(self, model: Model) -> None:
        self._outputs = model.outputs
        widths = [len(entries(value)) for value in model.outputs.values()]
        ends = np.cumsum([1, *widths])
        self._columns = dict(zip(model.outputs, map(slice, ends, ends[1:]), strict=False))
        self._width = ends[-1]
        self._values: list[Floats] = []
        self._errors: list[Floats] = []
        self._recalled = np.empty((2, 0, self._width))  # The values and errors of an earlier run.

    def add(self, time: float, values: Floats) -> None:
        self._values.append(np.append(time, values))

    def compare(self, others: Floats, share: float) -> None:
        """Take the error of the latest values to be a share of their difference from others."""
        time, *values = self._values[-1]
        self._errors.append(np.append(time, share * np.abs(values - others)))

    def recall(self, outputs: dict[str, Any], unchanged: list[str]) -> None:
        """Go on from a summary's outputs, of which some are ``unchanged``."""
        kept = {name: outputs[name]["series"] for name in unchanged if "series" in outputs[name]}
        for name, series in kept.items():
            count = len(series["t"])
            if not self._recalled.size:
                self._recalled = np.full((2, count, self._width), np.nan)
                self._recalled[..., 0] = series["t"]
            both = np.array([series["value"], series["error"]], float)
            self._recalled[..., self._columns[name]] = both.reshape(2, count, -1)

    def _tables(self) -> Floats:
        values = np.reshape(self._values, (-1, self._width))
        errors = np.full_like(values, np.nan)
        if self._errors:
            compared = np.array(self._errors)
            largest = maximum_filter1d(compared, _NEIGHBOURING, axis=0, mode="nearest")
            errors = largest[
                np.searchsorted(compared[:, 0], values[:, 0]).clip(max=len(largest) - 1)
            ]
        return np.concatenate([self._recalled, [values, errors]], axis=1)

    def add_to(self, outputs: dict[str, Any]) -> None:
        """Give a summary's outputs their series, each of which ends with the output itself."""
        tables = self._tables()
        for name, output in outputs.items():
            sizes = shape(self._outputs[name])
            values, errors = tables[..., self._columns[name]].reshape(2, -1, *sizes)
            if len(values) and output["value"] is not None:
                output["error"] = np.fmax(output["error"], errors[-1]).tolist()
                values[-1] = output["value"]
                errors[-1] = output["error"]
            times = tables[0, :, 0].tolist()
            output["series"] = {"t": times, "value": _listed(values), "error": _listed(errors)}
