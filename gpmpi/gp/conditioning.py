"""Regression of what is measured at a point on a few others nearby. Nothing here is collective.

It is the one computation behind the factor's columns, prediction between points and multigrid
interpolation. One Cholesky factorisation of a block's Gram matrix regresses each slot on all
before it.
"""

from collections.abc import Iterator

import numpy as np

from gpmpi.arrays import Flags, Floats, Ints, SparseRows, starts
from gpmpi.errors import ConvergenceError
from gpmpi.gp.batches import SMALLEST_PIVOT, Scaling, make_batch, regress_blocks, survey
from gpmpi.gp.blocks import ABSENT, Regressions, Task
from gpmpi.gp.covariance import workspace
from gpmpi.gp.table import covariance_table, deviation

_MOST_RETRIES = 24  # Each halves the lengthscales. Only points that coincide fail so often.
_SAFE_PIVOT = 1e-23  # Of h^(2ν). It leaves six digits for uneven spacing, above SMALLEST_PIVOT.
_FEWEST_BLOCKS = 64  # For a table of their own, which takes Python about as long as they do.


def _first_halvings(task: Task, width: Floats) -> Ints:
    """Guess how often each block's lengthscales must be halved.

    Pivots fall like h^(2ν) with the spacing h. Shortening by κ, and dividing variances by κ^(2ν),
    keeps the kernel's leading odd term, which is all that the regression sees at such spacings.
    """
    halvings = np.zeros(len(width))
    spacing = width / np.diff(task.blocks.starts) ** (1 / task.blocks.coordinates.shape[1])
    for kernel in task.kernels:
        if kernel.nugget <= 100 * SMALLEST_PIVOT:
            stretch = np.min(kernel.stretch / task.kernels[0].stretch)
            least = _SAFE_PIVOT ** (0.5 / kernel.nu) / stretch
            needed = np.log2(least / np.where(spacing > 0, spacing, least))
            halvings = np.maximum(halvings, np.ceil(needed))
    return halvings.astype(np.int64)


def _scaling(task: Task, most_halvings: int) -> Scaling:
    shrink = np.exp2(np.arange(most_halvings + 1.0))
    first = task.kernels[0]
    terms = [(slot, term) for slot, each in enumerate(task.combinations) for term in each]
    deviations = np.column_stack(
        [deviation(task.kernels[term.field], term.functional, shrink) for _, term in terms]
    )
    gains = [
        kernel.amplitude / first.amplitude * shrink ** (first.nu - kernel.nu)
        for kernel in task.kernels[1:]
    ]
    gain = np.column_stack([np.ones(len(shrink)), *gains])[:, [term.field for _, term in terms]]
    if task.blocks.coefficients.shape[1]:
        balance = np.ones((len(shrink), len(task.combinations)))
    else:
        balance = 2.0 ** -np.ceil(np.log2(deviations))
    leads = [each[0] for each in task.combinations]
    nugget = np.array([task.kernels[term.field].nugget for term in leads], float)
    if nugget.any():  # Make room for it below a diagonal of 1.
        balance /= 2
    return Scaling(
        variance=first.amplitude**2 * shrink ** (-2 * first.nu),
        balance=balance,
        owner=np.array([slot for slot, _ in terms]),
        gain=np.ascontiguousarray(gain),
        deviation=deviations,
        nugget=nugget,
        value_of=np.array([-1 if term.functional.order else term.field for term in leads]),
    )


def _restricted(task: Task, used: Flags) -> Task:
    """Return the task with only the slots that are ``used``, and their coefficients in turn."""
    kept = np.flatnonzero(used).tolist()
    taken: list[int] = []
    combinations = []
    for slot in kept:
        terms = []
        for term in task.combinations[slot]:
            if term.coefficient is not None:
                taken.append(term.coefficient)
                term = term._replace(coefficient=len(taken) - 1)
            terms.append(term)
        combinations.append(tuple(terms))
    blocks = task.blocks._replace(
        columns=task.blocks.columns.take(kept, axis=1),
        rows=task.blocks.rows.take(kept, axis=1),
        coefficients=task.blocks.coefficients.take(np.array(taken, int), axis=1),
        leading=int(used[: task.blocks.leading].sum()),
    )
    probes = frozenset(kept.index(slot) for slot in task.probes if used[slot])
    return Task(task.kernels, tuple(combinations), blocks, probes)


def _by_slots(task: Task) -> Iterator[tuple[Task, Ints]]:
    """Split the blocks by the slots they hold, so that most do not pay for the boundary's."""
    blocks = task.blocks
    present = np.packbits(blocks.columns != ABSENT, axis=1)
    held = np.bitwise_or.reduceat(present[blocks.sites], blocks.starts[:-1])
    labels = held.view(f"S{held.shape[1]}")[:, 0]
    _, kind, counts = np.unique(labels, return_inverse=True, return_counts=True)
    kind = np.where(counts[kind] < _FEWEST_BLOCKS, -1, kind)
    for each in np.unique(kind):
        queue = np.flatnonzero(kind == each)
        used = np.unpackbits(np.bitwise_or.reduce(held[queue]), count=len(task.combinations))
        if used.any():
            yield _restricted(task, used.astype(bool)), queue


def _complete(task: Task, queue: Ints, sizes: Ints, halvings: Ints, result: Regressions) -> None:
    """Regress the blocks in ``queue``, shortening the lengthscales of any that need it."""
    blocks = task.blocks
    shapes = tuple(kernel.shape for kernel in task.kernels)
    table = covariance_table(shapes, task.combinations, blocks.coefficients.shape[1], task.probes)
    work = workspace(table)
    batch = make_batch(blocks, np.diff(blocks.starts)[queue].max(), int(sizes[queue].max()))
    queue = queue[np.lexsort((halvings[queue], sizes[queue]))]
    for _ in range(_MOST_RETRIES):
        scaling = _scaling(task, int(halvings[queue].max()))
        queue = queue[regress_blocks(table, work, blocks, queue, halvings, scaling, batch, result)]
        if len(queue) == 0:
            return
        halvings[queue] += 1
    raise ConvergenceError(
        f"The kernel matrix is singular around {len(queue)} points even in double-double "
        "arithmetic: some points coincide, or nearly. Spread the points, lower kernel.nu or set "
        "kernel.nugget."
    )


def regress(tasks: list[Task], rows: int) -> Regressions:
    """Return the regressions that the tasks' blocks want between them.

    The result has so many ``rows``. One that no block wants is empty, with variance 0. Raises
    ConvergenceError if points of a block coincide.
    """
    lengths = np.zeros(rows, np.int64)
    surveyed = []
    for task in tasks:
        count = len(task.blocks.starts) - 1
        if count:
            sizes = np.zeros(count, np.int64)
            width = np.zeros(count)
            survey(task.blocks, lengths, sizes, width)
            surveyed.append((task, sizes, _first_halvings(task, width)))
    offsets = starts(lengths)
    weights = SparseRows(offsets, np.empty(offsets[-1], np.int32), np.empty(offsets[-1]))
    result = Regressions(weights, np.zeros(rows))
    for task, sizes, halvings in surveyed:
        for part, queue in _by_slots(task):
            _complete(part, queue, sizes, halvings, result)
    return result
