import logging

import pytest
from mpi4py import MPI

pytest.register_assert_rewrite("helpers")


@pytest.fixture(params=["serial", pytest.param("parallel", marks=pytest.mark.mpi)])
def comm(request):
    """A test that takes this runs once alone and again under mpiexec."""
    return MPI.COMM_SELF if request.param == "serial" else MPI.COMM_WORLD


@pytest.fixture
def folder(comm, tmp_path):
    """A folder that all ranks share."""
    yield comm.bcast(tmp_path)
    comm.Barrier()


@pytest.fixture
def gpmpi_command(monkeypatch, capsys, tmp_path):
    """Run the command in this process, in a scratch folder; return status, output and errors."""
    from gpmpi.cli.main import main

    def run(*words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", ["gpmpi", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        logging.getLogger("gpmpi").handlers.clear()
        return ending.value.code, *capsys.readouterr()

    return run


def pytest_sessionfinish(session):
    """pytest-mpi skips quietly; a run that was meant to be parallel must not pass that way."""
    if session.config.getoption("markexpr") == "mpi":
        stats = session.config.pluginmanager.get_plugin("terminalreporter").stats
        if stats.get("skipped") or not stats.get("passed") or MPI.COMM_WORLD.size == 1:
            print("\nerror: MPI tests were skipped or ran on one rank. Run them with ./run test.")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
