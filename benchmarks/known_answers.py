"""Steady problems with closed-form solutions, whose figures a seed varies.

Each function takes a generator of random numbers and returns the keys of a problem, whose [exact]
holds the solution. ``estimates.py`` runs them all, and the tests run some.
"""

import math
from collections import defaultdict

import numpy as np

import gpmpi

KINDS = defaultdict(dict)  # For each kind, its problems by name.
LINE = {"box": {"x": [0, 1]}}
SQUARE = {"box": {"x": [0, 1], "y": [0, 1]}}
CUBE = {"box": {"x": [0, 1], "y": [0, 1], "z": [0, 1]}}
POISSON = "lap(u) = lap(truth)"
GIVEN = {"default": "u = truth"}
ELASTIC = {
    "strain": "(grad([u, v]) + transpose(grad([u, v])))/2",
    "sigma": "strain/(1 + nu) + nu/(1 - nu^2)*trace(strain)*[[1, 0], [0, 1]]",
    "true_strain": "(grad([a, b]) + transpose(grad([a, b])))/2",
    "true_sigma": "true_strain/(1 + nu) + nu/(1 - nu^2)*trace(true_strain)*[[1, 0], [0, 1]]",
}
LOADED = "dot(sigma, normal) = dot(true_sigma, normal)"


def kind(name):
    def register(function):
        KINDS[name][function.__name__] = function
        return function

    return register


def scalar(equation, truth, domain, boundary=GIVEN, **define):
    return {
        "unknowns": ["u"],
        "equations": [equation],
        "define": {"truth": truth, **define},
        "domain": domain,
        "boundary": boundary,
        "exact": {"u": "truth"},
    }


def elastic(a, b, domain, boundary, **define):
    """Plane stress with a unit modulus, and the displacements a and b."""
    return {
        "unknowns": ["u", "v"],
        "equations": ["div(sigma) = [0, 0]"],
        "define": {"a": a, "b": b, "nu": 0.3, **ELASTIC, **define},
        "domain": domain,
        "boundary": boundary,
        "exact": {"u": "a", "v": "b"},
    }


def ball(centre, radius):
    return {"ball": {"center": centre, "radius": radius}}


def wedge(opening):
    """Return a polygon with this angle at the origin, and its polar coordinates.

    Its first edge is at angle 0, and its last, edge_6, at the ``opening``.
    """
    angles = np.linspace(0, opening, 5)
    corners = [[0.0, 0.0], *np.column_stack([np.cos(angles), np.sin(angles)]).tolist()]
    c, s = math.cos(opening / 2), math.sin(opening / 2)
    polar = {
        "r2": "x^2 + y^2",
        "angle": f"{opening / 2} + atan2({c}*y - {s}*x, {c}*x + {s}*y)",
    }
    return {"polygon": corners}, polar


def robin(biot):
    return f"dn(u) + {biot}*u = dn(truth) + {biot}*truth"


@kind("smooth")
def waves(random):
    k, m = random.uniform(3, 12, 2)
    return scalar("-lap(u) + u^3 = -lap(truth) + truth^3", f"sin({k}*x + 1)*cos({m}*y)", SQUARE)


@kind("smooth")
def cooled_disc(random):
    truth = f"exp({random.uniform(1, 3)}*x)*cos(2*y + x)"
    return scalar(POISSON, truth, ball([0, 0], 1), {"default": robin(2)})


@kind("smooth")
def graded_rod(random):
    k = f"1 + {random.uniform(1, 9)}*x^2"
    return scalar("diff(k*diff(u, x), x) = diff(k*diff(truth, x), x)", "sin(9*x)", LINE, k=k)


@kind("smooth")
def periodic_strip(random):
    truth = f"exp(sin(2*pi*x + {random.uniform(0, 3)}))*cos(3*y)"
    boundary = {"y_min": "u = truth", "y_max": "dn(u) = dn(truth)"}
    return scalar(POISSON, truth, SQUARE | {"periodic": ["x"]}, boundary)


