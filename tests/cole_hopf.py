import numpy as np
from scipy.special import softmax


def burgers(x, t, nu):
    """Return the solution from -sin(pi x).

    This is the trapezoid rule on the Cole-Hopf integral, in log-sum-exp form.
    """
    reach = t + 12 * np.sqrt(nu * t)
    y = np.linspace(-reach, reach, int(20 * reach / np.sqrt(nu * t)))[None]
    start = x[:, None] - y
    weights = softmax(-np.cos(np.pi * start) / (2 * np.pi * nu) - y**2 / (4 * nu * t), axis=1)
    return -(weights * np.sin(np.pi * start)).sum(axis=1)
