"""The KL-optimal sparse factor U, with U Uᵀ ≈ Θ⁻¹ (Schäfer, Katzfuss and Owhadi, 2021).

With s the pattern of column k, own index last, and e the last unit vector,

    U[s, k] = Θ_ss⁻¹ e / sqrt(eᵀ Θ_ss⁻¹ e):

measurement k less its mean given the rest of s, over the standard deviation that is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpmpi.arrays import Floats, Indices, Ints, SparseRows
from gpmpi.compiled import jit
from gpmpi.gp.blocks import ABSENT, Blocks, Task
from gpmpi.gp.conditioning import regress
from gpmpi.gp.kernels import Combination, Kernel, plain
from gpmpi.gp.layout import Layout
from gpmpi.gp.sparsity import Sparsity, Supernodes
from gpmpi.parallel.collective import together


class Family(NamedTuple):
    """Measurements that are correlated with each other, and with no others.

    Slot f is ``combinations[f]`` of the fields with these ``kernels``, and their values come
    first. At this rank's point i it has the ``coefficients[i]``, and stands for entry
    ``entries[i, f]`` of z, unless that is ABSENT.
    """

    kernels: tuple[Kernel, ...]
    combinations: tuple[Combination, ...]
    entries: Indices
    coefficients: Floats


def independent(layout: Layout, kernels: Sequence[Kernel]) -> list[Family]:
    """Return a family for each field, in which every entry of z is measured as it is."""
    return [
        Family((kernel,), plain(functionals), index, np.empty((len(index), 0)))
        for kernel, functionals, index in zip(
            kernels, layout.functionals, layout.index, strict=True
        )
    ]


class Columns(NamedTuple):
    """This rank's columns of U, which are its ``rows`` of Uᵀ, with global indices.

    There is one for each entry of z. It is empty if no measurement stands for that entry.
    """

    rows: SparseRows
    diagonal: Floats
    radius: Floats  # Of each column's pattern, in the cloud's metric.
    supernode: Ints  # Columns with the same label have nested patterns.


@jit
def scale_rows(rows: SparseRows, factors: Floats) -> None:
    """Multiply each row by its factor, in place."""
    for row in range(len(factors)):
        for k in range(rows.starts[row], rows.starts[row + 1]):
            rows.entries[k] *= factors[row]


def _task(sparsity: Sparsity, nodes: Supernodes, family: Family, start: int, slots: slice) -> Task:
    """Return the work for some ``slots`` of a family. Earlier slots precede them at every site."""
    cloud = sparsity.cloud
    index = np.ascontiguousarray(family.entries[:, : slots.stop])
    columns = nodes.ghosts.extend(np.where(index == ABSENT, index, index + np.int32(start)))
    rows = np.full(columns.shape, ABSENT, np.int32)
    rows[: len(cloud), slots] = index[:, slots]
    stretch = cloud.metric.unit * family.kernels[0].stretch
    blocks = Blocks(
        starts=nodes.starts,
        sites=nodes.sites,
        wanted=nodes.wanted,
        coordinates=nodes.ghosts.extend(cloud.points) * stretch,
        columns=columns,
        rows=rows,
        period=cloud.metric.period * stretch,
        coefficients=nodes.ghosts.extend(family.coefficients),
        leading=slots.start or 0,
    )
    return Task(family.kernels, family.combinations[: slots.stop], blocks)


def factor_columns(sparsity: Sparsity, layout: Layout, families: Sequence[Family]) -> Columns:
    """Return this rank's columns of U for the measurements in ``families``. Collective.

    Raises ConvergenceError if points coincide.
    """
    radius = np.zeros(layout.size + 1)  # The last takes what is absent.
    supernode = np.zeros(layout.size + 1, np.int64)
    first_label = 1  # Label 0 is for the empty columns.
    tasks = []
    for family in families:
        if sparsity.finest is None:
            parts = [(sparsity.nodes, slice(None))]
        else:
            values = len(family.kernels)
            parts = [(sparsity.nodes, slice(values)), (sparsity.finest, slice(values, None))]
        for nodes, slots in parts:
            tasks.append(_task(sparsity, nodes, family, layout.start, slots))
            radius[family.entries[:, slots]] = nodes.radius[:, None]
            supernode[family.entries[:, slots]] = first_label + nodes.owners[:, None]
            first_label += len(nodes.starts) - 1
    with together(sparsity.cloud.comm):
        rows, variance = regress(tasks, layout.size)
    diagonal = np.where(rows.lengths > 0, variance, np.inf) ** -0.5
    scale_rows(rows, diagonal)
    return Columns(rows, diagonal, radius[:-1], supernode[:-1])
