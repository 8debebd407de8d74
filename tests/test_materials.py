"""Regions, interfaces and what is read off them."""

import meshio
import numpy as np
import pytest
from helpers import ROOT, error, gathered, rms, scattered, slope

import gpmpi
from gpmpi.errors import InputError
from gpmpi.model.reading import read_model
from gpmpi.results.export import export

SQUARE = {"box": {"x": [0, 1], "y": [0, 1]}}
AROUND_ZERO = {"box": {"x": [-1, 1], "y": [-1, 1]}}
DISC = {"ball": {"center": [0, 0], "radius": 1}}
HALVES = {"lower": {"inside": "y < 0.5"}, "upper": {"inside": "y > 0.5"}}
ACROSS = {"y_min": "u = 0", "y_max": "u = 1", "default": "dn(u) = 0"}


def conduction(k, truth, domain=SQUARE, source="0", **tables):
    keys = {
        "unknowns": "u",
        "equations": f"-div(k*grad(u)) = {source}",
        "define": {"k": k, "truth": truth, "r2": "x^2 + y^2"},
        "domain": domain,
        "boundary": {"default": "u = truth"},
        "exact": {"u": "truth"},
    }
    return gpmpi.Problem(**keys | tables)


def inclusion(contrast, **tables):
    outside = f"1 + {(1 - contrast) / (1 + contrast)}*0.25/r2"
    truth = f"x*where(r2 < 0.25, {2 / (1 + contrast)}, {outside})"
    return conduction(f"where(r2 < 0.25, {contrast}, 1)", truth, AROUND_ZERO, **tables)


def joint(*conditions, **tables):
    """Two slabs in series, with resistances of 0.5 and 0.05."""
    interfaces = {"joint": {"between": ["lower", "upper"], "conditions": list(conditions)}}
    keys = {"boundary": ACROSS, "interfaces": interfaces, "points": 400, "exact": {}} | tables
    return conduction("where(lower, 1, 10)", "0", SQUARE | {"regions": HALVES}, **keys)


def is_honest(solution, bound):
    return error(solution) < min(bound, 3 * solution.summary["error_estimate"]["u"])


def test_the_error_across_a_curved_interface_falls_fast():
    counts = [500, 2000, 8000]
    errors = [
        error(gpmpi.solve(inclusion(10, points={"count": n, "layout": "even"}))) for n in counts
    ]
    assert slope(np.sqrt(counts), errors) > 4 and errors[-1] < 2e-6, errors


@pytest.mark.parametrize("contrast", [1e-6, 1e6])
def test_an_inclusion_of_any_contrast(contrast):
    assert is_honest(gpmpi.solve(inclusion(contrast)), 3e-5)


def test_ranks_agree_across_an_interface(comm):
    problem = inclusion(1e4, points={"count": 900, "layout": "even"})
    points = 2 * scattered(50) - 1
    alone = gpmpi.solve(problem, comm.Split(comm.rank)).evaluate(points)
    assert np.abs(gpmpi.solve(problem, comm).evaluate(points) - alone).max() < 1e-6


def test_the_heat_of_a_floating_conductor_decides_its_level():
    truth = "-log(max(r2, 0.16))/4"
    problem = conduction("where(r2 < 0.16, 1e6, 1)", truth, DISC, "where(r2 < 0.16, 6.25, 0)")
    assert error(gpmpi.solve(problem.updated(points={"layout": "even", "count": 1500}))) < 1e-4


@pytest.mark.parametrize("contrast", [1e-4, 1e4])
def test_a_layer_thinner_than_the_spacing(contrast):
    value, rise = np.sinh(np.pi / 2), np.cosh(np.pi / 2) / contrast
    cosh, sinh = np.cosh(0.005 * np.pi), np.sinh(0.005 * np.pi)
    above = value * cosh + rise * sinh, contrast * (value * sinh + rise * cosh)
    pieces = [
        f"{a}*cosh(pi*(y - {y})) + {b}*sinh(pi*(y - {y}))"
        for a, b, y in ((value, rise, 0.5), (*above, 0.505))
    ]
    truth = f"cos(pi*x)*where(y < 0.5, sinh(pi*y), where(y < 0.505, {pieces[0]}, {pieces[1]}))"
    k = f"where(y > 0.5 and y < 0.505, {contrast}, 1)"
    boundary = ACROSS | {"y_max": "u = truth"}
    solution = gpmpi.solve(
        conduction(k, truth, boundary=boundary, points={"layout": "even", "count": 900})
    )
    assert error(solution) < 1e-4 * solution.values["u"].std()


