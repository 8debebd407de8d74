"""The KL-optimal sparse factor U, with U Uᵀ ≈ Θ⁻¹ (Schäfer, Katzfuss and Owhadi, 2021).

With s the pattern of column k, own index last, and e the last unit vector,

    U[s, k] = Θ_ss⁻¹ e / sqrt(eᵀ Θ_ss⁻¹ e):

functional k less its mean given the rest of s, over the standard deviation that is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Indices, Ints
from gpmpi.compiled import jit
from gpmpi.gp.conditioning import ABSENT, Blocks, Task, regress
from gpmpi.gp.kernels import Kernel
from gpmpi.gp.layout import Layout
from gpmpi.gp.sparsity import Pattern, Supernodes, supernodes
from gpmpi.parallel.collective import together
from gpmpi.spatial.cloud import Cloud
from gpmpi.spatial.ordering import Ordering


class Columns(NamedTuple):
    """This rank's columns of U, which are its rows of Uᵀ in CSR form with global indices."""

    starts: Ints
    indices: Indices
    entries: Floats
    diagonal: Floats
    radius: Floats  # Of each column's pattern, in the cloud's metric.
    supernode: Ints  # Columns with the same label have nested patterns.


@jit
def scale_rows(starts: Ints, entries: Floats, factors: Floats) -> None:
    for row in range(len(factors)):
        for k in range(starts[row], starts[row + 1]):
            entries[k] *= factors[row]


def _task(
    cloud: Cloud, nodes: Supernodes, layout: Layout, field: int, kernel: Kernel, part: str
) -> Task:
    """Return the work for a field's "values", its "derivatives" or "all" its functionals."""
    count = 1 if part == "values" else None
    columns = nodes.halo.extend(layout.global_index(field)[:, :count])
    rows = np.full(columns.shape, ABSENT, np.int32)
    rows[: len(cloud)] = layout.index[field][:, :count]
    if part == "derivatives":
        rows[:, 0] = ABSENT
    stretch = cloud.metric.unit * kernel.stretch
    coordinates, period = nodes.halo.extend(cloud.points) * stretch, cloud.metric.period * stretch
    blocks = Blocks(
        *nodes[:3], coordinates, columns, rows, period, values_first=part == "derivatives"
    )
    return Task(kernel, layout.functionals[field][:count], blocks)


def factor_columns(
    cloud: Cloud,
    ordering: Ordering,
    spacing: Floats,
    layout: Layout,
    kernels: Sequence[Kernel],
    pattern: Pattern,
) -> Columns:
    """Return this rank's columns for independent fields, one for each kernel. Collective."""
    nodes = supernodes(cloud, ordering, spacing, pattern)
    parts = {"all": nodes}
    if pattern.values_first:
        parts = {
            "values": nodes,
            "derivatives": supernodes(cloud, ordering, spacing, pattern, finest=True),
        }
    tasks = [
        _task(cloud, part_nodes, layout, field, kernel, part)
        for part, part_nodes in parts.items()
        for field, kernel in enumerate(kernels)
    ]
    with together(cloud.comm):
        rows = regress(tasks, layout.size)
    diagonal = rows.variance**-0.5
    scale_rows(rows.starts, rows.weights, diagonal)
    last = list(parts.values())[-1]
    radius = [
        np.column_stack([nodes.radius, *[last.radius] * (len(each) - 1)])
        for each in layout.functionals
    ]
    supernode, first = np.empty(layout.size + 1, np.int64), 0
    for task in tasks:
        entries = np.flatnonzero(task.blocks.wanted)
        block = np.searchsorted(task.blocks.starts, entries, side="right") - 1
        supernode[task.blocks.rows[task.blocks.sites[entries]]] = first + block[:, None]
        first += len(task.blocks.starts) - 1
    return Columns(
        rows.starts,
        rows.columns,
        rows.weights,
        diagonal,
        layout.vector(radius)[: layout.size],
        supernode[:-1],
    )