@kind("smooth")
def nonlinear_diffusion(random):
    equation = "div((1 + u^2)*grad(u)) = div((1 + truth^2)*grad(truth))"
    return scalar(equation, f"sin({random.uniform(3, 6)}*x*y) + x", SQUARE)


@kind("smooth")
def clamped_plate(random):
    truth = f"sin({random.uniform(2, 5)}*x)*exp(y)"
    boundary = {"default": ["u = truth", "dn(u) = dn(truth)"]}
    return scalar("lap(lap(u)) = lap(lap(truth))", truth, SQUARE, boundary)


@kind("smooth")
def smooth_in_a_notch(random):
    domain, _ = wedge(random.uniform(1.3, 1.7) * math.pi)
    return scalar(POISSON, "sin(3*x)*cos(2*y)", domain, {"edge_1": "dn(u) = dn(truth)", **GIVEN})


def _corner(opening, first, last, equation="lap(u) = 0"):
    """The leading singularity between two edges, each of which is "held" at 0 or "insulated"."""
    domain, polar = wedge(opening)
    power = math.pi / opening / (1 if first == last else 2)
    truth = f"r2^{power / 2}*{'sin' if first == 'held' else 'cos'}({power}*angle)"
    conditions = {"held": "u = 0", "insulated": "dn(u) = 0"}
    boundary = {"edge_1": conditions[first], "edge_6": conditions[last], **GIVEN}
    return scalar(equation, truth, domain, boundary, **polar)


@kind("corners")
def held_notch(random):
    return _corner(random.uniform(1.3, 1.7) * math.pi, "held", "held")


@kind("corners")
def insulated_notch(random):
    return _corner(random.uniform(1.3, 1.7) * math.pi, "insulated", "insulated")


@kind("corners")
def mixed_notch(random):
    return _corner(random.uniform(1.2, 1.5) * math.pi, "held", "insulated")


@kind("corners")
def crack(random):
    return _corner(random.uniform(1.97, 1.99) * math.pi, "insulated", "insulated")


@kind("corners")
def obtuse_change(random):
    return _corner(random.uniform(0.6, 0.9) * math.pi, "insulated", "held")


@kind("corners")
def mild_corner(random):
    return _corner(random.uniform(0.6, 0.9) * math.pi, "insulated", "insulated")


@kind("corners")
def nonlinear_notch(random):
    opening = random.uniform(1.3, 1.7) * math.pi
    return _corner(opening, "insulated", "insulated", "lap(u) = 5*(u^3 - truth^3)")


@kind("corners")
def change_along_a_side(random):
    at = random.uniform(0.3, 0.7)
    domain = SQUARE | {"parts": {"electrode": f"y == 0 and x > {at}"}}
    truth = f"((x - {at})^2 + y^2)^0.25*sin(atan2(y, x - {at})/2)"
    return scalar(
        "lap(u) = 0", truth, domain, {"electrode": "u = 0", "y_min": "dn(u) = 0", **GIVEN}
    )


@kind("corners")
def hot_and_cold_walls(random):
    domain = {"box": {"x": [0, random.uniform(1, 2)], "y": [0, 1]}}
    boundary = {"y_min": "u = 0", "x_min": "u = 1", **GIVEN}
    return scalar("lap(u) = 0", "2/pi*atan2(y, x)", domain, boundary)


@kind("corners")
def step_in_a_wall(random):
    at = random.uniform(0.3, 0.7)
    boundary = {"y_min": f"u = where(x < {at}, 1, 0)", **GIVEN}
    return scalar("lap(u) = 0", f"atan2(y, x - {at})/pi", SQUARE, boundary)


@kind("layers")
def outflow_layer(random):
    width = 10 ** random.uniform(-4, -3)
    boundary = {"x_min": "u = 0", "x_max": "u = 0"}
    return scalar(f"diff(u, x) - {width}*lap(u) = 1", f"x - exp((x - 1)/{width})", LINE, boundary)


