"""The pieces of a fit, each against a slow and obvious twin."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import poisson, rms, scattered
from mpi4py import MPI
from scipy.stats import multivariate_normal

import gpmpi
from gpmpi.gp.layout import State
from gpmpi.inference.joint.estimate import _limited
from gpmpi.inference.joint.misfit import before_observing
from gpmpi.inference.joint.priors import with_trends, without_trends
from gpmpi.inference.reduced.cosines import Cosines
from gpmpi.inference.reduced.regression import Belief, Design, Posterior
from gpmpi.inference.reduced.replay import Replay
from gpmpi.inference.reduced.sensors import Sensors
from gpmpi.inference.reduced.sought import Sought
from gpmpi.inference.reduced.surrogate import Steady
from gpmpi.solver.discretise import discretise, prepare
from gpmpi.solver.newton import Discretisation

LINE = gpmpi.Box(x=(0, 1))


def regression(rows=slice(None)):
    random = np.random.default_rng(0)
    slopes, readings = random.normal(size=(12, 5))[rows], random.normal(size=12)[rows]
    belief = Belief(np.array([4.0, 1.0, 0.1, 2.0, 30.0]), np.array([0.7]))
    design = Design(slopes, [slice(0, len(readings))])
    return slopes, readings, Posterior(design, readings, np.zeros(5), belief)


def test_the_deviance_is_that_of_the_readings_normal_distribution():
    slopes, readings, posterior = regression()
    covariance = slopes * posterior.belief.variances @ slopes.T + 0.49 * np.eye(12)
    right = -2 * multivariate_normal(cov=covariance).logpdf(readings) - 12 * np.log(2 * np.pi)
    assert posterior.deviance == pytest.approx(right)


def test_leverages_give_what_leaving_a_reading_out_does():
    slopes, readings, posterior = regression()
    missed = [readings[k] - slopes[k] @ regression(np.arange(12) != k)[2].change for k in range(12)]
    assert posterior.residuals / (1 - posterior.leverages()) == pytest.approx(missed)


@pytest.mark.parametrize("periodic", [[], ["x"]])
def test_the_cosines_have_the_matern_covariance(periodic):
    domain = gpmpi.Box(x=(0, 4), y=(-1, 1), periodic=periodic)
    model, _, _ = prepare(MPI.COMM_SELF, poisson(domain=domain, points=100))
    cosines = Cosines(model.region)
    offsets = np.array([[0, 0], [0.1, 0], [0, 0.05], [0.2, 0.1]])
    modes = cosines.modes(np.add([1.3, 0.1], offsets), (0, 0), slice(None))
    s = np.sqrt(5) * np.linalg.norm(offsets / [0.2, 0.1], axis=1)
    found = modes * cosines.spectrum(np.array([0.2, 0.1]), 2.5) @ modes[0]
    assert found[0] == pytest.approx(1, abs=0.1)
    assert found / found[0] == pytest.approx((1 + s + s**2 / 3) * np.exp(-s), abs=0.005)


def readings(of="u", **places):
    return [{"data": places | {"seen": 0.0}, "column": "seen", "of": of, "noise": 1}]


def stepped(equation, initial, of="u"):
    places = {"x": [0.2, 0.5, 0.9, 0.5], "t": [0.013, 0.1, 0.17, 0.2]}
    keys = {"time": {"end": 0.2, "initial": initial}, "observations": readings(of, **places)}
    return poisson(equation, unknowns=["u", "a"], domain=LINE, **keys)


def steady(equation, of):
    places = dict(zip("xy", scattered(5).T, strict=True))
    return poisson(equation, unknowns=["u", "a"], observations=readings(of, **places))


@pytest.mark.parametrize(
    "problem",
    [
        steady("-div(exp(a)*grad(u)) = 1", "u"),
        steady("-lap(u) + a*u^3 = 30", "exp(a)*diff(u, x)"),
        stepped("diff(u, t) = div(exp(a + u)*grad(u))", "u = sin(pi*x)", of="u^2 + a"),
        stepped("diff(u, t) = lap(u) + where(t > 0.05, a, 0)", "u = (1 + a)*x*(1 - x)"),
        stepped("diff(u, t, 2) = exp(a)*lap(u)", ["u = sin(pi*x)", "diff(u, t) = a*sin(pi*x)"]),
    ],
)
def test_the_slopes_in_a_field_are_its_differences(problem):
    model, plan, _ = prepare(MPI.COMM_SELF, problem)
    sought = Sought(model, plan)
    sought.vector = best = 0.3 * np.cos(np.arange(sought.size)) * (np.arange(sought.size) < 6)
    forward = sought.forward
    surrogate = Replay(forward, 150, 1e-5) if problem.time else Steady(forward, 600, None)
    sensors = Sensors(surrogate, model.observations)
    slopes = sensors.changes(sought.unit_changes("a", slice(0, 5)))
    before = sensors.readings()
    differences = []
    for unit in np.eye(5, sought.size):
        sought.vector = best + 1e-5 * unit
        differences.append((sensors.readings() - before) / 1e-5)
    surrogate.close()
    assert rms(slopes.T - differences) < 0.01 * rms(differences)


def joint_level(comm, equation, **tables):
    x = np.linspace(0.1, 0.9, 9)
    seen = [{"data": {"x": x, "u": 50 + np.sin(3 * x)}, "of": "u", "noise": 0.1}]
    ends = {"default": "u = 50 + sin(3*x)"}
    problem = poisson(equation, domain=LINE, boundary=ends, points=30, observations=seen, **tables)
    model, plan, samples = prepare(comm, problem)
    return discretise(comm, model, plan, samples), plan


def evidence(level, plan, priors):
    linearisation = priors.misfit(level, plan).amendment()(before_observing(level, level.state()))
    method = priors.method(level, plan)
    found = method.evidence(linearisation)
    method.close()
    return found.losses()["bayes"]


def test_the_evidence_does_not_depend_on_how_the_constants_are_mixed(comm):
    def deviance(source):
        constants = {"b": {"guess": 0}, "c": {"guess": 0}}
        level, plan = joint_level(comm, f"-lap(u) = {source}", parameters=constants)
        return evidence(level, plan, without_trends(level, plan, level.state()))

    assert deviance("b + c*x") == pytest.approx(deviance("b + 3*c + c*x"), abs=1e-3)


def test_sparse_and_dense_give_a_trend_the_same_evidence(comm):
    found = []
    for method in ("sparse", "dense"):
        tables = {"solver": {"method": method, "neighbours": 30}, "kernel": {"nugget": 0}}
        level, plan = joint_level(comm, "-lap(u) = f", unknowns=["u", "f"], **tables)
        priors, _ = with_trends(level, plan, level.state())
        narrower = replace(priors.trend, sizes=priors.trend.sizes / 100)
        found.append(
            [evidence(level, plan, replace(priors, trend=t)) for t in (priors.trend, narrower)]
        )
    sparse, dense = np.diff(found)[:, 0]
    assert sparse == pytest.approx(dense, abs=0.01) and abs(dense) > 3


@pytest.mark.parametrize(("change", "reached"), [(-30.0, 1.5), (30.0, 6.0), (1.0, 4.0)])
def test_a_cautious_step_at_most_halves_or_doubles_a_constant(change, reached):
    level, plan = joint_level(MPI.COMM_SELF, "-k*lap(u) = 1", parameters={"k": {"guess": 3}})
    method = without_trends(level, plan, level.state()).method(level, plan)
    step = State(level.layout, np.zeros(level.layout.size), np.array([change]))
    share = _limited(Discretisation(level, method), level.state(), step, cautious=True)
    assert 3 + share * change == pytest.approx(reached)
