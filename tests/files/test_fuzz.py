import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puffer_ext.files import Recording
from sb3_bridge.versions import HAS_N_STEPS
from tests.files import fuzz
from tests.files.support import (
    STOCK_KINDS,
    assert_counter_rows,
    assert_same,
    feed,
    joined,
    load,
    make,
    record_counter,
)

SEEDED = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.mark.slow
def test_mutated_files_are_refused_or_harmless(tmp_path_factory):
    samples = fuzz.make_samples(tmp_path_factory.mktemp("samples"))
    cases = tmp_path_factory.mktemp("cases")
    assert {fuzz.run_case(samples, cases, seed) for seed in range(600)} == {"read", "refused"}


@SEEDED
@given(
    kind=st.sampled_from([kind for kind in STOCK_KINDS if HAS_N_STEPS or kind != "n-step"]),
    method=st.sampled_from(fuzz.METHODS),
    rows=st.sampled_from([11, 16, 17, 33]),
    runs=st.lists(st.integers(5, 40), min_size=1, max_size=4),
)
def test_saving_at_any_points_changes_nothing(tmp_path_factory, kind, method, rows, runs):
    path = tmp_path_factory.mktemp("saves") / "buffer"
    buffer, steps = make(kind, rows=rows, compression_method=method), 0
    for run in runs:
        feed(buffer, steps, steps + run).save(path)
        buffer, steps = load(path), steps + run
    assert_same(buffer, make(kind, steps, stock=True, rows=rows))


@SEEDED
@given(
    agents=st.integers(1, 5),
    steps=st.integers(1, 70),
    method=st.sampled_from(fuzz.METHODS),
    batch_size=st.integers(1, 50),
)
def test_any_recording_reads_back(tmp_path_factory, agents, steps, method, batch_size):
    folder = record_counter(tmp_path_factory.mktemp("run"), steps, agents=agents, method=method)
    rows = joined(Recording(folder).batches(batch_size, every_step=True))
    assert len(set(zip(rows.agents, rows.steps, strict=True))) == agents * steps
    assert_counter_rows(rows)
