"""gpmpi check"""

from argparse import Namespace

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.gp.kernels import Functional
from gpmpi.inputs.problem_file import read_problem
from gpmpi.language.printing import derivative_text, equation_text
from gpmpi.language.symbols import Jet
from gpmpi.model.model import Model
from gpmpi.parallel.collective import Comm, together
from gpmpi.refinement.goal import Goal
from gpmpi.results.outputs import check_outputs
from gpmpi.solver.discretise import count_by_part, prepare
from gpmpi.solver.level import make_groups
from gpmpi.solver.plan import Plan, kernel_keys
from gpmpi.solver.report import exact_values


def _functional_text(unknown: str, functional: Functional, coordinates: list[str]) -> str:
    terms = []
    for orders, coefficient in functional.terms:
        derivative = derivative_text(Jet(unknown, orders), coordinates)
        terms.append(derivative if coefficient == 1 else f"{coefficient:g}*{derivative}")
    return " + ".join(terms).replace("+ -", "- ")


def _equation_lines(model: Model, plan: Plan, names: list[str]) -> list[str]:
    lines = ["Equations:"]
    lines += [
        f"  {equation_text(each.residual, model.unknowns, names)}" for each in model.equations
    ]
    measured = [
        _functional_text(model.unknowns[k], functional, names)
        for k, functional, _, _ in model.inner_rule.variables
    ]
    if plan.study.folds:
        measured = [*model.unknowns, "the derivatives of each equation as one sum"]
    return [*lines, f"Measured at each interior point: {'; '.join(measured)}"]


def _boundary_lines(model: Model, on_part: Floats, names: list[str]) -> list[str]:
    lines = []
    for part, points, k in zip(model.region.parts, on_part, model.conditions_of, strict=True):
        if points:
            residuals = [condition.residual for condition in model.conditions[k]]
            texts = "; ".join(equation_text(each, model.unknowns, names) for each in residuals)
            lines.append(f"  {part}: {points:,.0f} points, {texts or 'no condition'}")
    return lines


def _goal_lines(model: Model, plan: Plan) -> list[str]:
    if model.evolution or model.observations:
        return []
    goal = Goal.of(model, plan)
    if goal.count:
        return ["They are then moved to where they are needed"] if goal.placed else []
    if not goal.placed and not goal.is_asked:
        return []
    return [f"They are then refined to a tolerance of {goal.tolerance:g}, up to {goal.utmost:,}"]


def command(comm: Comm, arguments: Namespace) -> None:
    """Print the problem as it was understood, and how it would be solved. Collective."""
    with together(comm):
        problem = read_problem(arguments.file, arguments.set)
    model, plan, samples = prepare(comm, problem)
    make_groups(comm, model, samples.map(np.copy))
    exact_values(comm, model, samples.coordinates)
    with together(comm):
        check_outputs(model, plan.kernels, model.outputs)
    names = [symbol.name for symbol in model.scope.coordinates]
    count = comm.allreduce(len(samples.parts))
    inside = comm.allreduce(int((samples.parts[:, 0] < 0).sum()))
    lines = [
        *_equation_lines(model, plan, names),
        f"Points: {count:,}, of which {inside:,} inside",
        *_boundary_lines(model, count_by_part(comm, model, samples).sum(axis=0), names),
        *_goal_lines(model, plan),
        f"Kernel: {kernel_keys(model, plan.kernels)}",
    ]
    if model.outputs:
        lines.append(f"Outputs: {', '.join(model.outputs)}")
    if problem.kernel.unlearnt:
        lines.append(f"  of which these are learnt first: {', '.join(problem.kernel.unlearnt)}")
    lines += [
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
