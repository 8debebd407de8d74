"""Stepped problems with closed-form solutions, whose figures a seed varies.

Each function is as those of ``known_answers.py``, and joins its kinds. [exact] holds at the end.
"""

import math

from known_answers import CUBE, GIVEN, LINE, SQUARE, ball, kind, scalar, wedge
from scipy.optimize import brentq
from scipy.special import erf

HEAT = "diff(u, t) = D*lap(u)"
INSULATED = {"default": "dn(u) = 0"}
COLD = {"default": "u = 0"}
RING = {"box": {"x": [0, 1]}, "periodic": ["x"]}
TORUS = {"box": {"x": [0, 1], "y": [0, 1]}, "periodic": ["x", "y"]}
TERMS = 12  # Of a series, which is exact to rounding at the times that are used.


def stepped(equation, truth, domain, boundary=GIVEN, initial="u = truth", end=1, **define):
    keys = scalar(equation, truth, domain, boundary, **define)
    return keys | {"time": {"end": end, "initial": initial}}


def line(low, high):
    return {"box": {"x": [low, high]}}


def quenched(x):
    """Return a slab that starts at 1, with both faces at 0."""
    modes = [(2 * k + 1) * math.pi for k in range(TERMS)]
    return f"({' + '.join(f'{4 / m}*sin({m}*{x})*exp(-{m * m}*D*t)' for m in modes)})"


def slug(x, half):
    return f"(erf(({x} + {half})/sqrt(4*D*t)) - erf(({x} - {half})/sqrt(4*D*t)))/2"


@kind("rough starts")
def quenched_slab(random):
    return stepped(HEAT, quenched("x"), LINE, COLD, "u = 1", D=random.uniform(0.02, 0.1))


@kind("rough starts")
def drifting_slug(random):
    half = random.uniform(0.02, 0.1)
    initial = f"u = where(abs(x) < {half}, 1, 0)"
    equation = "diff(u, t) + 0.5*diff(u, x) = D*lap(u)"
    return stepped(equation, slug("x - 0.5*t", half), line(-1, 2), COLD, initial, D=1e-3)


@kind("rough starts")
def sudden_flux(random):
    truth = "2*sqrt(D*t/pi)*exp(-x^2/(4*D*t)) - x*(1 - erf(x/sqrt(4*D*t)))"
    boundary = {"x_min": "dn(u) = 1", "x_max": "u = 0"}
    return stepped(HEAT, truth, LINE, boundary, "u = 0", D=10 ** random.uniform(-6, -3))


@kind("rough starts")
def wall_switched_on(random):
    on = random.uniform(0.3, 0.8)
    boundary = {"x_min": f"u = where(t > {on}, 1, 0)", "x_max": "u = 0"}
    return stepped(HEAT, f"1 - erf(x/sqrt(4*D*(t - {on})))", LINE, boundary, "u = 0", D=0.005)


@kind("rough starts")
def two_bodies_touch(random):
    k = 10 ** random.uniform(0.5, 1.5)
    contact = 1 / (1 + math.sqrt(k))
    left = f"{contact} - {1 - contact}*erf(x/sqrt(4e-4*t))"
    right = f"{contact}*(1 - erf(x/sqrt({4e-4 * k}*t)))"
    equation = f"diff(u, t) = div(1e-4*where(x < 0, 1, {k})*grad(u))"
    initial = "u = where(x < 0, 1, 0)"
    return stepped(equation, f"where(x < 0, {left}, {right})", line(-1, 1), INSULATED, initial)


@kind("rough starts")
def quenched_plate(random):
    truth = f"{quenched('x')}*{quenched('y')}"
    return stepped(HEAT, truth, SQUARE, COLD, "u = 1", D=random.uniform(0.03, 0.1))


@kind("rough starts")
def hot_square(random):
    half = random.uniform(0.05, 0.1)
    truth = f"{slug('x - 0.5', half)}*{slug('y - 0.5', half)}"
    initial = f"u = where(abs(x - 0.5) < {half} and abs(y - 0.5) < {half}, 1, 0)"
    return stepped(HEAT, truth, SQUARE, INSULATED, initial, D=2e-3)


@kind("rough starts")
def quenched_cube(random):
    truth = "*".join(map(quenched, "xyz"))
    return stepped(HEAT, truth, CUBE, COLD, "u = 1", D=random.uniform(0.05, 0.1))