@kind("layers")
def standing_shock(random):
    width = random.uniform(0.002, 0.005)
    truth = f"tanh((x - 0.4)/{width})"
    return scalar(
        f"{width}^2*lap(u) - u^3 - u = {width}^2*lap(truth) - truth^3 - truth", truth, LINE
    )


@kind("layers")
def reaction_layer(random):
    width = random.uniform(0.005, 0.01)
    boundary = {"x_min": "u = 1", "default": "dn(u) = 0"}
    return scalar(f"{width}^2*lap(u) = u", f"exp(-x/{width})", SQUARE, boundary)


@kind("layers")
def wind_against_a_wall(random):
    width = random.uniform(0.01, 0.02)
    rate = 1 / (2 * width) + math.sqrt(1 / (2 * width) ** 2 + math.pi**2)
    return scalar(f"diff(u, x) = {width}*lap(u)", f"exp({rate}*(x - 1))*sin(pi*y)", SQUARE)


@kind("layers")
def slanted_front(random):
    return scalar(POISSON, f"tanh({random.uniform(25, 40)}*(x + 0.4*y - 0.7))", SQUARE)


@kind("layers")
def narrow_source(random):
    a, b = random.uniform(0.3, 0.7, 2)
    return scalar(POISSON, f"log((x - {a})^2 + (y - {b})^2 + 0.002^2)", SQUARE)


@kind("layers")
def spot_on_a_wall(random):
    truth = f"log((x - {random.uniform(0.3, 0.7)})^2 + (y + 0.002)^2)"
    return scalar("lap(u) = 0", truth, SQUARE, {"y_min": "dn(u) = dn(truth)", **GIVEN})


@kind("layers")
def thin_wire(random):
    a, b = random.uniform(0.3, 0.7, 2)
    domain = SQUARE | {"holes": {"wire": ball([a, b], 0.001)}}
    truth = f"-log((x - {a})^2 + (y - {b})^2)/2"
    return scalar("lap(u) = 0", truth, domain, {"wire": "dn(u) = 1000", **GIVEN})


@kind("layers")
def round_heater(random):
    radius = random.uniform(0.1, 0.3)
    inner = f"({radius**2} - r2)/4 - {radius**2 * math.log(radius) / 2}"
    truth = f"where(r2 < {radius**2}, {inner}, -{radius**2}*log(r2)/4)"
    equation = f"-lap(u) = where(r2 < {radius**2}, 1, 0)"
    return scalar(equation, truth, ball([0, 0], 1), {"default": "u = 0"}, r2="x^2 + y^2")


def _weakly_cooled(opening, biot):
    keys = _corner(opening, "insulated", "insulated")
    keys["define"]["truth"] += " + 20"
    keys["boundary"]["default"] = robin(biot)
    return keys


@kind("weak cooling")
def cooled_notch(random):
    return _weakly_cooled(random.uniform(1.3, 1.7) * math.pi, 1e-2)


@kind("weak cooling")
def barely_cooled_notch(random):
    return _weakly_cooled(random.uniform(1.3, 1.7) * math.pi, 1e-4)


@kind("weak cooling")
def insulated_plate(random):
    truth = f"cos(pi*x)*cos(2*pi*y)*exp(cos(3*pi*x)) + {random.uniform(1, 5)}"
    equation = "lap(u) - 1e-4*u = lap(truth) - 1e-4*truth"
    return scalar(equation, truth, SQUARE, {"default": "dn(u) = 0"})


@kind("weak cooling")
def chip_on_a_board(random):
    a, b = random.uniform(0.3, 0.7, 2)
    truth = f"-log((x - {a})^2 + (y - {b})^2 + 0.02^2)"
    return scalar(POISSON, truth, SQUARE, {"default": robin(1e-3)})


