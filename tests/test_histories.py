"""What a stepped run records, and shows as it goes."""

import io
import logging

import h5py
import numpy as np
import pytest
from helpers import poisson, table

import gpmpi

FILE = """
unknowns = ["u"]
equations = ["diff(u, t) = lap(u)/pi^2"]
domain.box = { x = [0, 1] }
boundary.default = "u = 0"
time = { end = 1, initial = ["u = sin(pi*x)"] }
outputs = { middle = "at(u, [0.5])", both = "integral([u, 2*u])" }
"""
DECAY = poisson(
    "diff(u, t) = lap(u)/pi^2",
    domain=gpmpi.Box(x=(0, 1)),
    points=40,
    time={"end": 1, "initial": "u = sin(pi*x)"},
    outputs={"middle": "at(u, [0.5])"},
)


def test_the_command_writes_a_table_and_a_plot(gpmpi_command, tmp_path):
    (tmp_path / "rod.toml").write_text(FILE)
    status, printed, _ = gpmpi_command("run", "rod.toml")
    assert status == 0 and "rod.outputs.csv" in printed
    rows = table(tmp_path / "rod.outputs.csv")
    t, middle, bars, _, _, twice, _ = np.array([list(row.values()) for row in rows], float).T
    assert (t[0], t[-1]) == (0, 1)
    assert len(t) == gpmpi.load(tmp_path / "rod.h5").summary["time_steps"] + 1
    assert (np.abs(middle - np.exp(-t)) < 3 * bars + 1e-9).all() and bars.max() < 1e-4
    assert twice == pytest.approx(4 / np.pi * np.exp(-t), abs=1e-5)
    assert (tmp_path / "rod.outputs.png").read_bytes().startswith(b"\x89PNG")


def test_a_history_goes_on_after_a_pause(comm, folder):
    with pytest.raises(gpmpi.Paused):
        gpmpi.solve(DECAY, comm, out=folder / "r.h5", until=0.5)
    gpmpi.solve(DECAY, comm, out=folder / "r.h5", resume=True)
    stored = gpmpi.load(folder / "r.h5", comm)
    t = stored.history["t"]
    assert (t[0], t[-1]) == (0, 1) and (np.diff(t) > 0).all()
    assert stored.history["middle"] == pytest.approx(np.exp(-t), abs=1e-5)
    times = np.linspace(0.01, 0.99, 9)
    assert stored.evaluate({"x": 0.5, "t": times}) == pytest.approx(np.exp(-times), abs=1e-5)


def test_no_interpolation_crosses_a_switch():
    heated = poisson(
        "diff(u, t) = lap(u) + where(t > 0.5, 1, 0)",
        domain=gpmpi.Box(x=(0, 1), periodic="x"),
        points=20,
        time={"end": 1, "initial": "u = 0"},
    )
    times = np.array([0, 0.3, 0.49, 0.499, 0.5, 0.501, 0.51, 0.8])
    found = gpmpi.solve(heated).evaluate({"x": 0.2, "t": times})
    assert found == pytest.approx(np.maximum(times - 0.5, 0), abs=1e-6)


def test_snapshots_on_the_same_points_share_them(tmp_path):
    time = {"save_every": 0.002, "adapt": False, "checkpoint_seconds": 0.2}
    gpmpi.solve(DECAY, out=tmp_path / "r.h5", time=time)
    assert gpmpi.load(tmp_path / "r.h5").times == pytest.approx(np.linspace(0, 1, 501))
    with h5py.File(tmp_path / "r.h5") as file:
        assert file["snapshots/1/points"] == file["snapshots/400/points"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_shows_the_time_left(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "gpmpi")
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    gpmpi.solve(DECAY)
    assert "%|" in terminal.getvalue() and " left" in terminal.getvalue()
    assert "steps, on" not in caplog.text