def test_a_ring_about_one_spacing_thick_has_points_within():
    k, inner, outer = 0.29, 0.25, 0.2601
    a, b = (1 + 1 / k) / 2, (1 - 1 / k) / 2 * inner
    value, flux = a + b / outer, k * (a - b / outer)
    beyond = f"{(value + flux) / 2} + {(value - flux) / 2 * outer}/r2"
    truth = f"x*where(r2 < {inner}, 1, where(r2 < {outer}, {a} + {b}/r2, {beyond}))"
    ring = f"where(r2 > {inner} and r2 < {outer}, {k}, 1)"
    solution = gpmpi.solve(conduction(ring, truth, AROUND_ZERO, points={"tolerance": 1e-7}))
    assert error(solution) < 1e-7


def test_three_materials_at_a_point():
    """The angular part solves Kellogg's problem for sectors of 90, 90 and 180 degrees."""
    from scipy.optimize import brentq

    def turn(power, k, angle):
        cos, sin = np.cos(power * angle), np.sin(power * angle)
        return np.array([[cos, sin / k], [-k * sin, cos]])

    sectors = [(1, np.pi), (20, np.pi / 2), (0.2, np.pi / 2)]

    def once_round(power):
        return turn(power, *sectors[2]) @ turn(power, *sectors[1]) @ turn(power, *sectors[0])

    power = brentq(lambda each: np.trace(once_round(each)) - 2, 0.5, 0.95)
    state = np.linalg.svd(once_round(power) - np.eye(2))[2][-1]
    forms = []
    for (k, angle), own in zip(
        sectors, ["atan2(abs(y), x)", "atan2(-y, -x)", "atan2(x, -y)"], strict=True
    ):
        forms.append(f"{state[0]}*cos({power}*{own}) + {state[1] / k}*sin({power}*{own})")
        state = turn(power, k, angle) @ state
    choice = "where(y > 0, {}, where(x < 0, {}, {}))"
    truth = f"r2^{power / 2}*" + choice.format(*forms)
    assert is_honest(gpmpi.solve(conduction(choice.format(1, 20, 0.2), truth, AROUND_ZERO)), 5e-5)


@pytest.mark.parametrize(
    ("conditions", "below", "above"),
    [
        ([], 10 / 11, 10 / 11),
        (["jump(u) = 0.2*side(k*dn(u), lower)"], 2 / 3, 14 / 15),
        (["side(u, upper) = 2*side(u, lower)"], 10 / 21, 20 / 21),
        (["-jump(k*dn(u)) = 11"], 31 / 22, 31 / 22),
        (["u = 3"], 3, 3),
        (["side(u, lower) = 2", "side(u, upper) = 5"], 2, 5),
    ],
)
def test_a_condition_replaces_the_continuity_that_it_speaks_of(conditions, below, above):
    solution = gpmpi.solve(joint(*conditions))
    sides = [solution.output(f"mean(side(u, {name}), joint)").value for name in HALVES]
    assert sides == pytest.approx([below, above], abs=1e-6)


def test_the_normal_points_from_the_first_region_to_the_second():
    for between, sign in ((["lower", "upper"], 1), (["upper", "lower"], -1)):
        solution = gpmpi.solve(joint(interfaces={"joint": {"between": between}}))
        assert solution.output("integral(k*dn(u), joint)").value == pytest.approx(sign / 0.55)


def test_a_factor_outside_the_derivatives_is_no_part_of_the_flux():
    problem = conduction(
        "where(y < 0.5, 1, 10)", "y", equations="k*lap(u) = 0", boundary=ACROSS, points=400
    )
    assert error(gpmpi.solve(problem)) < 1e-7


def test_the_derivative_of_a_jump_in_the_data_is_a_source_on_the_interface():
    """A magnet's potential obeys lap(u) = div(M)."""
    problem = conduction("1", "max(y - 0.5, 0)", equations="lap(u) = div(M)", points=400)
    problem = problem.updated(define={"M": "[0, where(y > 0.5, 1, 0)]"})
    assert error(gpmpi.solve(problem)) < 1e-7


