import json
import shutil

import h5py
import numpy as np
import pytest
from helpers import ROOT, launch, manufactured, poisson, scattered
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
        np.testing.assert_allclose(
            stored.evaluate(scattered(30), ["u", "diff(u, y)"]), wanted, atol=1e-9
        )
        assert (
            stored.summary == solution.summary
            and stored.problem.as_keys() == solution.problem.as_keys()
        )


def test_the_file_describes_itself(tmp_path):
    gpmpi.save(gpmpi.solve(poisson()), tmp_path / "r.h5")
    with h5py.File(tmp_path / "r.h5") as file:
        assert file.attrs["format_version"] == 2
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
    miss, spread = (
        stored.evaluate([0.5], ["u - 2*exp(-3*x)", "k - 3"], std=std) for std in (False, True)
    )
    assert (np.abs(miss) < 3 * spread).all() and (spread < 0.1).all()


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "format-1-paused.h5.run", tmp_path / "r.h5.run")
    problem = gpmpi.load(tmp_path / "r.h5.run" / "checkpoint.h5").problem
    solution = gpmpi.solve(problem, out=tmp_path / "r.h5", resume=True)
    assert (
        solution.times == pytest.approx([0, 0.05, 0.1])
        and solution.summary["errors"]["u"]["rms"] < 1e-5
    )
    assert solution.summary["newton_steps"] >= 5 * solution.summary["time_steps"] == 50


def test_a_checkpoint_of_format_1_with_every_derivative_measured(comm, folder):
    """Its snapshots hold u, ∂u/∂x and Δu, of which a run that folds measures only u."""
    if comm.rank == 0:
        shutil.copytree(ROOT / "tests" / "data" / "format-1-burgers.h5.run", folder / "r.h5.run")
    comm.Barrier()
    stored = gpmpi.load(folder / "r.h5.run" / "checkpoint.h5", comm)
    assert len(stored.snapshots[0].fields[0].functionals) == 3
    solution = gpmpi.solve(stored.problem, comm, out=folder / "r.h5", resume=True)
    assert solution.times == pytest.approx([0, 0.05, 0.1])
    at = np.column_stack([scattered(9), np.repeat(solution.times, 3)])
    assert np.abs(gpmpi.load(folder / "r.h5", comm).evaluate(at, "u - truth")).max() < 1e-4


def test_python_functions_are_named_but_not_stored(tmp_path):
    gpmpi.save(
        gpmpi.solve(poisson("-lap(u) = f", define={"f": lambda x, y: 1.0})), tmp_path / "r.h5"
    )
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

    monkeypatch.setattr(storage.os, "posix_fallocate", full)
    with pytest.raises(gpmpi.InputError, match="No space left"):
        gpmpi.save(solution, folder / "r.h5")
    comm.Barrier()
    assert (folder / "r.h5").read_bytes() == before and [
        path.name for path in folder.iterdir()
    ] == ["r.h5"]


def test_unreadable_results_are_explained(tmp_path):
    gpmpi.save(gpmpi.solve(poisson()), path := tmp_path / "r.h5")
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:5000])
    (tmp_path / "text.h5").write_text("x,y")
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    for name, message in {
        "cut": "damaged",
        "text": "not a gpmpi result",
        "none": "No such",
        "r": "Upgrade",
    }.items():
        with pytest.raises(gpmpi.InputError, match=message):
            gpmpi.load(tmp_path / f"{name}.h5")


CONDUCTIVITY = 1 + np.linspace(0, 1, 9)


def wall(**tables):
    """Its steady state is log(1 + x)/log(2)."""
    keys = {
        "define": {"k": CONDUCTIVITY},
        "boundary": {"x_min": "u = 0", "x_max": "u = 1"},
        "points": 30,
    }
    equation = "diff(u, t) = div(k*grad(u))" if "time" in tables else "div(k*grad(u)) = 0"
    return poisson(equation, domain=gpmpi.Box(x=(0, 1)), **keys | tables)


SETTLING = {"end": 2, "initial": "u = x", "step": 0.25}


