"""The cache of compiled loops, on a full disk and among unlike processors."""

import errno
import logging
import os
import sys
from importlib import import_module

import pytest
from numba.core.codegen import JITCPUCodegen

from gpmpi import compiled

SOURCE = "from gpmpi.compiled import jit\n\n@jit\ndef twice(x):\n    return 2 * x\n"


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Call a loop as a new process on this kind of processor would; say if it was compiled."""
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def call(processor):
        monkeypatch.setattr(JITCPUCodegen, "magic_tuple", lambda self: (processor,))
        twice = import_module("doubling").twice
        try:
            assert twice(21) == 42
        finally:
            del sys.modules["doubling"]
        return bool(twice.stats.cache_misses)

    return call


def test_a_full_quota_costs_only_a_compilation(compiles, monkeypatch, caplog, tmp_path):
    def refuse(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    compiled._say_unsaved.cache_clear()
    with monkeypatch.context() as full, caplog.at_level(logging.INFO):
        full.setattr(os, "replace", refuse)
        assert compiles("old")
    assert "cannot be saved: Disk quota exceeded" in caplog.text and not list(
        tmp_path.rglob("*.nbc*")
    )
    assert compiles("old") and not compiles("old")


def test_a_processor_never_runs_anothers_code(compiles, tmp_path):
    assert compiles("old") and compiles("new")
    assert not compiles("old") and not compiles("new")
    first, second = tmp_path.rglob("*.nbc")
    code = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(code)
    assert compiles("old") and compiles("new")


def test_an_entry_that_was_cut_short_is_compiled_again(compiles, tmp_path):
    assert compiles("old")
    (entry,) = tmp_path.rglob("*.nbc")
    entry.write_bytes(entry.read_bytes()[:100])
    assert compiles("old") and not compiles("old")
