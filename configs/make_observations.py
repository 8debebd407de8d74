"""Write the synthetic observations of darcy.toml, diffusivity.toml and sensors.toml.

They are the exact solutions plus seeded noise.
"""

from pathlib import Path

import numpy as np
from scipy.special import erfc

here, random = Path(__file__).parent, np.random.default_rng(0)


def write(name, header, *columns):
    np.savetxt(here / name, np.column_stack(columns), "%.7f", ",", header=header, comments="")


x, y = random.random((2, 120))
write(
    "darcy.csv",
    "x,y,head",
    x,
    y,
    np.sin(np.pi * x) * np.sin(np.pi * y) + random.normal(0, 1e-3, 120),
)
x, t = random.random((2, 60))
write(
    "diffusivity.csv",
    "x,t,temperature",
    x,
    t,
    np.exp(-0.2 * np.pi**2 * t) * np.sin(np.pi * x) + random.normal(0, 2e-3, 60),
)
x, t = (each.ravel() for each in np.meshgrid([0.004, 0.012], np.arange(3, 121, 3)))
write(
    "sensors.csv",
    "x,t,T",
    x,
    t,
    20 + 80 * erfc(x / np.sqrt(4 * 1.2e-6 * t)) + random.normal(0, 0.2, len(t)),
)
