"""Which problems the reduced fit suits."""

from contextlib import suppress
from dataclasses import replace

from mpi4py import MPI

from gpmpi.errors import InputError
from gpmpi.inference.reduced.sought import Sought
from gpmpi.inference.reduced.surrogate import FEWEST_POINTS, on_fewer_points
from gpmpi.model.model import Model
from gpmpi.model.reading import read_model
from gpmpi.parallel.collective import Comm, together
from gpmpi.solver.discretise import check_conditions, count_by_part, prepare
from gpmpi.solver.plan import Plan


class Irreducible(Exception):
    """This way of fitting does not suit the problem."""


def check_reducible(sought: Sought, plan: Plan) -> None:
    """Raise Irreducible unless the forward problem surely has one solution. Not collective."""
    model = sought.model
    if model.evolution is not None:
        return
    # Each zone gives a field a prior of its own, which one series cannot.
    if plan.dense or plan.settings.steps or (model.sought and len(model.materials) > 1):
        raise Irreducible
    with suppress(InputError):
        fewer = on_fewer_points(sought.forward, FEWEST_POINTS[min(model.dimension, 3)])
        forward, _, samples = prepare(MPI.COMM_SELF, fewer)
        is_known = check_conditions(forward, count_by_part(MPI.COMM_SELF, forward, samples))
        # A pressure's level aside, one that floats would be fixed by the readings.
        read = {jet.field for observed in model.observations for jet in observed.jets}
        names = [forward.unknowns[k] for k in forward.floating]
        if is_known and all(n not in read and model.order(model.equations, [n]) < 2 for n in names):
            return
    raise Irreducible


def forward_plan(comm: Comm, model: Model, plan: Plan) -> Plan | None:
    """Return that of the forward solves, with the readings in its memory, if it has any."""
    try:
        with together(comm):
            sought = Sought(model, plan)
            check_reducible(sought, plan)
            forward = read_model(sought.forward)
    except Irreducible:
        return None
    own = Plan.of(comm, forward)
    rows = plan.memory.observations
    memory = replace(own.memory, observations=rows, observed_entries=comm.size * own.reach * rows)
    return replace(own, memory=memory)
