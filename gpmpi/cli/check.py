"""gpmpi check"""

from argparse import Namespace

import numpy as np

from gpmpi.gp.kernels import Functional
from gpmpi.inputs.problem_file import read_problem
from gpmpi.language.printing import derivative_text, equation_text
from gpmpi.language.symbols import Jet
from gpmpi.parallel.collective import Comm, together
from gpmpi.solver.collocation import make_groups
from gpmpi.solver.discretise import count_by_part, prepare
from gpmpi.solver.plan import kernel_keys
from gpmpi.solver.report import exact_values


def _functional_text(unknown: str, functional: Functional, coordinates: list[str]) -> str:
    terms = [
        f"{c:g}*" * (c != 1) + derivative_text(Jet(unknown, orders), coordinates)
        for orders, c in functional.terms
    ]
    return " + ".join(terms).replace("+ -", "- ")


def command(comm: Comm, arguments: Namespace) -> None:
    with together(comm):
        problem = read_problem(arguments.file, arguments.set)
    model, plan, samples = prepare(comm, problem)
    make_groups(comm, model, samples.map(np.copy))
    exact_values(comm, model, samples.coordinates)
    names, parts = [symbol.name for symbol in model.scope.coordinates], model.region.parts
    on_part = count_by_part(comm, model, samples)
    count, inside = (
        comm.allreduce(len(samples.parts)),
        comm.allreduce(int((samples.parts[:, 0] < 0).sum())),
    )
    reads = [
        _functional_text(model.unknowns[k], functional, names)
        for k, functional, _ in model.rule(()).variables
    ]
    lines = [
        "Equations:",
        *(f"  {equation_text(e.residual, model.unknowns, names)}" for e in model.equations),
    ]
    lines += [
        f"Measured at each interior point: {'; '.join(reads)}",
        f"Points: {count:,}, of which {inside:,} inside",
    ]
    for part, points, k in zip(parts, on_part, model.conditions_of, strict=True):
        if not points:
            continue
        conditions = "; ".join(
            equation_text(e.residual, model.unknowns, names) for e in model.conditions[k]
        )
        lines.append(f"  {part}: {points:,.0f} points, {conditions or 'no condition'}")
    unlearnt = problem.kernel.unlearnt
    lines += [
        f"Kernel: {kernel_keys(model, plan.kernels)}",
        *[f"  of which these are learnt first: {', '.join(unlearnt)}"] * bool(unlearnt),
        f"Method: {plan.describe(count)}",
        f"Memory: about {plan.memory.needed(count, plan.solver_for(count)) / 1e9:.1f} GB in all",
        "The problem is valid.",
    ]
    if arguments.plot:
        from gpmpi.pictures.points import draw_points

        draw_points(comm, model.region, samples, arguments.plot)
        lines.append(f"Drew the points in {arguments.plot}")
    if comm.rank == 0:
        print("\n".join(lines))