def test_a_stored_result_with_zones_opens():
    stored = gpmpi.load(ROOT / "tests" / "data" / "format-2-zones.h5")
    found = stored.evaluate({"x": 0.3, "y": [0.25, 0.75]})
    assert found == pytest.approx([1 / 3, 29 / 30], abs=1e-4)


def test_a_stepped_beam_carries_its_moment_across():
    problem = gpmpi.Problem(
        unknowns="u",
        equations="diff(where(x < 0.5, 2, 1)*diff(u, x, 2), x, 2) = 0",
        domain=gpmpi.Box(x=(0, 1)),
        boundary={
            "x_min": ["u = 0", "diff(u, x) = 0"],
            "x_max": ["diff(u, x, 2) = 1", "diff(u, x, 3) = 0"],
        },
    )
    assert gpmpi.solve(problem).evaluate([1.0])[0] == pytest.approx(5 / 16, rel=1e-5)


def test_two_fluids_share_their_traction():
    problem = gpmpi.Problem(
        unknowns=["u", "v", "p"],
        equations=["div(mu*(grad(U) + transpose(grad(U)))) = grad(p)", "div(U) = 0"],
        define={"U": "[u, v]", "mu": "where(y < 0.5, 1, 10)", "shear": "min(y, 0.45 + y/10)"},
        domain=SQUARE,
        boundary={"default": "U = [shear, 0]"},
        exact={"u": "shear"},
        points=500,
    )
    assert error(gpmpi.solve(problem)) < 1e-7


def test_an_interface_may_lie_at_the_end_of_a_period(comm):
    problem = gpmpi.Problem(
        unknowns="u",
        equations="div(k*grad(u + x)) = 0",
        define={"k": "where(x < 0.3, 1, 10)"},
        domain=SQUARE | {"periodic": ["x", "y"]},
        outputs={"effective": "mean(k*diff(u + x, x))"},
        points={"count": 700, "layout": "even"},
    )
    assert gpmpi.solve(problem, comm).outputs["effective"].value == pytest.approx(
        1 / 0.37, rel=1e-4
    )


def test_a_region_may_share_its_curve_with_the_boundary():
    regions = {"core": {"inside": "r2 < 0.25"}, "skin": {"inside": "r2 > 0.25 and r2 < 1"}}
    truth = "where(core, (0.25 - r2)/20, 0) - log(max(r2, 0.25))/16"
    problem = conduction(
        "where(core, 5, 1)", truth, DISC | {"regions": regions}, "where(core, 1, 0)", points=900
    )
    solution = gpmpi.solve(problem)
    assert len(solution.model.materials) == 2 and error(solution) < 1e-5
    assert solution.output("integral(1, skin)").value == pytest.approx(0.75 * np.pi, rel=1e-8)


def test_the_groups_of_a_mesh_are_regions(comm):
    mesh = str(ROOT / "tests" / "data" / "gmsh" / "cored-order2-4.msh")
    truth = "where(core, (0.25 - r2)/20, 0) - log(max(r2, 0.25))/16"
    problem = conduction(
        "where(core, 5, 1)", truth, {"file": mesh}, "where(core, 1, 0)", points=900
    )
    solution = gpmpi.solve(problem, comm)
    assert error(solution) < 2e-5
    assert solution.output("integral(1, core)").value == pytest.approx(np.pi / 4, rel=1e-4)


def limited(**tables):
    """A reactant lives below, and the heat that it gives off lives everywhere."""
    keys = {
        "unknowns": ["c", "T"],
        "equations": [
            {"in": "lower", "equation": "lap(c) = 0"},
            {"in": "lower", "equation": "lap(T) = -8"},
            {"in": "upper", "equation": "-3*lap(T) = 0"},
        ],
        "domain": SQUARE | {"regions": HALVES},
        "interfaces": {"wall": {"between": ["lower", "upper"], "conditions": ["c = 1"]}},
        "boundary": {
            "y_min": ["c = 0", "dn(T) = 0"],
            "y_max": ["c = 7", "T = 0"],
            "default": ["dn(c) = 0", "dn(T) = 0"],
        },
        "points": 400,
    }
    return gpmpi.Problem(**keys | tables)


