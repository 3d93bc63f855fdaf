"""Overlapping views are held through reads, writes, saves and pickles, beside a dense twin."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import puffer_ext
from puffer_ext.memory.window import FileWindow
from puffer_ext.store import loans
from tests.core.reference import assert_same

LEAD = 7, 3
picks = st.integers(0, 99)
values = st.integers(0, 255)


class Views(RuleBasedStateMachine):
    """`held` has pairs of our array and the dense one. The first two are the arrays themselves."""

    def __init__(self):
        super().__init__()
        self.folder, self.held = tempfile.TemporaryDirectory(), []

    def teardown(self):
        self.held.clear()
        self.folder.cleanup()

    @initialize(
        item=st.sampled_from([(), (5,), (2, 48), (3, 1500)]),
        framework=st.sampled_from([np, torch]),
        options=st.fixed_dictionaries(
            {
                "time_axis": st.integers(0, 1),
                "views": st.booleans(),
                "compression": st.sampled_from(["auto", "none", "delta"]),
            }
        ),
        on_disk=st.booleans(),
    )
    def make(self, item, framework, options, on_disk):
        self.framework, folder = framework, self.folder.name if on_disk else None
        pair = puffer_ext.zeros_pair(LEAD, item, framework.float32, storage_dir=folder, **options)
        self.held = [(ours, framework.zeros(LEAD + item, dtype=framework.float32)) for ours in pair]

    def pick(self, number):
        return self.held[number % len(self.held)]

    def index_of(self, data, dense):
        def forward(part):
            is_backward = isinstance(part, slice) and (part.step or 1) < 0
            return slice(None) if is_backward and self.framework is torch else part

        index = data.draw(hnp.basic_indices(tuple(dense.shape[:3]), allow_ellipsis=False))
        return tuple(map(forward, index if isinstance(index, tuple) else (index,)))

    def hold(self, ours, dense):
        if dense.ndim and 0 not in dense.shape:
            self.held.append((ours, dense))

    @rule(number=picks, data=st.data())
    def take_a_view(self, number, data):
        ours, dense = self.pick(number)
        index = self.index_of(data, dense)
        self.hold(ours[index], dense[index])

    @rule(number=picks)
    def take_its_memory(self, number):
        self.hold(*(self.as_memory(array) for array in self.pick(number)))

    def as_memory(self, array):
        return torch.from_numpy(array.numpy()) if self.framework is torch else np.asarray(array)

    @rule(number=picks, turns=st.booleans())
    def rearrange(self, number, turns):
        ours, dense = self.pick(number)
        if dense.ndim > 1 and turns:
            self.hold(ours.swapaxes(0, 1), dense.swapaxes(0, 1))
        elif dense.ndim > 1:
            self.hold(*(array.reshape(-1, *dense.shape[2:]) for array in (ours, dense)))

    @rule(number=picks)
    def drop(self, number):
        if len(self.held) > 2:
            del self.held[2 + number % (len(self.held) - 2)]

    @rule(number=picks, data=st.data(), value=values, adds=st.booleans())
    def write(self, number, data, value, adds):
        index = self.index_of(data, self.pick(number)[1])
        for array in self.pick(number):
            if adds:
                array[index] += value / 2
            else:
                array[index] = value

    @rule(
        number=picks, rows=st.lists(picks, min_size=1, max_size=3), value=values, part=st.booleans()
    )
    def write_a_batch(self, number, rows, value, part):
        for array in self.pick(number):
            index = [row % len(array) for row in rows]
            array[(index, ..., 0) if part and array.ndim > 1 else index] = value

    @rule(number=picks)
    def read_a_batch(self, number):
        ours, dense = self.pick(number)
        self.compare(ours[[*range(len(dense))]], dense)

    @rule(number=picks, route=st.sampled_from(["pickle", "copy", "save"]))
    def store_and_load(self, number, route):
        ours, dense = self.pick(number)
        if route == "save":
            puffer_ext.save(path := Path(self.folder.name, "a"), {"a": ours})
            self.compare(puffer_ext.load(path)["a"], dense)
        else:
            self.compare(
                pickle.loads(pickle.dumps(ours)) if route == "pickle" else copy.deepcopy(ours),
                dense,
            )

    @invariant()
    def plain_memory_is_up_to_date(self):
        """Looking at it tells the store nothing, so this hides no missing check."""
        for ours, dense in self.held:
            if type(ours) in (np.ndarray, torch.Tensor):
                self.compare(ours, dense)

    def compare(self, ours, dense):
        assert_same(np.array(np.asarray(ours)), np.array(np.asarray(dense)))


@pytest.mark.parametrize("window", ["mapping", "file"])
@pytest.mark.parametrize("budget", ["usual", "none"])
def test_views_of_both_kinds_stay_alike(window, budget, monkeypatch):
    """With no budget, each loan is taken back as it is dropped, and its pages are given up."""
    if window == "file":
        monkeypatch.setattr(loans, "new_window", FileWindow)
    if budget == "none":
        monkeypatch.setattr(loans, "KEPT_BYTES", 0)
        monkeypatch.setattr(loans, "_MOST_WAITING_BYTES", 0)
        monkeypatch.setattr(loans, "_BLOCK_BYTES", 48)
    examples = max(1, settings().max_examples // 2)
    run_state_machine_as_test(
        Views, settings=settings(max_examples=examples, stateful_step_count=30)
    )
