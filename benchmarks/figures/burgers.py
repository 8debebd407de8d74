"""Burgers in space and time at once (2021), and stepped with the sparse factor (2025)."""

import numpy as np
from cole_hopf import burgers
from common import ROOT, rms

import gpmpi


def draw(figure):
    figure.set_size_inches(11, 7)
    maps, curves = figure.subplots(2, 2)
    at_once = gpmpi.solve(gpmpi.read_problem(ROOT / "configs" / "burgers_space_time.toml"))
    x, t = np.linspace(-1, 1, 200), np.linspace(0.01, 1, 60)
    u = at_once.evaluate({"x": x, "t": t[:, None]}).reshape(len(t), -1)
    error = u - [burgers(x, time, 0.02) for time in t]
    print(f"Space-time, viscosity 0.02: RMS {rms(error):.1e}, largest {np.abs(error).max():.1e}")
    for axes, values, title in zip(
        maps, (u, np.abs(error)), ("Viscosity 0.02, 2,400 points", "Its error"), strict=True
    ):
        figure.colorbar(axes.pcolormesh(x, t, values))
        axes.set(title=title, xlabel="x", ylabel="t")
    stepped = gpmpi.solve(
        gpmpi.read_problem(ROOT / "configs" / "burgers.toml"), time={"save_every": 0.25}
    )
    x = stepped.points[:, 0].copy()
    x.sort()
    for time in stepped.times[1:]:
        error = (u := stepped.evaluate({"x": x, "t": time})) - burgers(x, time, 1e-3)
        curves[0].plot(x, u, label=f"t = {time:g}")
        curves[1].semilogy(x, np.maximum(np.abs(error), 1e-9))
    print(
        "Stepped, viscosity 0.001, at t = 1: "
        f"RMS {rms(error):.1e}, largest {np.abs(error).max():.1e}"
    )
    curves[0].set(title="Viscosity 0.001, 2,001 points, steps of 0.01", xlabel="x")
    curves[1].set(title="Its error", xlabel="x")
    curves[0].legend()