def test_arrays_are_stored(comm, folder):
    gpmpi.solve(wall(), comm, out=folder / "r.h5")
    stored = gpmpi.load(folder / "r.h5", comm)
    np.testing.assert_array_equal(stored.problem.define["k"], CONDUCTIVITY)
    np.testing.assert_allclose(
        stored.evaluate([0.2, 0.7], "k*diff(u, x)"), 1 / np.log(2), rtol=1e-4
    )


def test_format_1_with_an_array_that_it_did_not_store(tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "format-1-array.h5.run", tmp_path / "r.h5.run")
    stored = gpmpi.load(tmp_path / "r.h5.run" / "checkpoint.h5")
    assert stored.evaluate([0.5, 1])[0] == pytest.approx(np.log2(1.5), abs=1e-4)
    with pytest.raises(gpmpi.InputError, match="not stored"):
        stored.evaluate([0.5, 1], "k")
    solution = gpmpi.solve(wall(time=SETTLING), out=tmp_path / "r.h5", resume=True)
    assert solution.evaluate([0.5, 2])[0] == pytest.approx(np.log2(1.5), abs=1e-6)


def test_a_resume_refuses_a_changed_array_or_function(comm, folder):
    define = {"k": CONDUCTIVITY, "q": lambda x, t: x * t}
    problem = wall(time=SETTLING, define=define).updated(
        equations="diff(u, t) = div(k*grad(u)) + q"
    )
    if comm.rank == 0:
        with pytest.raises(gpmpi.Paused):
            gpmpi.solve(problem, MPI.COMM_SELF, out=folder / "r.h5", until=1)
    comm.Barrier()
    changes = [
        ("k", CONDUCTIVITY * 1.0001),
        ("k", lambda x, t: 1 + x),
        ("q", lambda x, t: x * t + (x == 1) * (abs(t - 0.4) < 0.01)),
        ("q", CONDUCTIVITY),
    ]
    for name, value in changes:
        with pytest.raises(
            gpmpi.InputError, match=rf"has changed, in define\.{name}|Python function"
        ):
            gpmpi.solve(problem, comm, out=folder / "r.h5", resume=True, define={name: value})
    again = {"k": CONDUCTIVITY.copy(), "q": lambda x, t: t * x}
    assert gpmpi.solve(
        problem, comm, out=folder / "r.h5", resume=True, define=again, time={"end": 3}
    ).times == [3]


def test_a_checkpoint_on_other_points_is_carried_over(tmp_path, monkeypatch):
    problem = wall(time=SETTLING | {"initial": "u = x + sin(pi*x)", "end": 0.1, "step": 0.01})
    sample = gpmpi.solver.discretise.sample

    def shifted(*arguments):
        samples = sample(*arguments)
        samples.coordinates[:] += 0.01 * np.sin(np.pi * samples.coordinates)
        return samples

    with monkeypatch.context() as patch, pytest.raises(gpmpi.Paused):
        patch.setattr("gpmpi.solver.discretise.sample", shifted)
        gpmpi.solve(problem, out=tmp_path / "r.h5", until=0.05)
    resumed = gpmpi.solve(problem, out=tmp_path / "r.h5", resume=True)
    np.testing.assert_allclose(resumed.values["u"], gpmpi.solve(problem).values["u"], atol=1e-4)


def test_a_result_that_is_open_in_h5py_is_read_and_replaced(tmp_path):
    solution = gpmpi.solve(wall(), out=tmp_path / "r.h5")
    with h5py.File(tmp_path / "r.h5"):
        assert gpmpi.load(tmp_path / "r.h5").summary == solution.summary
        gpmpi.solve(wall(points=40), out=tmp_path / "r.h5")
    assert gpmpi.load(tmp_path / "r.h5").summary["points"] == 40


@pytest.mark.parametrize("size", [0, 5, 700, 1024, 5000, -1])
def test_a_result_that_was_cut_short_is_replaced(tmp_path, size):
    solution = gpmpi.solve(wall(), out=(path := tmp_path / "r.h5"))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(gpmpi.InputError, match=r"cut short.*run the problem again"):
        gpmpi.load(path)
    gpmpi.save(solution, path)
    assert gpmpi.load(path).summary == solution.summary