@kind("weak cooling")
def drift_to_a_wall(random):
    speed = random.uniform(2, 6)
    boundary = {"x_min": "u = 1", "default": "dot(flux, normal) = 0"}
    return scalar(
        "div(flux) = 0", f"exp({speed}*x)", SQUARE, boundary, flux=f"grad(u) - [{speed}, 0]*u"
    )


@kind("slender")
def long_fin(random):
    rate = random.uniform(1, 4)
    domain = {"box": {"x": [0, 1], "y": [0, 0.01]}}
    boundary = {
        "x_min": "dn(u) = dn(truth)",
        "y_max": f"dn(u) + {rate * math.tan(0.01 * rate)}*u = 0",
        "default": "dn(u) = 0",
    }
    return scalar("lap(u) = 0", f"cosh({rate}*(1 - x))*cos({rate}*y)", domain, boundary)


@kind("slender")
def thin_ring(random):
    domain = ball([0, 0], 1) | {"holes": {"bore": ball([0, 0], random.uniform(0.9, 0.95))}}
    return scalar(POISSON, "x*y + x + 2", domain, {"default": robin(0.01)})


@kind("slender")
def cantilever(random):
    """Timoshenko and Goodier's end-loaded beam."""
    depth = random.uniform(0.03, 0.06)
    a = f"-y*((6 - 3*x)*x + (2 + nu)*(y^2 - {depth**2 / 4}))"
    b = f"3*nu*y^2*(1 - x) + (4 + 5*nu)*{depth**2 / 4}*x + (3 - x)*x^2"
    domain = {"box": {"x": [0, 1], "y": [-depth / 2, depth / 2]}}
    return elastic(a, b, domain, {"x_min": "[u, v] = [a, b]", "default": LOADED})


@kind("systems")
def hole_in_tension(random):
    """Kirsch's solution."""
    radius = random.uniform(0.05, 0.2)
    a = "R*(1 + nu)/4*(r/R*(kappa + 1)*cos(th) + 2*R/r*((1 + kappa)*cos(th) + cos(3*th))"
    b = "R*(1 + nu)/4*(r/R*(kappa - 3)*sin(th) + 2*R/r*((1 - kappa)*sin(th) + sin(3*th))"
    boundary = {
        "x_min": ["u = 0", "diff(v, x) = 0"],
        "y_min": ["v = 0", "diff(u, y) = 0"],
        "hole": "dot(sigma, normal) = [0, 0]",
        "default": LOADED,
    }
    return elastic(
        f"{a} - 2*(R/r)^3*cos(3*th))",
        f"{b} - 2*(R/r)^3*sin(3*th))",
        SQUARE | {"holes": {"hole": ball([0, 0], radius)}},
        boundary,
        R=radius,
        r="sqrt(x^2 + y^2)",
        th="atan2(y, x)",
        kappa="(3 - nu)/(1 + nu)",
    )


@kind("systems")
def bracket_corner(random):
    """Williams's opening mode at a free right-angled notch, which faces along -x."""
    power, ratio = 0.544483736782464, 0.543075578836737
    size = f"{random.uniform(1, 2)}*(x^2 + y^2)^{power / 2}"
    a = f"{size}*((kappa - {ratio * (power + 1)})*cos(p*th) - p*cos((p - 2)*th))"
    b = f"{size}*((kappa + {ratio * (power + 1)})*sin(p*th) + p*sin((p - 2)*th))"
    domain = {"polygon": [[0, 0], [-1, -1], [0, -2], [2, 0], [0, 2], [-1, 1]]}
    free = "dot(sigma, normal) = [0, 0]"
    boundary = {"edge_1": free, "edge_6": free, "edge_3": "[u, v] = [a, b]", "default": LOADED}
    return elastic(a, b, domain, boundary, p=power, th="atan2(y, x)", kappa="(3 - nu)/(1 + nu)")


def _flow(momentum, a, b, domain, boundary, **define):
    return {
        "unknowns": ["u", "v", "p"],
        "equations": [momentum, "div(U) = 0"],
        "define": {"U": "[u, v]", "a": a, "b": b, **define},
        "domain": domain,
        "boundary": boundary,
        "exact": {"u": "a", "v": "b"},
    }


