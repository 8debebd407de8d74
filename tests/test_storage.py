import json
import shutil

import h5py
import numpy as np
import pytest
from helpers import ROOT, manufactured, poisson, scattered
from mpi4py import MPI

import gpmpi
from gpmpi.results import storage


@pytest.mark.parametrize("kernel", [{}, {"family": "gaussian"}])
def test_a_result_reads_back_on_any_ranks(comm, folder, kernel):
    solution = gpmpi.solve(manufactured(points=300, kernel=kernel), comm)
    gpmpi.save(solution, folder / "r.h5")
    wanted = solution.evaluate(scattered(30), ["u", "diff(u, y)"])
    for readers in (comm, MPI.COMM_SELF):
        stored = gpmpi.load(folder / "r.h5", readers)
        np.testing.assert_allclose(stored.evaluate(scattered(30), ["u", "diff(u, y)"]), wanted, atol=1e-9)
        assert stored.summary == solution.summary and stored.problem.as_keys() == solution.problem.as_keys()


def test_the_file_describes_itself(tmp_path):
    gpmpi.save(gpmpi.solve(poisson()), tmp_path / "r.h5")
    with h5py.File(tmp_path / "r.h5") as file:
        assert file.attrs["format_version"] == 1
        assert json.loads(file["versions"][()])["numpy"] == np.__version__
        assert json.loads(file["problem"][()])["equations"] == ["-lap(u) = 1"]
        laplacian = file["snapshots/0/fields/0/z"][:, 1]
        assert np.isnan(laplacian).sum() == 76 and np.nanmax(np.abs(laplacian + 1)) < 1e-12


@pytest.mark.parametrize("name", ["sparse", "dense"])
def test_results_of_format_1_still_open(name):
    stored = gpmpi.load(ROOT / "tests" / "data" / f"format-1-{name}.h5")
    assert np.abs(stored.evaluate(scattered(20), "u - truth")).max() < 2e-3


def test_samples_of_format_1_still_give_error_bars():
    stored = gpmpi.load(ROOT / "tests" / "data" / "format-1-samples.h5")
    miss, spread = (stored.evaluate([0.5], ["u - 2*exp(-3*x)", "k - 3"], std=std) for std in (False, True))
    assert (np.abs(miss) < 3 * spread).all() and (spread < 0.1).all()


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "format-1-paused.h5.run", tmp_path / "r.h5.run")
    problem = gpmpi.load(tmp_path / "r.h5.run" / "checkpoint.h5").problem
    solution = gpmpi.solve(problem, out=tmp_path / "r.h5", resume=True)
    assert solution.times == pytest.approx([0, 0.05, 0.1]) and solution.summary["errors"]["u"]["rms"] < 1e-5
    assert solution.summary["newton_steps"] >= 5 * solution.summary["time_steps"] == 50


def test_python_functions_are_named_but_not_stored(tmp_path):
    gpmpi.save(gpmpi.solve(poisson("-lap(u) = f", define={"f": lambda x, y: 1.0})), tmp_path / "r.h5")
    stored = gpmpi.load(tmp_path / "r.h5")
    assert stored.evaluate([0.5, 0.5])[0] == pytest.approx(0.0736713, abs=1e-5)
    with pytest.raises(gpmpi.InputError, match="not stored"):
        stored.evaluate([0.5, 0.5], "f")


def test_a_failed_write_keeps_the_earlier_result(comm, folder, monkeypatch):
    solution = gpmpi.solve(poisson(), comm)
    gpmpi.save(solution, folder / "r.h5")
    before = (folder / "r.h5").read_bytes()

    def full(*_):
        raise OSError(28, "")

    monkeypatch.setattr(storage.os, "fsync", full)
    with pytest.raises(gpmpi.InputError, match="No space left"):
        gpmpi.save(solution, folder / "r.h5")
    comm.Barrier()
    assert (folder / "r.h5").read_bytes() == before and [path.name for path in folder.iterdir()] == ["r.h5"]


def test_unreadable_results_are_explained(tmp_path):
    gpmpi.save(gpmpi.solve(poisson()), path := tmp_path / "r.h5")
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:5000])
    (tmp_path / "text.h5").write_text("x,y")
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    for name, message in {"cut": "damaged", "text": "not a gpmpi result", "none": "No such", "r": "Upgrade"}.items():
        with pytest.raises(gpmpi.InputError, match=message):
            gpmpi.load(tmp_path / f"{name}.h5")
