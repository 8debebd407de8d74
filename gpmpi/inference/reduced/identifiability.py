"""What a reduced fit's readings cannot determine, and no wide prior would show. Not collective."""

import numpy as np

from gpmpi.errors import ConvergenceError
from gpmpi.inference.diagnostics import refuse_constants
from gpmpi.inference.reduced.beliefs import WIDE
from gpmpi.inference.reduced.search import Search

_UNDETERMINED = 0.1  # Of its wide prior: the deviation of a constant that the data hardly see.
_SEEN = 5.0  # In deviations of the noise: what doubling a field must do to the readings to matter.
_SLOPES_ERROR = 2e-3  # Of a column of slopes.
_INVOLVED = 0.1  # Of that doubling: what another must undo, to be named.


def refuse_unseen_constants(search: Search) -> None:
    """Raise ConvergenceError if one with no prior is hardly narrower than its stand-in for one."""
    sought = search.sought
    variances = search.posterior.covariance.diagonal()
    unseen = [
        name
        for (name, keys), variance in zip(
            sought.model.problem.parameters.items(), variances, strict=False
        )
        if not keys.prior_std and variance > (_UNDETERMINED * WIDE * search.sizes[name]) ** 2
    ]
    if unseen:
        refuse_constants(unseen)


def refuse_ratios(search: Search) -> None:
    """Raise ConvergenceError if constants, or other fields' levels, can undo a field's doubling.

    A source and a conductivity do so. The fit would shrink both, and their priors with them.
    """
    sought = search.sought
    model = sought.model
    posterior = search.posterior
    design = posterior.design
    slopes = design.slopes / design.by_row(posterior.belief.noise)[:, None]
    parameters = model.problem.parameters
    fields = [n for n in model.sought if not model.problem.kernel.for_unknown(n).given("amplitude")]
    levels = {name: j for j, name in enumerate(parameters) if not parameters[name].prior_std}
    levels |= {name: sought.block(name).start for name in fields}
    for name in fields:
        others = [other for other in levels if other != name and not sought.is_additive(other)]
        if not others or len(slopes) <= 2 * len(others):
            continue
        field = sought.fields[name]
        doubling = field.coefficients.copy()
        doubling[0] += np.mean(field.centre(sought.probes))
        moved = slopes[:, sought.block(name)] @ doubling
        columns = slopes[:, [levels[other] for other in others]]
        columns /= np.maximum(np.linalg.norm(columns, axis=0), np.finfo(float).tiny)
        undone = np.linalg.lstsq(columns, moved)[0]
        size = float(np.linalg.norm(moved))
        if size > _SEEN and np.linalg.norm(moved - columns @ undone) < _SLOPES_ERROR * size:
            named = np.compress(np.abs(undone) > _INVOLVED * size, others)
            raise ConvergenceError(
                f"The data cannot determine the size of {name}: it is not identifiable, since a "
                f"change of {', '.join(named)} makes up for it. Fix one of them in [define], give "
                "a prior, or observe one of them or a flux."
            )