@kind("systems")
def kovasznay(random):
    reynolds = random.uniform(20, 60)
    rate = reynolds / 2 - math.sqrt(reynolds**2 / 4 + 4 * math.pi**2)
    return _flow(
        f"dot(grad(U), U) + grad(p) = lap(U)/{reynolds}",
        "1 - exp(k*x)*cos(2*pi*y)",
        "k/(2*pi)*exp(k*x)*sin(2*pi*y)",
        {"box": {"x": [-0.5, 1], "y": [-0.5, 1]}},
        {"default": "U = [a, b]"},
        k=rate,
    )


@kind("systems")
def scraper(random):
    """Taylor's corner flow, where a sliding wall meets a still one."""
    domain = {"box": {"x": [0, random.uniform(1, 1.5)], "y": [0, 1]}}
    boundary = {"y_min": "U = [-1, 0]", "x_min": "U = [0, 0]", "default": "U = [a, b]"}
    stream = "(th*x + pi/2*th*y - pi^2/4*y)/(pi^2/4 - 1)"
    a, b = (f"where(x + y > 0, {each}, 0)" for each in ("diff(stream, y)", "-diff(stream, x)"))
    return _flow("grad(p) = lap(U)", a, b, domain, boundary, stream=stream, th="atan2(y, x)")


@kind("systems")
def exchanging_species(random):
    rate = random.uniform(10, 100)
    return {
        "unknowns": ["u", "v"],
        "equations": [
            f"lap(u) - {rate}*u*v = lap(a) - {rate}*a*b",
            f"0.1*lap(v) - {rate}*(v - u) = 0.1*lap(b) - {rate}*(b - a)",
        ],
        "define": {"a": "1 + exp(-8*x)*cos(3*y)/2", "b": "1 + sin(4*x*y)/2"},
        "domain": SQUARE,
        "boundary": {"x_min": "[u, v] = [a, b]", "default": "dn([u, v]) = dn([a, b])"},
        "exact": {"u": "a", "v": "b"},
    }


def _resonant(mode, eigenvalue, gap, domain, condition):
    equation = f"lap(u) + {eigenvalue * (1 + gap)}*u = {mode}"
    return scalar(equation, f"{mode}/{eigenvalue * gap}", domain, {"default": condition})


@kind("near resonance")
def first_mode(random):
    gap = 10 ** random.uniform(-4, -3)
    return _resonant("sin(pi*x)*sin(pi*y)", 2 * math.pi**2, gap, SQUARE, "u = 0")


@kind("near resonance")
def higher_mode(random):
    gap = random.uniform(1e-3, 3e-3)
    return _resonant("cos(3*pi*x)*cos(3*pi*y)", 18 * math.pi**2, gap, SQUARE, "dn(u) = 0")


@kind("near resonance")
def string(random):
    return _resonant("sin(7*pi*x)", 49 * math.pi**2, 10 ** random.uniform(-5, -4), LINE, "u = 0")


@kind("3-D")
def smooth_cube(random):
    truth = f"sin({random.uniform(2, 4)}*x + y)*exp(z)"
    return scalar(POISSON, truth, CUBE, {"z_max": robin(1), **GIVEN})


@kind("3-D")
def cooled_ball(random):
    truth = f"cos({random.uniform(1, 3)}*x)*y + z^2"
    return scalar(POISSON, truth, ball([0, 0, 0], 1), {"default": robin(0.01)})


@kind("3-D")
def small_cavity(random):
    a, b, c = random.uniform(0.4, 0.6, 3)
    domain = CUBE | {"holes": {"cavity": ball([a, b, c], 0.03)}}
    return scalar("lap(u) = 0", f"1/sqrt((x - {a})^2 + (y - {b})^2 + (z - {c})^2)", domain)