@kind("rough starts")
def quenched_ball(random):
    modes = [k * math.pi for k in range(1, TERMS)]
    terms = [f"{-2 * math.cos(m) / m}*sin({m}*r)/r*exp(-{m * m}*D*t)" for m in modes]
    radius = "sqrt(x^2 + y^2 + z^2 + 1e-30)"
    domain = ball([0, 0, 0], 1)
    return stepped(
        HEAT, " + ".join(terms), domain, COLD, "u = 1", D=random.uniform(0.1, 0.2), r=radius
    )


@kind("fronts")
def viscous_shock(random):
    equation = "diff(u, t) + u*diff(u, x) = D*lap(u)"
    truth = "(1 - tanh((x - 0.2 - t/2)/(4*D)))/2"
    return stepped(equation, truth, LINE, D=10 ** random.uniform(-3.3, -2.7))


@kind("fronts")
def fisher_wave(random):
    truth = "1/(1 + exp((x - 5*t/sqrt(6))/sqrt(6)))^2"
    return stepped(
        "diff(u, t) = lap(u) + u*(1 - u)", truth, line(-20, 80), end=random.uniform(10, 20)
    )


@kind("fronts")
def bistable_front(random):
    a = random.uniform(0.2, 0.35)
    truth = f"1/(1 + exp((x - {(1 - 2 * a) / math.sqrt(2)}*t)/sqrt(2)))"
    equation = f"diff(u, t) = lap(u) + u*(1 - u)*(u - {a})"
    return stepped(equation, truth, line(-50, 150), end=200)


@kind("fronts")
def into_a_dry_rod(random):
    speed = random.uniform(0.4, 0.7)
    truth = f"max(0, {speed}*({speed}*t - x))"
    return stepped("diff(u, t) = div(u*grad(u))", truth, LINE, initial="u = 0")


@kind("fronts")
def spreading_drop(random):
    truth = f"max(0, {random.uniform(0.02, 0.03)} - (x^2 + y^2)/(16*sqrt(t + 1)))/sqrt(t + 1)"
    domain = {"box": {"x": [0, 1], "y": [0, 1]}}
    return stepped("diff(u, t) = lap(u^2)", truth, domain, INSULATED, end=1.5)


@kind("fronts")
def switching_diffusivity(random):
    k = random.uniform(3, 6)

    def mismatch(a):
        hot = math.exp(-a * a / k) / erf(a / math.sqrt(k)) / math.sqrt(k)
        return hot - math.exp(-a * a) / (1 - erf(a))

    a = brentq(mismatch, 0.01, 3)
    hot = f"1 - erf(s/{math.sqrt(k)})/{2 * erf(a / math.sqrt(k))}"
    truth = f"where(s < {a}, {hot}, (1 - erf(s))/{2 * (1 - erf(a))})"
    equation = f"diff(u, t) = 0.005*where(u > 0.5, {k}, 1)*lap(u)"
    boundary = {"x_min": "u = 1", "x_max": "u = 0"}
    return stepped(equation, truth, LINE, boundary, "u = 0", s="x/sqrt(0.02*t)")


@kind("fronts")
def slanted_shock(random):
    equation = "diff(u, t) + u*(diff(u, x) + diff(u, y)) = D*lap(u)"
    truth = "1/(1 + exp((x + y - t - 0.5)/(2*D)))"
    return stepped(equation, truth, SQUARE, end=0.5, D=random.uniform(0.01, 0.015))


@kind("long runs")
def narrow_pulse(random):
    truth = f"exp(-(sin(pi*(x - t))/{random.uniform(0.03, 0.06)})^2)"
    return stepped("diff(u, t) + diff(u, x) = 0", truth, RING, {}, end=3)


@kind("long runs")
def hundred_periods(random):
    initial = ["u = truth", "diff(u, t) = diff(truth, t)"]
    truth = "sin(10*pi*x)*cos(10*pi*t + 1)"
    return stepped("diff(u, t, 2) = lap(u)", truth, LINE, COLD, initial, random.uniform(19, 21))