def test_an_unknown_lives_where_its_equations_hold(comm):
    solution = gpmpi.solve(limited(), comm)
    (c_low, _), (c_wall, at_the_wall), (c_high, _) = solution.evaluate(
        {"x": 0.3, "y": [0.25, 0.5, 0.75]}
    )
    assert [c_low, c_wall, at_the_wall] == pytest.approx([0.5, 1, 2 / 3], abs=1e-6) and np.isnan(
        c_high
    )
    assert solution.output("mean(c)").value == pytest.approx(0.5, abs=1e-6)


def test_a_jump_stays_sharp_when_stored_and_exported(comm, folder):
    gpmpi.solve(joint("jump(u) = 0.2*side(k*dn(u), lower)"), comm, out=folder / "joint.h5")
    solution = gpmpi.load(folder / "joint.h5", comm)
    near = solution.evaluate({"x": 0.3, "y": [0.5 - 1e-6, 0.5, 0.5 + 1e-6]})
    assert near == pytest.approx([2 / 3, 2 / 3, 14 / 15], abs=1e-5)
    export(solution, folder / "joint.vtu", ["u"])
    mesh = meshio.read(folder / ("joint.vtu" if comm.size == 1 else f"joint.{comm.rank}.vtu"))
    corners = mesh.points[mesh.cells[0].data]
    areas = np.linalg.det(corners[:, 1:, :2] - corners[:, :1, :2]) / 2
    means = mesh.point_data["u"][mesh.cells[0].data].mean(axis=1)
    assert gathered(comm, areas * means).sum() == pytest.approx(1 / 6 + 29 / 60, abs=1e-5)


def test_two_layers_cool_in_their_slowest_mode(comm):
    from scipy.optimize import brentq

    w = brentq(
        lambda w: 2 * np.sin(w / 2) * np.cos(w / 4) + np.cos(w / 2) * np.sin(w / 4), 3.2, 5.5
    )
    mode = f"where(x < 0.5, sin({w}*x)/{np.sin(w / 2)}, sin({w / 2}*(1 - x))/{np.sin(w / 4)})"
    problem = gpmpi.Problem(
        unknowns="u",
        equations="diff(u, t) = div(where(x < 0.5, 1, 4)*grad(u))",
        domain=SQUARE,
        boundary={"x_min": "u = 0", "x_max": "u = 0", "default": "dn(u) = 0"},
        time={"end": 0.05, "initial": f"u = {mode}", "step": 0.005},
        exact={"u": f"exp(-{w * w}*t)*{mode}"},
        points=400,
    )
    assert error(gpmpi.solve(problem, comm)) < 5e-5


def test_a_fit_finds_the_conductivity_of_an_inclusion(tmp_path):
    points = 2 * scattered(40) - 1
    r2 = np.square(points).sum(axis=1)
    values = points[:, 0] * np.where(r2 < 0.25, 1 / 3, 1 - 1 / 6 / r2)
    values += 1e-3 * np.random.default_rng(1).normal(size=len(values))
    np.savetxt(
        tmp_path / "u.csv",
        np.column_stack([points, values]),
        delimiter=",",
        header="x,y,u",
        comments="",
    )
    problem = inclusion(5, points=700).updated(
        define={"k": "where(r2 < 0.25, inner, 1)"},
        parameters={"inner": {"guess": 2}},
        observations=[{"file": str(tmp_path / "u.csv"), "column": "u", "of": "u", "noise": 1e-3}],
    )
    found = gpmpi.solve(problem).summary["parameters"]["inner"]
    assert abs(found["value"] - 5) < 3 * found["std"] < 0.2