@kind("3-D")
def buried_source(random):
    a, b, c = random.uniform(0.4, 0.6, 3)
    return scalar(POISSON, f"1/sqrt((x - {a})^2 + (y - {b})^2 + (z - {c})^2 + 0.05^2)", CUBE)


def _stepped_block(random, wave, condition):
    box = {"x": [-1, 1], "y": [-1, 1], "z": [0, random.uniform(0.5, 1)]}
    step = {"box": {"x": [0, 2], "y": [-2, 0], "z": [-1, 2]}}
    truth = f"(x^2 + y^2)^(1/3)*{wave}(2/3*(3*pi/4 - atan2(x + y, y - x)))"
    boundary = {"step": condition, "z_min": "dn(u) = 0", "z_max": "dn(u) = 0", **GIVEN}
    return scalar("lap(u) = 0", truth, {"box": box, "holes": {"step": step}}, boundary)


@kind("3-D")
def held_edge(random):
    return _stepped_block(random, "sin", "u = 0")


@kind("3-D")
def insulated_edge(random):
    return _stepped_block(random, "cos", "dn(u) = 0")


CONDUCTION = "-div(k*grad(u)) = 0"
AROUND_ZERO = {"box": {"x": [-1, 1], "y": [-1, 1]}}


def _inclusion(random, contrast):
    a2 = random.uniform(0.3, 0.6) ** 2
    outside = f"1 + {(1 - contrast) / (1 + contrast) * a2}/(x^2 + y^2)"
    truth = f"x*where(x^2 + y^2 < {a2}, {2 / (1 + contrast)}, {outside})"
    return scalar(CONDUCTION, truth, AROUND_ZERO, k=f"where(x^2 + y^2 < {a2}, {contrast}, 1)")


@kind("materials")
def pore(random):
    return _inclusion(random, 10 ** random.uniform(-6, -1))


@kind("materials")
def fibre(random):
    return _inclusion(random, 10 ** random.uniform(2, 6))


@kind("materials")
def quadrant(random):
    k = 10 ** random.uniform(0.5, 3)
    power = 2 / math.pi * math.acos((k - 1) / (2 * (k + 1)))
    inner = f"cos({power}*atan2(y - x, x + y))/{math.cos(power * math.pi / 4)}"
    outer = f"cos({power}*atan2(x - y, -x - y))/{math.cos(3 * power * math.pi / 4)}"
    truth = f"(x^2 + y^2)^{power / 2}*where(x > 0 and y > 0, {inner}, {outer})"
    return scalar(CONDUCTION, truth, AROUND_ZERO, k=f"where(x > 0 and y > 0, {k}, 1)")


@kind("materials")
def polygon_for_an_ellipse(random):
    angles = np.linspace(0, 2 * np.pi, random.integers(50, 120), endpoint=False)
    corners = np.column_stack([2 * np.cos(angles), np.sin(angles)])
    return scalar("-lap(u) = 2.5", "1 - x^2/4 - y^2", {"polygon": corners}, {"default": "u = 0"})


@kind("materials")
def around_an_axis(random):
    d = random.uniform(1.2, 1.5)
    equation = "1/r*diff(r*diff(u, r), r) + diff(u, z, 2) = 0"
    return scalar(equation, f"1/sqrt(r^2 + (z - {d})^2)", {"box": {"r": [0, 1], "z": [0, 1]}})


def problem(name, seed=0):
    (function,) = (each[name] for each in KINDS.values() if name in each)
    return gpmpi.Problem(**function(np.random.default_rng([seed, *name.encode()])))


def true_errors(solution):
    """Return each unknown's RMS error over the domain, and its variation. Collective.

    Both are by the solution's own quadrature, which is fine where the points are.
    """
    found = {}
    for name, truth in solution.problem.exact.items():
        squares = solution.output(
            f"[mean(({name} - ({truth}))^2), mean(({name} - mean({name}))^2)]"
        )
        found[name] = np.sqrt(np.abs(squares.value))
    return found
