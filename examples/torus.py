"""Empirical Bayes and Kernel Flow learn different regularities.

    ./run python examples/torus.py

The field is a draw from N(0, (-Δ)^-s) on the unit circle, seen on a lattice, and the trial kernel
is (-Δ)^-t. As the lattice is refined, Empirical Bayes tends to t = s, and Kernel Flow to
(s - d/2)/2: the least regularity that interpolates such a field at the best rate (Chen, Owhadi and
Stuart, Math. Comp. 2021). The kernel matrix is circulant, so the FFT diagonalises it.
"""

import numpy as np
from scipy.special import zeta

from gpmpi.gp.evidence import Evidence
from gpmpi.learning.search import Range, Trial, search


def eigenvalues(count, t):
    """Those of the kernel matrix: each frequency that aliases to k adds to the k-th."""
    k = np.arange(1, count) / count
    return (
        count
        * (2 * np.pi * count) ** (-2 * t)
        * np.append(2 * zeta(2 * t), zeta(2 * t, k) + zeta(2 * t, 1 - k))
    )


def draw(count, s, seed):
    white = np.fft.fft(np.random.default_rng(seed).normal(size=count))
    return np.fft.ifft(np.sqrt(eigenvalues(count, s)) * white).real


def norm(values, t):
    return float(
        np.sum(np.abs(np.fft.fft(values)) ** 2 / eigenvalues(len(values), t)) / len(values)
    )


def losses(values, t):
    volume = float(np.log(eigenvalues(len(values), t)).sum())
    return Evidence(norm(values, t), volume, len(values), thinned=norm(values[::2], t)).losses()


def regularity(values, loss):
    def evaluate(batch):
        return [Trial(each, losses(values, each["t"])) for each in batch]

    return search([Range("t", np.linspace(0.6, 4, 3401).tolist(), stride=256)], loss, evaluate)[
        0
    ].values["t"]


def estimates(count, s=2.5, draws=20):
    """Return each loss's minimisers over several draws."""
    fields = [draw(count, s, seed) for seed in range(draws)]
    return {
        loss: np.array([regularity(each, loss) for each in fields])
        for loss in ("bayes", "profiled", "kernel-flow")
    }


if __name__ == "__main__":
    print("s = 2.5, so the limits are 2.5, 2.5 and 1")
    for count in (128, 512, 2048, 8192):
        print(
            f"{count:5} points:",
            *(f"{k} {t.mean():.4f} ± {t.std():.4f} " for k, t in estimates(count).items()),
        )