@kind("long runs")
def plucked_string(random):
    peak = random.uniform(0.3, 0.45)
    shape = "max(0, 1 - abs({} - 0.5)/0.2)"
    truth = f"({shape.format('x - t')} + {shape.format('x + t')})/2"
    initial = ["u = truth", "diff(u, t) = 0"]
    return stepped("diff(u, t, 2) = lap(u)", truth, line(-0.5, 1.5), COLD, initial, peak)


@kind("long runs")
def korteweg_de_vries(random):
    speed = random.uniform(3, 5)
    truth = f"{speed / 2}/cosh({math.sqrt(speed) / 2}*(x - {speed}*t))^2"
    equation = "diff(u, t) + 6*u*diff(u, x) + diff(u, x, 3) = 0"
    return stepped(equation, truth, {"box": {"x": [-15, 25]}, "periodic": ["x"]}, {}, end=2)


@kind("long runs")
def drum(random):
    truth = "sin(2*pi*x)*sin(3*pi*y)*cos(sqrt(13)*pi*t)"
    initial = ["u = truth", "diff(u, t) = 0"]
    return stepped("diff(u, t, 2) = lap(u)", truth, SQUARE, COLD, initial, random.uniform(2, 3))


@kind("long runs")
def rotating_hill(random):
    centre = "(x - 0.4*cos(t))^2 + (y - 0.4*sin(t))^2"
    truth = f"exp(-({centre})/(0.02 + 4*D*t))*0.02/(0.02 + 4*D*t)"
    equation = "diff(u, t) - y*diff(u, x) + x*diff(u, y) = D*lap(u)"
    domain = {"box": {"x": [-1, 1], "y": [-1, 1]}}
    return stepped(equation, truth, domain, end=random.uniform(2, 3), D=1e-4)


@kind("driven")
def moving_source(random):
    width = random.uniform(0.002, 0.005)
    truth = f"t*exp(-((x - 0.2 - 0.5*t)/{width})^2)"
    equation = "diff(u, t) - 1e-3*lap(u) = diff(truth, t) - 1e-3*lap(truth)"
    return stepped(equation, truth, LINE, COLD)


@kind("driven")
def days_in_the_ground(random):
    truth = "15 + 10*exp(-x/depth)*cos(2*pi*t - x/depth)"
    diffusivity = random.uniform(0.02, 0.06)
    return stepped(HEAT, truth, line(0, 10), end=20, D=diffusivity, depth="sqrt(D/pi)")


@kind("driven")
def growing_mode(random):
    rate = random.uniform(8, 12)
    truth = f"1e-4*exp({rate}*t)*sin(pi*x)"
    return stepped(f"diff(u, t) = 0.1*lap(u) + ({rate} + 0.1*pi^2)*u", truth, LINE, COLD)


@kind("driven")
def warming_corner(random):
    opening = random.uniform(1.5, 1.8) * math.pi
    corners, polar = wedge(opening)
    power = math.pi / opening
    truth = f"t*r2^{power / 2}*sin({power}*angle)"
    equation = "diff(u, t) = lap(u) + truth_at_one"
    at_one = truth.removeprefix("t*")
    return stepped(equation, truth, corners, initial="u = 0", truth_at_one=at_one, **polar)


@kind("driven")
def heated_spot(random):
    truth = f"sin(3*t)*exp(-((x - 0.3)^2 + (y - 0.6)^2)/{random.uniform(0.01, 0.02)}^2)"
    equation = "diff(u, t) - 0.1*lap(u) = diff(truth, t) - 0.1*lap(truth)"
    return stepped(equation, truth, SQUARE, INSULATED)


@kind("driven")
def decaying_vortices(random):
    fade = f"exp(-8*pi^2*{(viscosity := random.uniform(0.002, 0.01))}*t)"
    return {
        "unknowns": ["u", "v", "p"],
        "equations": [f"diff(U, t) + dot(grad(U), U) + grad(p) = {viscosity}*lap(U)", "div(U) = 0"],
        "define": {
            "U": "[u, v]",
            "a": f"1 + sin(2*pi*(x - t))*cos(2*pi*y)*{fade}",
            "b": f"-cos(2*pi*(x - t))*sin(2*pi*y)*{fade}",
        },
        "domain": TORUS,
        "exact": {"u": "a", "v": "b"},
        "time": {"end": 0.5, "initial": ["u = a", "v = b"]},
    }
