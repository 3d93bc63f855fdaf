import pytest

from puffer_ext.files import recorder


@pytest.fixture
def short_shards(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SHARD_STEPS", 20)
