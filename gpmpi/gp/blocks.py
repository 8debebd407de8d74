"""What a local regression is asked, and what it answers.

A *site* is a point with what is measured there, and a *block* is a short ordered list of sites.
Every site has the same *slots*, one for each combination, of which some may be absent.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gpmpi.arrays import Flags, Floats, Indices, Ints, SparseRows
from gpmpi.gp.kernels import Combination, Kernel

ABSENT = -1
PROBE = -2  # A slot that is predicted, and that nothing is conditioned on.


class Blocks(NamedTuple):
    """Block b lists ``sites[starts[b]:starts[b + 1]]`` in order.

    Where ``wanted`` is set, it yields that site's regressions. ``columns[site, slot]`` is the
    slot's index in z, or ABSENT or PROBE, and ``rows[site, slot]`` is the row of the result that
    its regression goes to, or -1. The first ``leading`` slots of every site precede all others.
    Along an axis with a finite ``period``, each site stands at its image nearest to the block's
    last site. ``coefficients`` has a row for each site, and no columns if no term has any.
    """

    starts: Ints
    sites: Indices
    wanted: Flags
    coordinates: Floats
    columns: Indices
    rows: Indices
    period: Floats
    coefficients: Floats
    leading: int = 0


@dataclass(frozen=True)
class Task:
    """Blocks over independent fields, with coordinates that are stretched for the first kernel.

    Either each combination is one functional of the first field, or all terms have coefficients.
    Those numbered in ``probes`` are nowhere known.
    """

    kernels: tuple[Kernel, ...]
    combinations: tuple[Combination, ...]
    blocks: Blocks
    probes: frozenset[int] = frozenset()


class Regressions(NamedTuple):
    """Rows r, with sorted columns, and the variance of each r · z.

    r · z is a slot less its conditional mean. A probe is not in z, so there -r · z is its mean.
    """

    rows: SparseRows
    variance: Floats
