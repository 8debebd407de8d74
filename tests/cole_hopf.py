import numpy as np
from scipy.special import softmax


def burgers(x, t, nu):
    """Return the solution from -sin(pi x), by the trapezoid rule on the Cole-Hopf integral in log-sum-exp form."""
    y = np.linspace(-1.3, 1.3, int(26 / np.sqrt(nu * t)))[None] * max(t, 0.3) + 0 * x[:, None]
    start = x[:, None] - y
    weights = softmax(-np.cos(np.pi * start) / (2 * np.pi * nu) - y**2 / (4 * nu * t), axis=1)
    return -(weights * np.sin(np.pi * start)).sum(axis=1)
