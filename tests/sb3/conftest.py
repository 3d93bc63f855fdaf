import pytest


@pytest.fixture(params=["auto", "delta", "zstd1"])
def method(request):
    """`auto` keeps small observations and small buffers dense, so the other two are needed."""
    return request.param


@pytest.fixture(autouse=True)
def _scratch_folders(tmp_path, monkeypatch):
    """Keep what Stable-Baselines3 writes, a log folder for each `learn` included, in tmp_path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path / "sb3-logs"))
