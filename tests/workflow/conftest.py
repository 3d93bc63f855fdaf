import sys

import pytest

import puffer_ext.trainer  # noqa: F401 (pufferlib must first be imported this way)
from puffer_ext.cli.main import main


@pytest.fixture(autouse=True)
def in_temp_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a config's folder gets added to it
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    yield
    assert not (tmp_path / "resources").is_symlink()


@pytest.fixture
def command(capsys):
    """Run `puffer-ext ...` in this process, and return (status, stdout, stderr)."""

    def run(*argv):
        status = main([str(word) for word in argv])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def closing():
    vecenvs = []
    yield lambda vecenv: vecenvs.append(vecenv) or vecenv
    for vecenv in vecenvs:
        vecenv.close()
