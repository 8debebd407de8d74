"""gpmpi check"""

from argparse import Namespace
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from gpmpi.arrays import Floats
from gpmpi.geometry.samples import Samples
from gpmpi.gp.kernels import Functional
from gpmpi.inputs.problem_file import read_problem
from gpmpi.language.printing import derivative_text, equation_text
from gpmpi.language.symbols import Jet
from gpmpi.model.model import Model
from gpmpi.model.rules import Equation
from gpmpi.parallel.collective import Comm, together, total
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


def _text(model: Model, equations: Iterable[Equation], names: list[str]) -> str:
    return "; ".join(equation_text(each.residual, model.unknowns, names) for each in equations)


def _equation_lines(model: Model, plan: Plan, names: list[str]) -> list[str]:
    lines = []
    for zone in range(len(model.materials)):
        where = f" in {model.materials.title(zone)}" if len(model.materials) > 1 else ""
        lines.append(f"Equations{where}:")
        lines += [
            f"  {_text(model, [each], names)}" for each in model.in_zone(model.equations, zone)
        ]
    measured = [
        _functional_text(model.unknowns[k], functional, names)
        for k, functional, _, _ in model.inner_rule.variables
    ]
    if plan.study.folds:
        measured = [*model.unknowns, "the derivatives of each equation as one sum"]
    return [*lines, f"Measured at each interior point: {'; '.join(measured)}"]


def _span(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{parts[0]} to {parts[-1]}"


def _boundary_lines(model: Model, on_part: Floats, names: list[str]) -> list[str]:
    """A polygon's edges share a line for as long as they share their conditions."""
    region = model.region
    listed = np.flatnonzero(on_part[: region.first_interface]).tolist()
    is_polygon = model.problem.domain.polygon is not None

    def run_of(part: int) -> tuple[int, int]:
        return (model.conditions_of[part], -1 if is_polygon and part < region.first_hole else part)

    lines = []
    for (entry, _), run in groupby(listed, run_of):
        parts = list(run)
        texts = _text(model, model.conditions[entry], names) or "no condition"
        title = _span([region.parts[part] for part in parts])
        lines.append(f"  {title}: {on_part[parts].sum():,.0f} points, {texts}")
    return lines


def _zone_lines(
    comm: Comm, model: Model, samples: Samples, on_part: Floats, names: list[str]
) -> list[str]:
    materials = model.materials
    region = model.region
    if len(materials) == 1:
        return []
    inside = samples.zones[samples.parts[:, 0] < 0]
    lines = ["Regions:"]
    for zone, count in enumerate(total(comm, np.bincount(inside, minlength=len(materials)))):
        unknowns = ", ".join(np.compress(model.lives[zone], model.unknowns))
        body = region.zones.bodies[zone]
        spans = zip(region.names, body.body.bounds.T, strict=True)
        bounds = ", ".join(f"{name} from {low:.3g} to {high:.3g}" for name, (low, high) in spans)
        lines.append(
            f"  {materials.title(zone)}: {count:,.0f} points inside, with {unknowns}; {bounds}"
        )
    lines.append("Interfaces, where ' marks the first side and the normal points to it:")
    for part in range(region.first_interface, len(region.parts)):
        lines.append(f"  {region.parts[part]}: {on_part[part]:,.0f} points")
        lines += [
            f"    {_text(model, [c], names)}" for c in model.conditions[model.conditions_of[part]]
        ]
    return lines


def _goal_lines(model: Model, plan: Plan) -> list[str]:
    if model.follows:
        return ["They then follow the solution"]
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
    on_part = count_by_part(comm, model, samples).sum(axis=0)
    lines = [
        *_equation_lines(model, plan, names),
        f"Points: {count:,}, of which {inside:,} inside",
        *_boundary_lines(model, on_part, names),
        *_zone_lines(comm, model, samples, on_part, names),
        *_goal_lines(model, plan),
        f"Kernel: {kernel_keys(model, plan.kernels)}",
    ]
    if model.outputs:
        lines.append(f"Outputs: {', '.join(model.outputs)}")
    if problem.kernel.unlearnt:
        lines.append(f"  of which these are learnt first: {', '.join(problem.kernel.unlearnt)}")
    if model.observations:
        from gpmpi.inference.reduced.suitability import forward_plan

        forward = forward_plan(comm, model, plan)
        sought = ", ".join([*problem.parameters, *model.sought]) or "the solution"
        lines.append(f"Sought: {sought}, by the {'reduced' if forward else 'joint'} fit")
        plan = forward or plan
        plan.memory.check(problem.points.even, plan.solver_for(problem.points.even))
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
