import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from puffer_ext import vector
from puffer_ext.errors import UsageError
from puffer_ext.trainer.upstream.library import pufferlib
from puffer_ext.trainer.vec import sizes as vec_sizes
from tests.workflow.toys import Counter, Leavers, Sampled, ShortOrLong

Emulated = pufferlib.emulation.GymnasiumPufferEnv
BACKENDS = ["Serial", "Multiprocessing"]


def rollout(vecenv, steps=12):
    """Everything that a trainer would see, as bytes."""
    seen = []
    vecenv.async_reset(3)
    for step in range(steps):
        *arrays, _, ids, masks = vecenv.recv()
        seen.append([(a.dtype, a.shape, a.tobytes()) for a in (*arrays, ids, masks)])
        vecenv.send(np.full(len(ids), step % 2))
    return seen


def cartpole():
    return gymnasium.make("CartPole-v1")


def well_behaved(buf=None, seed=0):
    return Emulated(cartpole(), buf=buf)


FACTORIES = {
    "plain": (cartpole, well_behaved),
    "forwards kwargs": (lambda **kwargs: gymnasium.make("CartPole-v1", **kwargs), well_behaved),
    "needs both": (lambda buf, seed: well_behaved(buf, seed), well_behaved),
    "drops buf": (lambda buf=None, seed=0: Emulated(cartpole()), well_behaved),
    "native": (ShortOrLong, ShortOrLong),
    "native, drops buf": (lambda: ShortOrLong(), ShortOrLong),
    "pettingzoo": (
        Leavers,
        lambda buf=None, seed=0: pufferlib.emulation.PettingZooPufferEnv(Leavers(), buf=buf),
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", FACTORIES)
def test_any_factory_steps_as_upstream_steps_a_well_behaved_one(kind, backend, closing):
    ours, theirs = FACTORIES[kind]
    sizes = {"backend": backend, "num_envs": 2, "num_workers": 2, "batch_size": 1, "overwork": True}
    assert rollout(closing(vector.make(ours, **sizes))) == rollout(
        closing(pufferlib.vector.make(theirs, **sizes))
    )


@pytest.mark.parametrize(("batch", "zero_copy"), [(4, True), (2, True), (2, False)])
def test_batches_of_several_workers_come_in_upstreams_order(batch, zero_copy, closing):
    sizes = {"num_envs": 4, "num_workers": 4, "batch_size": batch, "zero_copy": zero_copy}
    sizes |= {"backend": pufferlib.vector.Multiprocessing, "overwork": True}
    ours = closing(vector.make(cartpole, **sizes))
    assert isinstance(ours, vector.Multiprocessing)
    assert rollout(ours, 6) == rollout(closing(pufferlib.vector.make(well_behaved, **sizes)), 6)


def test_with_no_backend_a_native_env_runs_alone_and_others_run_serial():
    assert isinstance(vector.make(ShortOrLong), ShortOrLong)
    assert isinstance(vector.make(cartpole), vector.Serial)
    assert vector.make(ShortOrLong, env_args=[3], num_envs=2).num_agents == 6


def test_each_factory_of_a_list_gets_its_own_arguments_and_seed():
    def make_env(length, seed=0):
        return Counter(length, pay=seed)

    vecenv = vector.make([make_env] * 2, env_args=[[3], [4]], num_envs=2, seed=10)
    assert [(env.env.length, env.env.pay) for env in vecenv.envs] == [(3, 10), (4, 11)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(500),
        spaces.MultiDiscrete([5, 400, 7]),
        spaces.MultiBinary(5),
        spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)]),
        spaces.Dict(a=spaces.Discrete(9), b=spaces.Box(0, 2**40, (1,), np.int64)),
        spaces.Dict(a=spaces.Box(0, 255, (3, 3), np.uint8), b=spaces.Box(-1, 1, (2,))),
    ],
    ids=str,
)
def test_observations_of_any_fixed_shape_arrive_whole(space, backend, closing):
    vecenv = closing(vector.make(lambda: Sampled(space), backend=backend, num_envs=1))
    row = vecenv.reset(seed=5)[0][0]
    expected = Sampled(space).reset(seed=5)[0]
    layout = vecenv.driver_env.emulated["emulated_observation_dtype"]
    if layout.names is None:
        np.testing.assert_array_equal(row, np.atleast_1d(expected))
    else:
        values = expected.values() if isinstance(expected, dict) else expected
        for name, value in zip(layout.names, values, strict=True):
            np.testing.assert_array_equal(row.view(layout)[0][name], value)


