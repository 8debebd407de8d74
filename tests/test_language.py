import math

import numpy as np
import pytest
import sympy
from helpers import poisson
from hypothesis import given, settings
from hypothesis import strategies as st

from gpmpi.errors import InputError
from gpmpi.language.formula import Formula
from gpmpi.language.scope import Scope
from gpmpi.model.reading import read_model

POINT = np.array([[0.3, 0.7]])


def value(text, **definitions):
    scope = Scope({"x": 1e-9, "y": 1e-9}, [], definitions=definitions)
    return scope.evaluate(Formula([scope.expression("it", text)]), POINT)[0, 0]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("-2^2", -4),
        ("2^3^2", 512),
        ("2**-1 - 1 - 1", -1.5),
        ("8/2/2*3", 6),
        ("1.5e-1 + .5 − 2×x", 0.05),
        ("(-x)^3", -0.027),
        ("where(x < 0.5 and y >= 0.7 or x > 1, 1, 2)", 1),
        ("where(x + y == 1, 1, 2) + where(x == 0.3001, 10, 20)", 21),
        ("where(x > 1, log(-x), 3)", 3),
        ("abs(x - y) + max(x, y, 0) + min(x, 2) + sign(-x)", 0.4),
        ("diff(x^3*y^2, x, 2, y)", 12 * 0.3 * 0.7),
        ("lap(x^2*y) - div(grad(x^2*y))", 0),
        ("det(hess(x^2*y^2))", -12 * 0.21**2),
        ("dot(dot(grad([x*y, 2*x]), [1, 3]), [1, 1])", 0.7 + 0.9 + 2),
        ("trace(transpose([[1, 2], [3, x]])/2)", 0.65),
        ("atan2(y, x) + erf(x) + log10(100)", math.atan2(0.7, 0.3) + math.erf(0.3) + 2),
    ],
)
def test_meaning(text, wanted):
    assert value(text) == pytest.approx(wanted, abs=1e-14)


@pytest.mark.parametrize(
    "text",
    [
        "x^y",
        "tan(x*y)/sqrt(x)",
        "atan2(y, x)*erf(x)",
        "asin(x)*tanh(y) + acosh(2 + x*y)",
        "exp(-log(x)^2)*2^y",
    ],
)
def test_derivatives_match_sympy(text):
    x, y = sympy.symbols("x y")
    wanted = sympy.sympify(text).diff(x, 2, y).subs({x: 0.3, y: 0.7})
    assert value(f"diff({text}, x, 2, y)") == pytest.approx(float(wanted), rel=1e-12)


def test_names_that_sympy_and_python_reserve_are_free():
    names = ["E", "S", "N", "I", "Re", "gamma", "lambda", "beta", "ν", "min"]
    definitions = {
        name: f"{later} + 1" for name, later in zip(names, [*names[1:], "x"], strict=True)
    }
    assert value("E", **definitions) == pytest.approx(10.3)


DOUBLING = {f"a{k + 1}": f"sin(a{k}) + cos(a{k})" for k in range(60)} | {"a0": "x"}


@pytest.mark.parametrize(
    ("text", "definitions", "message"),
    [
        ("9^9^9^9", {}, "too large"),
        ("((((2*x)^60)^60)^60)^60", {}, "too large"),
        ("1/0", {}, "finite"),
        ("sqrt(-1)", {}, "not a number"),
        ("a60", DOUBLING, "too large"),
        ("a60", {f"a{k + 1}": f"a{k} + a{k}" for k in range(60)} | {"a0": "x"}, "too large"),
        ("a500", {f"a{k + 1}": f"sin(a{k})" for k in range(500)} | {"a0": "x"}, "nesting"),
        ("(" * 5000 + "x" + ")" * 5000, {}, "nested"),
        ("-" * 5000 + "x", {}, "nested"),
        ("x+" * 60_000 + "x", {}, "limit"),
        ("diff(x, x, 1000000000)", {}, "order"),
        ("lap(" * 30 + "exp(sin(x*y)/(1 + x^y))" + ")" * 30, {}, "too large"),
        ("a", {"a": "b", "b": "a + 1"}, "circle"),
        ("sorce", {"source": "1"}, "'sorce'. Did you mean 'source'"),
        ("__import__('os')", {}, "not allowed"),
        ("x.real", {}, "not allowed"),
        ("2x", {}, r"write products with \*"),
        ("sin", {}, "function"),
        ("sin(x, y)", {}, "takes 1 argument"),
        ("grad(x)", {}, "vector of 2 stands where a scalar"),
        ("grad(x) + 1", {}, "same shape"),
        ("0 < x < 1", {}, "chained"),
        ("(x < 1)*2", {}, "where"),
        ("diff(x, 2)", {}, "takes coordinates"),
        ("1", {"x": "2"}, "already names"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_refusals(text, definitions, message):
    with pytest.raises(InputError, match=message):
        value(text, **definitions)


WORDS = (
    "x y 0 1 2.5 1e300 9 pi + - * / ^ ( ) [ ] , < == and "
    "sin( exp( log( sqrt( abs( diff( grad( lap( det( dot( where("
)
LEAVES = st.sampled_from(["x", "y", "0", "1", "9", "0.5", "1e300", "[x, y]", "x < y", "x - x"])
FORMS = (
    "({})+({}) ({})*({}) ({})/({}) ({})^({}) "
    "dot({},{}) max({},{}) atan2({},{}) where(x<{},{},1) [{},{}]"
)
CALLS = (
    "-({}) exp({}) log({}) sqrt({}) abs({}) acos({}) tan({}) "
    "lap({}) grad({}) div({}) det({}) hess({}) diff({},x)"
)
TREES = st.recursive(
    LEAVES, lambda sub: st.builds(str.format, st.sampled_from(f"{FORMS} {CALLS}".split()), sub, sub)
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.text() | st.lists(st.sampled_from(WORDS.split())).map(" ".join) | TREES)
def test_any_text_gives_a_number_or_a_message(text):
    try:
        assert isinstance(value(text), float)
    except InputError as refusal:
        assert str(refusal).startswith("In it") and "\n" not in str(refusal)


@pytest.mark.parametrize(
    ("equation", "functionals"),
    [
        ("-lap(u) + u^3 = 1", 2),
        ("-1e-3*lap(u) + dot([1, 0.5], grad(u)) = 1", 2),
        ("-(1 + u^2)*lap(u) = x", 2),
        ("-lap(u) + u*diff(u, x) = 1", 3),
        ("det(hess(u)) = 1", 4),
    ],
)
def test_fewest_functionals(equation, functionals):
    assert len(read_model(poisson(equation)).inner_rule.variables) == functionals


@pytest.mark.parametrize(
    "equation",
    [
        "lap(u) + dot(grad(where(y < 0.5, 1, 10)), grad(u)) = 1",
        "lap(u) = lap(sign(x - 0.3))",
        "lap(u) = diff(where(u > 300, 1, 0), x)",
    ],
)
def test_a_differentiated_jump_is_refused(equation):
    with pytest.raises(InputError, match="discontinuous"):
        read_model(poisson(equation)).refuse_jumps()


@pytest.mark.parametrize(
    "equation",
    [
        "lap(u) = where(y < 0.5, 1, 10)",
        "div((1 + abs(x - 0.5))*grad(u)) = 1",
        "div(where(x < 2, 1, 10)*grad(u)) = 1",
        "lap(u) = diff(where(y < 0.5, x, 2*x), x)",
    ],
)
def test_harmless_branches_are_accepted(equation):
    model = read_model(poisson(equation))
    model.refuse_jumps()
    assert len(model.equations) == 1
