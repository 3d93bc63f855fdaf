"""Settings that cannot work are refused at the start, with ones that do."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puffer_ext import pufferl
from puffer_ext.errors import UsageError
from puffer_ext.trainer.config.sizes import checked_sizes
from tests.trainer import toys
from tests.trainer.support import advance, toy_args


def config(**changes):
    return {**toy_args()["train"], "total_timesteps": 10**6, **changes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bptt_horizon": 16, "batch_size": 96}, r"batch_size is 96.*4 agents.*16.*: 64 or 128\."),
        ({"batch_size": 8}, r"batch_size is 8.*: 32\."),
        ({"bptt_horizon": "auto", "batch_size": 66}, r"the 4 agents.*: 64 or 68\."),
        ({"bptt_horizon": "auto"}, "both auto"),
        ({"bptt_horizon": 0}, "bptt_horizon is 0"),
        ({"batch_size": 64.5}, "batch_size is 64.5"),
        ({"minibatch_size": 8192}, r"minibatch_size is 8192.*\(32\).*: 32\."),
        ({"minibatch_size": 20}, r"bptt_horizon \(8\).*: 16 or 24\."),
        ({"minibatch_size": 24, "max_minibatch_size": 16}, r"\(16\).*: 16 or 32\."),
        ({"max_minibatch_size": 12}, r"max_minibatch_size is 12.*: 8 or 16\."),
        ({"total_timesteps": 31}, "total_timesteps is 31.*at least 32"),
        ({"total_timesteps": float("inf")}, "total_timesteps is inf"),
        ({"update_epochs": 0}, "update_epochs is 0"),
        ({"checkpoint_interval": 0}, "checkpoint_interval is 0"),
        ({"final_eval_epochs": -1}, "final_eval_epochs is -1"),
        ({"optimizer": "adamw"}, "Did you mean 'adam'"),
        ({"precision": "float16"}, "float32 or bfloat16"),
        ({"compression": "zsdt"}, "zstd"),
        ({"compression": "zstd99"}, "99"),
        ({"decode": "gpu"}, "gpu"),
        ({"device": "cuda:99"}, "--train.device cpu"),
        ({"use_rnn": True}, "not a recurrent policy"),
    ],
)
def test_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        pufferl.PuffeRL(config(**changes), toys.Tally(4), toys.Policy(None))


def test_agents_left_over_by_the_vecenvs_batches_are_refused():
    with pytest.raises(UsageError, match=r"vec\.num_envs a multiple of vec\.batch_size"):
        checked_sizes(config(), agents=12, agents_per_batch=8)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    agents=st.integers(1, 5),
    sizes=st.fixed_dictionaries(
        {
            "batch_size": st.integers(12, 90),
            "bptt_horizon": st.integers(2, 6),
            "minibatch_size": st.integers(1, 100),
            "max_minibatch_size": st.integers(1, 60),
        }
    ),
    choice=st.sampled_from([0, -1]),
)
def test_following_the_advice_leads_to_sizes_that_train(agents, sizes, choice):
    chosen, advised = config(**sizes), []
    while True:
        try:
            trainer = pufferl.PuffeRL(chosen, toys.Tally(agents), toys.Policy(None))
            break
        except UsageError as error:
            key, nearest = re.match(r"train\.(\w+) .*work: (.*)\.", str(error)).groups()
            assert key not in advised
            advised.append(key)
            chosen[key] = int(nearest.split(" or ")[choice])
    advance(trainer, 1)
    assert trainer.global_step == chosen["batch_size"]