def test_a_plain_env_reports_its_episodes():
    for factory, expected in [(Counter, (5.0, 5)), (Leavers, (2.0, 3))]:
        vecenv = vector.make(factory)
        vecenv.reset()
        for _ in range(expected[1]):
            infos = vecenv.step(np.zeros(vecenv.num_agents, int))[-1]
        assert (infos[0]["episode_return"], infos[0]["episode_length"]) == pytest.approx(expected)


BOX = spaces.Box(0, 1, (2,))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: Leavers("observation"), "same observation space, but 'red' has .* 'blue' has"),
        (lambda: Leavers("action"), "same action space, but 'red' has .* 'blue' has"),
        (lambda: pufferlib.emulation.PettingZooPufferEnv(Leavers("action")), "'blue'"),
        (lambda: None, "returned NoneType"),
        (lambda: gymnasium.vector.SyncVectorEnv([Counter]), "returned SyncVectorEnv"),
        (Counter(), "not `make_env\\(\\)`"),
        (lambda: Sampled(spaces.Dict(mission=spaces.Text(9))), "fixed shape, not Text"),
        (lambda: Sampled(BOX, spaces.Dict(push=BOX)), "cannot sample actions"),
        (lambda: Sampled(BOX, spaces.Discrete(3, start=-1)), "numbers actions from 0"),
    ],
)
def test_an_env_that_cannot_work_is_refused_before_any_worker_starts(factory, message):
    with pytest.raises(UsageError, match=message):
        vector.make(factory, backend="Multiprocessing", num_envs=2)


@pytest.mark.parametrize(
    ("cores", "given", "expected"),
    [
        (64, (8, "auto", "auto"), (8, 4)),
        (2, (8, "auto", "auto"), (2, 4)),
        (1, (8, "auto", "auto"), (2, 4)),
        (6, (128, "auto", 64), (4, 64)),
        (2, (2, 1, "auto"), (1, 2)),
        (2, (1, "auto", "auto"), (1, 1)),
        (2, (6, None, None), (2, 6)),
    ],
)
def test_auto_sizes_fit_the_cores(cores, given, expected, monkeypatch):
    monkeypatch.setattr(vec_sizes, "cores", lambda: cores)
    monkeypatch.setattr(vec_sizes, "usable_cores", lambda: cores)
    assert vec_sizes.worker_sizes(*given, overwork=False) == expected


def test_ranks_on_one_machine_share_its_cores(monkeypatch):
    monkeypatch.setattr(vec_sizes, "cores", lambda: 8)
    monkeypatch.setattr(vec_sizes, "usable_cores", lambda: 8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert vec_sizes.worker_sizes(8, "auto", "auto", overwork=False) == (4, 4)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_envs": 4, "num_workers": 4}, "--vec.overwork true"),
        ({"num_envs": 3, "num_workers": 2}, "use one of 1, 3"),
        ({"num_envs": 4, "num_workers": 2, "batch_size": 3}, "use one of 2, 4"),
        ({"num_envs": 10**12}, "from 1 to"),
        ({"num_envs": 2, "batch_size": 3, "backend": "Serial"}, "at most"),
        ({"backend": "Multiprocess"}, "Did you mean 'Multiprocessing'"),
        ({"backend": "PufferEnv"}, "one native env"),
    ],
)
def test_given_sizes_are_refused_rather_than_changed(sizes, message, monkeypatch):
    monkeypatch.setattr(vec_sizes, "cores", lambda: 2)
    with pytest.raises(UsageError, match=message):
        vector.make(Counter, **{"backend": "Multiprocessing", **sizes})
