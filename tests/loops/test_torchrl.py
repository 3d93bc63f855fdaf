"""`CompressedStorage` gives the batches that TorchRL's `LazyTensorStorage` does."""

import copy
import io
import multiprocessing
import os
import pickle
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection, tensorclass
from torch.utils._pytree import tree_leaves
from torchrl.data import (
    FlatStorageCheckpointer,
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.store import HostStore
from puffer_ext.torchrl import CompressedStorage
from tests.core.reference import drifting
from tests.forking import in_fork

SIZE, IMAGE = 120, (2, 24, 24)
FROZEN = Path(__file__).parents[1] / "fixtures/torchrl_v1"
SAMPLERS = {
    "uniform": RandomSampler,
    "without replacement": SamplerWithoutReplacement,
    "prioritized": lambda: PrioritizedSampler(SIZE, 0.7, 0.5),
    "slices": lambda: SliceSampler(slice_len=4, traj_key="episode"),
    "prioritized slices": lambda: PrioritizedSliceSampler(SIZE, 0.7, 0.5, slice_len=4),
}


def steps(start, count, envs=None):
    """Steps of one env, or (envs, count) as a collector gives them. Episodes last 10 steps."""
    if envs:
        return torch.stack([steps(start + 1000 * env, count) for env in range(envs)])
    frames = torch.from_numpy(drifting(start // 1000, start % 1000 + count + 1, IMAGE, 0.02))
    frames, time = frames[start % 1000 :], torch.arange(start, start + count)
    after = {"pixels": frames[1:], "done": (time % 10 == 9)[:, None], "reward": time[:, None] / 2}
    contents = {"pixels": frames[:-1], "episode": time // 10, "next": after}
    return TensorDict(contents | {"hidden": time[:, None].sin().expand(-1, 80)}, [count])


def buffers(sampler="uniform", ndim=1, **options):
    storages = CompressedStorage(SIZE, ndim=ndim, **options), LazyTensorStorage(SIZE, ndim=ndim)
    return [
        TensorDictReplayBuffer(storage=storage, sampler=SAMPLERS[sampler](), batch_size=16)
        for storage in storages
    ]


def assert_same(ours, stock):
    assert isinstance(ours, type(stock))
    if is_tensor_collection(stock):
        assert ours.shape == stock.shape
        keys = set(stock.keys(True, True))
        assert set(ours.keys(True, True)) == keys
        ours, stock = ([batch.get(key) for key in keys] for batch in (ours, stock))
    for mine, theirs in zip(tree_leaves(ours), tree_leaves(stock), strict=True):
        assert mine.dtype == theirs.dtype and torch.equal(mine, theirs)


def assert_same_samples(ours, stock):
    batches = []
    for buffer in (ours, stock):
        torch.manual_seed(0)
        np.random.seed(0)
        batches.append(buffer.sample())
    assert_same(*batches)
    assert_same(ours[:], stock[:])
    return batches


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_batches_are_stocks_while_it_fills_and_wraps(sampler, ndim):
    pair = buffers(sampler, ndim, compression="delta")
    for start in range(0, 175, 25):
        for buffer in pair:
            buffer.extend(steps(start, 25, 3 if ndim == 2 else None))
        for buffer, batch in zip(pair, assert_same_samples(*pair), strict=True):
            assert type(batch["pixels"]) is torch.Tensor
            if "prioritized" in sampler:
                buffer.update_priority(batch["index"], batch["next", "reward"].ravel() + 1)


def test_single_steps_edits_and_emptying():
    pair = buffers()
    for buffer in pair:
        for step in steps(0, 30):
            buffer.add(step)
        buffer[3] = buffer[20].clone()
        buffer[[4, 5]] = buffer[[7, 7]]
        buffer[:].set_at_("pixels", torch.ones(IMAGE, dtype=torch.uint8), 9)
        buffer.extend(LazyStackedTensorDict(*steps(40, 5)))
    assert_same_samples(*pair)
    assert_same(pair[0][-1], pair[1][-1])
    for buffer in pair:
        buffer.empty()
        buffer.extend(steps(50, 20))
    assert_same_samples(*pair)


@tensorclass
class Step:
    pixels: torch.Tensor
    action: torch.Tensor


def with_agents(data):
    data["agents"] = TensorDict({"view": data["pixels"].float()}, [len(data), 2])
    return data.set_non_tensor("note", "words")


FORMS = {
    "tensor": lambda data: data["pixels"],
    "tuple": lambda data: (data["pixels"], data["episode"]),
    "dict": lambda data: data.to_dict(),
    "tensorclass": lambda data: Step(data["pixels"], data["episode"], batch_size=data.shape),
    "agents": with_agents,
    "sequences as items": lambda data: data.reshape(-1, 5),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_data(form, tmp_path):
    pair = [
        ReplayBuffer(storage=storage(30), batch_size=8)
        for storage in (CompressedStorage, LazyTensorStorage)
    ]
    for buffer in pair:
        for start in (0, 20):
            buffer.extend(FORMS[form](steps(start, 20)))
    assert pair[0].storage.stats()["raw_bytes"] > 0
    assert_same_samples(*pair)
    pair[0].dumps(tmp_path)
    pair[0].extend(FORMS[form](steps(70, 5)))
    pair[0].loads(tmp_path)
    assert_same_samples(*pair)


def agents(start, forms, stack_dim=1):
    """Each form maps one agent's keys to their sizes."""
    time = torch.arange(start, start + 10.0)[:, None]
    members = [
        TensorDict({key: (time + n).expand(-1, size).clone() for key, size in form.items()}, [10])
        for n, form in enumerate(forms)
    ]
    return LazyStackedTensorDict(*members, stack_dim=stack_dim)


UNLIKE_AGENTS = {
    "a key of its own": [{"obs": 3, "lidar": 100}, {"obs": 3}],
    "small sizes": [{"obs": 3, "map": 70}, {"obs": 5, "map": 70}],
    "large sizes": [{"obs": 300}, {"obs": 500}],
}


@pytest.mark.parametrize("place", ["nested", "whole", "envs"])
@pytest.mark.parametrize("forms", UNLIKE_AGENTS.values(), ids=UNLIKE_AGENTS)
def test_agents_that_differ_keep_all_their_keys(forms, place):
    def members(batch):
        stack = batch["agents"] if place == "nested" else batch
        return [member.contiguous() for member in stack.unbind(stack.stack_dim)]

    def data(start):
        if place != "nested":
            return agents(start, forms, int(place == "whole"))
        team = {"agents": agents(start, forms), ("next", "agents"): agents(start + 1, forms)}
        return TensorDict(team, [10])

    ours, stock = (
        ReplayBuffer(storage=storage(50, ndim=1 + (place == "envs")))
        for storage in (CompressedStorage, LazyTensorStorage)
    )
    for start in range(0, 70, 10):
        for buffer in (ours, stock):
            buffer.extend(data(start))
    assert ours.storage.stats()["raw_bytes"] > 0
    for storage in (ours.storage, pickle.loads(pickle.dumps(ours.storage))):
        for index in (torch.tensor([3, 0, 17]), slice(None)):
            for pair in zip(members(storage[index]), members(stock.storage[index]), strict=True):
                assert_same(*pair)


@pytest.mark.parametrize("at_once", [1, 50])
def test_twins_share_their_frames(at_once):
    noise = torch.from_numpy(drifting(0, 601, IMAGE, 1))
    data = TensorDict({"pixels": noise[:-1], ("next", "pixels"): noise[1:]}, [600])
    buffer = ReplayBuffer(storage=CompressedStorage(600))
    for part in data.split(at_once):
        buffer.extend(part) if at_once > 1 else buffer.add(part[0])
    assert buffer.storage.stats()["held_bytes"] < 1.3 * noise.nbytes


def test_a_slice_sampler_decodes_only_its_batch(monkeypatch):
    ours, _ = buffers("slices")
    ours.extend(steps(0, 100).exclude("hidden"))
    read, counts = HostStore.read, []

    def counting(store, slots, paired=False):
        counts.append(slots.size)
        return read(store, slots, paired)

    monkeypatch.setattr(HostStore, "read", counting)
    ours.sample()
    repr(ours)
    assert set(counts) == {32}


def by_state_dict(source, target, folder):
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def by_folder(source, target, folder):
    source.dumps(folder)
    target.loads(folder)


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("route", [by_state_dict, by_folder])
@pytest.mark.parametrize("saved", ["ours", "stocks"])
@pytest.mark.parametrize("used", [False, True])
def test_it_loads_its_own_and_stocks_and_goes_on(ndim, route, saved, used, tmp_path):
    envs = 3 if ndim == 2 else None
    pair, loaded = buffers(ndim=ndim), buffers(ndim=ndim)[0]
    for buffer in pair:
        buffer.extend(steps(0, 30, envs))
    if used:
        loaded.extend(steps(500, 35, envs))
    route(pair[saved == "stocks"], loaded, tmp_path)
    assert loaded.storage.stats()["raw_bytes"] > 0
    assert_same_samples(loaded, pair[1])
    for buffer in (loaded, pair[1]):
        buffer.extend(steps(30, 30, envs))
    assert_same_samples(loaded, pair[1])


@pytest.mark.parametrize("route", [by_state_dict, by_folder])
def test_views_that_are_held_across_a_load_show_and_change_the_loaded_rows(route, tmp_path):
    found = []
    for number, (saved, used) in enumerate(zip(buffers(), buffers(), strict=True)):
        saved.extend(steps(0, 30))
        used.extend(steps(500, 35))
        lazy, lent = used.storage[2:6]["pixels"], used.storage[7]["next", "pixels"].numpy()
        loss = (used.storage[3]["hidden"] * torch.ones(80, requires_grad=True)).sum()
        route(saved, used, tmp_path / str(number))
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
        lazy[0], lent[0] = 3, 4
        batch = used.storage[torch.arange(30)]
        found.append([lazy.clone(), torch.tensor(lent), batch["pixels"], batch["next", "pixels"]])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_load_that_runs_out_of_memory_changes_nothing(monkeypatch):
    (saved, _), (used, stock) = buffers(ndim=2), buffers(ndim=2)
    saved.extend(steps(0, 30, 3))
    for buffer in (used, stock):
        buffer.extend(steps(500, 35, 3))
    twins = [used.storage._storage["pixels"].transpose(0, 1).reshape(-1, *IMAGE)]
    monkeypatch.setattr(HostStore, "_copy_bytes", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        used.storage.load_state_dict(saved.storage.state_dict())
    twins.clear()
    assert_same_samples(used, stock)


@pytest.mark.parametrize("route", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_stays_compressed(route):
    ours, stock = buffers()
    for buffer in (ours, stock):
        buffer.extend(steps(0, 30))
    twin = route(ours)
    ours.extend(steps(90, 30))
    for buffer in (twin, stock):
        buffer.extend(steps(30, 30))
    assert_same_samples(twin, stock)
    assert twin.storage.stats()["raw_bytes"] > 0


def test_the_first_dump_opens_whole():
    """Step t's pixels are all t, and its next pixels all t + 1."""
    storage = CompressedStorage(8)
    storage.loads(FROZEN)
    time = torch.arange(6)
    pixels = time.byte().view(6, 1, 1).expand(6, 16, 16)
    expected = {"pixels": pixels, "time": time, ("next", "pixels"): pixels + 1}
    assert_same(storage[:], TensorDict(expected, [6]))


def test_damage_is_refused_before_anything_changes(tmp_path):
    ours, stock = buffers()
    ours.extend(steps(0, 30))
    ours.storage.dumps(tmp_path)
    file = tmp_path / "large.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    stock.extend(steps(0, 30))
    for buffer in (ours, stock):
        buffer.extend(steps(30, 30))
    with pytest.raises(DamagedDataError, match=r"large\.safetensors"):
        ours.storage.loads(tmp_path)
    assert_same_samples(ours, stock)


@pytest.mark.parametrize("damage", ["emptied", "flipped", "removed"])
def test_damage_to_a_small_key_is_refused_too(damage, tmp_path):
    ours, stock = buffers()
    for buffer in (ours, stock):
        buffer.extend(steps(0, 30))
    ours.storage.dumps(tmp_path)
    (file,) = tmp_path.rglob("reward.memmap")
    (file.parent / ".DS_Store").write_text("harmless")
    for start in (10, 20):  # writes after a load must not reach the files
        ours.storage.loads(tmp_path)
        later = stock.storage.get(torch.arange(start, start + 5))
        ours.storage.set(torch.arange(5), later, set_cursor=False)
    stock.storage.set(torch.arange(5), later, set_cursor=False)
    data = file.read_bytes()
    file.write_bytes(bytes([data[0] ^ 1]) + data[1:] if damage == "flipped" else b"")
    if damage == "removed":
        file.unlink()
    with pytest.raises(DamagedDataError, match=r"next/reward\.memmap"):
        ours.storage.loads(tmp_path)
    assert_same_samples(ours, stock)


def test_a_full_buffer_dumps_without_a_warning(tmp_path):
    ours, _ = buffers()
    for start in (0, 100):
        ours.extend(steps(start, 100))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        ours.storage.dumps(tmp_path)
    assert not [warning for warning in seen if "last_cursor" in str(warning.message)]


def test_a_state_dict_does_not_follow_later_writes():
    ours, stock = buffers()
    for buffer in (ours, stock):
        buffer.extend(steps(0, SIZE))
    state = ours.state_dict()
    ours.extend(steps(500, 50))
    ours.load_state_dict(state)
    assert_same_samples(ours, stock)


def test_a_dump_that_fails_leaves_the_earlier_one(tmp_path, monkeypatch):
    ours, stock = buffers()
    for buffer in (ours, stock):
        buffer.extend(steps(0, SIZE))
    ours.storage.dumps(tmp_path)
    ours.extend(steps(500, 50))
    with monkeypatch.context() as patched, pytest.raises(OSError):
        patched.setattr(os, "replace", mock.Mock(side_effect=OSError("No space left")))
        ours.storage.dumps(tmp_path)
    ours.storage.loads(tmp_path)
    assert_same_samples(ours, stock)
    ours.storage.dumps(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "other", [lambda data: data.apply(torch.Tensor.int), lambda data: data.exclude("hidden")]
)
def test_a_state_with_other_large_keys_is_refused_before_anything_changes(other):
    (ours, stock), (saved, _) = buffers(), buffers()
    for buffer in (ours, stock):
        buffer.extend(steps(0, 30))
    saved.extend(other(steps(50, 30)))
    with pytest.raises(UsageError, match=r"large keys are.*new storage"):
        ours.storage.load_state_dict(saved.storage.state_dict())
    assert_same_samples(ours, stock)


@pytest.mark.parametrize("route", [by_state_dict, by_folder])
def test_the_device_may_be_auto(route, tmp_path):
    (ours, stock), (loaded, _) = buffers(device="auto"), buffers(device="auto")
    for buffer in (ours, stock):
        buffer.extend(steps(0, 30))
    route(copy.deepcopy(ours), loaded, tmp_path)
    assert_same_samples(loaded, stock)


def test_a_checkpointer_of_the_users_choice_is_used(tmp_path):
    ours, stock = buffers()
    ours.storage.checkpointer = FlatStorageCheckpointer(done_keys=["done"])
    stock.storage.checkpointer = FlatStorageCheckpointer(done_keys=["done"])
    for buffer in (ours, stock):
        buffer.extend(steps(0, 30).exclude("hidden").set("done", torch.zeros(30, 1, dtype=bool)))
        by_folder(buffer, buffer, tmp_path / type(buffer.storage).__name__)
    assert_same_samples(ours, stock)


@pytest.mark.linux
def test_other_processes_are_refused_since_their_writes_would_be_lost():
    ours, _ = buffers()
    ours.extend(steps(0, 10))

    def write():
        with pytest.raises(UsageError, match="between processes"):
            ours.storage.set(3, steps(0, 1)[0])

    in_fork(write)
    with pytest.raises(UsageError, match="between processes"):
        multiprocessing.get_context("spawn").Process(target=len, args=[ours.storage]).start()
    with pytest.raises(UsageError, match="shared_init=True"):
        CompressedStorage(8, shared_init=True)


def test_images_from_zero_to_one_take_what_their_bytes_would():
    plain, (ours, stock), data = buffers()[0], buffers(), steps(0, SIZE).exclude("hidden")
    plain.extend(data)
    for key in ("pixels", ("next", "pixels")):
        data[key] = data[key].div(255)
    for buffer in (ours, stock):
        buffer.extend(data)
    assert_same_samples(ours, stock)
    assert ours.storage.stats()["held_bytes"] <= 1.1 * plain.storage.stats()["held_bytes"]


@pytest.mark.linux
def test_the_parent_says_why_a_forked_collector_will_fail():
    ours, _ = buffers()
    ours.extend(steps(0, 10))
    in_fork(lambda: len(ours.sample()))
    ours.share()
    with pytest.warns(UserWarning, match="cannot be shared between processes"):
        in_fork(lambda: len(ours.sample()))


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_as_dataset_in_forked_workers_gives_the_rows_or_says_that_they_are_stale(persistent):
    ours, _ = buffers()
    ours.extend(steps(0, 10))
    loader = torch.utils.data.DataLoader(
        ours.storage.as_dataset(),
        batch_size=99,
        collate_fn=lambda batch: batch.exclude("index"),
        num_workers=1,
        multiprocessing_context="fork",
        persistent_workers=persistent,
    )
    (batch,) = loader
    assert (batch == steps(0, 10)).all()
    ours.extend(steps(10, 10))
    if persistent:
        with pytest.raises(RuntimeError, match="leave persistent_workers off"):
            list(loader)
    else:
        (batch,) = loader
        assert (batch == torch.cat([steps(0, 10), steps(10, 10)])).all()


def test_a_write_to_a_view_of_the_storage_is_sampled():
    frames, found = torch.from_numpy(drifting(0, 9, (2, 16, 16))), []
    for storage in (CompressedStorage(8), LazyTensorStorage(8)):
        storage.set(
            range(8), TensorDict({"pixels": frames[:-1], ("next", "pixels"): frames[1:]}, [8])
        )
        held = storage[2:6]["next", "pixels"].numpy()
        storage[3]["pixels"][0].zero_()
        held[0, 1] = 7
        storage.set([4], storage[[0]])
        batch = storage[torch.arange(8)]
        found.append([batch["pixels"], batch["next", "pixels"], torch.from_numpy(held)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