def test_the_dense_method_keeps_the_zones_apart():
    solution = gpmpi.solve(joint(solver={"method": "dense"}))
    assert rms(solution.evaluate({"x": 0.5, "y": [0.25, 0.75]}) - [5 / 11, 21 / 22]) < 1e-4


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (limited(interfaces={}), "c ends where lower meets upper"),
        (
            limited(interfaces={"w": {"between": ["lower", "uper"]}}),
            "'uper' is not a region.*upper",
        ),
        (limited(interfaces={"w": {"between": ["lower", "lower"]}}), "do not meet"),
        (
            limited(interfaces={"w": {"between": list(HALVES), "conditions": "jump(c) = 0"}}),
            "no equation in upper",
        ),
        (
            limited(equations=[{"in": "lower", "equation": "lap([c, T]) = 0"}]),
            "0 scalar equations.*upper",
        ),
        (joint("dn(jump(u)) = 0"), "cannot be differentiated"),
        (joint(boundary={"default": "jump(u) = 0"}), "only on an interface"),
        (joint(outputs={"a": "mean(jump(u))"}), "need an entry of .interfaces."),
        (
            conduction("1", "0", SQUARE | {"regions": {"far": {"inside": "x > 2"}}}),
            "'far' holds no part",
        ),
        (
            conduction("1", "0", SQUARE | {"regions": {"k": {"inside": "x > 0.5"}}}),
            "cannot name a region",
        ),
        (conduction("where(u > 0.5, 1, 2)", "x"), "cannot be made an interface"),
    ],
)
def test_faulty_materials_are_refused(problem, message):
    with pytest.raises(InputError, match=message):
        gpmpi.solve(problem)


def test_check_lists_regions_and_interfaces(gpmpi_command):
    _, printed, _ = gpmpi_command("check", ROOT / "configs" / "heated_wall.toml")
    assert "Equations in fluid:" in printed and "with T; x from 0 to 3, y from -0.4 to 0" in printed
    assert "solid and fluid:" in printed and "-T + T' = 0" in printed


def test_a_chip_on_a_board_with_a_copper_inlay():
    """The chip's region also rests on the board's free top. The values are NGSolve's."""
    board = {"box": {"x": [0, 0.04], "y": [0, 0.0016]}}
    chip = {"box": {"x": [0.015, 0.02], "y": [0.0016, 0.0026]}}
    regions = {
        "chip": {"inside": "y > 0.0016"},
        "copper": {"box": {"x": [0.017, 0.035], "y": [0.0012, 0.0016]}},
    }
    problem = gpmpi.Problem(
        unknowns="T",
        equations="-div(k*grad(T)) = where(chip, 5e6, 0)",
        define={"k": "where(chip, 150, where(copper, 390, 0.3))"},
        domain={"union": [board, chip], "regions": regions},
        boundary={"default": "-k*dn(T) = 15*(T - 25)"},
        points={"tolerance": 5e-3},
    )
    assert gpmpi.solve(problem).output("mean(T, chip)").value == pytest.approx(56.479, abs=0.03)


def iron_core(**regions):
    windings = {
        "go": {"box": {"x": [-0.028, -0.018], "y": [-0.02, 0.02]}},
        "back": {"box": {"x": [-0.062, -0.052], "y": [-0.02, 0.02]}},
    }
    iron = {"inside": "max(abs(x), abs(y)) < 0.05 and max(abs(x), abs(y)) > 0.03"}
    air = {"x": [-0.15, 0.15], "y": [-0.15, 0.15]}
    return gpmpi.Problem(
        unknowns="A",
        equations="-div(grad(A)/(4e-7*pi*where(iron, 1000, 1))) = J",
        define={"J": "where(go, 1e6, where(back, -1e6, 0))"},
        domain={"box": air, "regions": regions | windings | {"iron": iron}},
        boundary={"default": "A = 0"},
    )


def test_a_gap_flush_with_a_core_parts_it():
    problem = iron_core(gap={"box": {"x": [0.03, 0.05], "y": [-0.005, 0.005]}})
    iron = read_model(problem).region.zones.bodies[3].body
    assert iron.sizes.sum() == pytest.approx(0.4 + 0.24 - 2 * 0.01 + 2 * 0.02)
    assert len(iron.cells) == 12


def test_the_corners_of_a_closed_core_leak_no_flux():
    """The flux density is NGSolve's. A test that jumps at the corners leaves it 0.5 % off."""
    solution = gpmpi.solve(iron_core(), points={"tolerance": 5e-3})
    assert solution.output("at(-diff(A, x), [0.04, 0])").value == pytest.approx(1.75799, rel=3e-3)


def test_a_factor_outside_the_derivative_gets_a_note(caplog):
    problem = conduction("where(y < 0.5, 1, 10)", "y", points=300)
    with caplog.at_level("INFO", "gpmpi"):
        gpmpi.solve(problem)
        assert "no part of the flux" not in caplog.text
        gpmpi.solve(problem.updated(equations="-k*lap(u) = 0"))
    assert "no part of the flux" in caplog.text
