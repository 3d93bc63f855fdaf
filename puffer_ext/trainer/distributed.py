"""Join a torchrun job, and pass Python values between its ranks."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.trainer.envs import MAX_SEED
from puffer_ext.trainer.policies import check_device
from puffer_ext.trainer.processes import under_torchrun

T = TypeVar("T")

# Envs add their worker's and their own number to the seed, so ranks must lie further apart.
_SEED_SPACING = 100_003


class Ranks:
    """The processes of this job: one, unless torch.distributed is initialised.

    Building this, `gather` and `share` are collectives. Values travel over gloo even beside NCCL,
    so they never wait for a GPU, and a rank that dies is an error on the others at once.
    """

    def __init__(self) -> None:
        joined = dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self._group = None
        if self.size > 1 and dist.get_backend() != "gloo":
            self._group = dist.new_group(backend="gloo")

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def share(self, find: Callable[[], T]) -> T:
        """Call `find` on rank 0. Every rank gets its result, or its complaint about the input."""
        if self.size == 1:
            return find()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [find()]
            except (UsageError, DamagedDataError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def rank_seed(seed: int, rank: int) -> int:
    return (seed + rank * _SEED_SPACING) % (MAX_SEED + 1) if rank else seed


def make_current(requested: str | int) -> None:
    """Upstream's advantage kernel runs on the current GPU, wherever its tensors are."""
    device = torch.device(requested)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device.index)


def rank_device(requested: str | int) -> str | int:
    """Return the device that this rank trains on, and make it current if it is a GPU."""
    check_device(requested)
    device = torch.device(requested)
    if not under_torchrun() or device.type != "cuda":
        make_current(requested)
        return requested
    local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if device.index not in (None, local_rank):
        raise UsageError(
            f"train.device is {requested!r}, but each rank needs a GPU of its own. "
            "Give cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if local_rank >= gpus:
        raise UsageError(
            f"Local rank {local_rank} has no GPU: this machine has {gpus}. "
            f"Give torchrun --nproc-per-node={gpus}, or train with --train.device cpu."
        )
    torch.cuda.set_device(local_rank)
    return f"cuda:{local_rank}"


@contextmanager
def in_job(policy: torch.nn.Module, device: str | int) -> Iterator[torch.nn.Module]:
    """Yield the policy to train: under torchrun, one whose gradients the ranks average."""
    if not under_torchrun():
        yield policy
        return
    on_gpu = torch.device(device).type == "cuda"
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    # The group stays for the process's next run, since torch cannot form it twice. It is not
    # closed after a failure, when that would wait for ranks that are gone.
    atexit.unregister(_leave)
    shared: Any = policy
    if not isinstance(policy, DistributedDataParallel):
        shared = DistributedDataParallel(policy.to(device), device_ids=[device] if on_gpu else None)
        shared.forward_eval = getattr(policy, "forward_eval", policy.forward)
        shared.hidden_size = getattr(policy, "hidden_size", None)
    yield shared
    atexit.register(_leave)


def unwrapped(policy: torch.nn.Module) -> torch.nn.Module:
    """Return the user's own module, whose weights have the names that a lone process gives them."""
    return policy.module if isinstance(policy, DistributedDataParallel) else policy


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