def test_another_programs_file_is_kept_even_if_cut_short(tmp_path):
    with h5py.File(path := tmp_path / "r.h5", "w") as file:
        file["readings"] = np.arange(10_000)
    for content in (path.read_bytes(), path.read_bytes()[:9000]):
        path.write_bytes(content)
        with pytest.raises(gpmpi.InputError, match="is not a gpmpi result, so it is kept"):
            gpmpi.solve(wall(), out=path)
        assert path.read_bytes() == content


def test_a_second_run_on_one_path_is_refused(comm, folder):
    refusals = []

    def second_run():
        with pytest.raises(gpmpi.InputError, match="Another run is writing") as refusal:
            gpmpi.solve(wall(time=SETTLING), comm, out=folder / "r.h5")
        refusals.append(refusal)
        return False

    gpmpi.solve(wall(time=SETTLING), comm, out=folder / "r.h5", interrupted=second_run)
    comm.Barrier()
    assert len(refusals) == 8 and [path.name for path in folder.iterdir()] == ["r.h5"]


def test_without_locks_the_first_run_gives_way(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(38, "")

    def second_run():
        (tmp_path / ".r.h5.lock").write_text("01234567")
        return False

    monkeypatch.setattr("fcntl.flock", unsupported)
    with pytest.raises(gpmpi.InputError, match="Another run has begun"):
        gpmpi.solve(
            wall(time=SETTLING | {"checkpoint_seconds": 0}),
            out=tmp_path / "r.h5",
            interrupted=second_run,
        )
    assert not list(tmp_path.rglob("*.h5"))


def test_what_a_kill_left_is_cleared(tmp_path):
    for name in (".r.h5.0123abcd.part", ".r.h5.lock", ".other.h5.0123abcd.part"):
        (tmp_path / name).write_text("left")
    gpmpi.solve(wall(), out=tmp_path / "r.h5")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".other.h5.0123abcd.part", "r.h5"]


FULL_DISK = """
import resource, sys
import gpmpi
from test_storage import SETTLING, wall

problems = [wall(), wall(time=SETTLING | {"checkpoint_seconds": 0, "save_every": 0.5})]
gpmpi.solve(problems[1], out="earlier.h5")
for size in (100, 3000, 9000, 12000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
    for problem in problems:
        try:
            gpmpi.solve(problem, out="earlier.h5")
        except gpmpi.InputError as error:
            assert "Free some space" in str(error), error
            assert problem.time or error.solution.summary["points"] == 30
        else:
            sys.exit(f"{size} bytes were enough")
assert gpmpi.load("earlier.h5").times[-1] == 2
"""


def test_a_full_disk_is_explained_and_loses_nothing(tmp_path):
    script = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{FULL_DISK}"
    done = launch(2, "-m", "mpi4py", "-c", script, cwd=tmp_path)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert not list(tmp_path.rglob(".*"))


def test_an_array_that_changes_after_the_solve_is_stored_as_it_was(tmp_path):
    conductivity = CONDUCTIVITY.copy()
    solution = gpmpi.solve(wall(define={"k": conductivity}))
    conductivity *= 5
    gpmpi.save(solution, tmp_path / "r.h5")
    np.testing.assert_array_equal(gpmpi.load(tmp_path / "r.h5").problem.define["k"], CONDUCTIVITY)


def test_a_damaged_checkpoint_names_the_way_out_and_other_files_stay(tmp_path):
    with pytest.raises(gpmpi.Paused):
        gpmpi.solve(wall(time=SETTLING | {"save_every": 0.5}), out=tmp_path / "r.h5", until=1)
    (tmp_path / "r.h5.run" / "notes.txt").write_text("mine")
    whole = (checkpoint := tmp_path / "r.h5.run" / "checkpoint.h5").read_bytes()
    checkpoint.write_bytes(whole[:3000])
    with pytest.raises(gpmpi.InputError, match=r"cut short.*delete .*r\.h5\.run"):
        gpmpi.solve(wall(time=SETTLING | {"save_every": 0.5}), out=tmp_path / "r.h5", resume=True)
    checkpoint.write_bytes(whole)
    gpmpi.solve(wall(time=SETTLING | {"save_every": 0.5}), out=tmp_path / "r.h5", resume=True)
    assert [path.name for path in (tmp_path / "r.h5.run").iterdir()] == ["notes.txt"]
