"""PuffeRL's rollout and update on replayed observations, without needing PufferLib.

It makes the same accesses and the same waits for the device. The env costs nothing and the policy
is the size of PufferLib's default, so storage has as large a share of the time as it can.
"""

import numpy as np
import torch

from puffer_ext.device import TensorSegments

_HIDDEN, _ACTIONS = 128, 4


class Loop:
    """Trains on (horizon, agents, *obs) observations, kept in `storage`."""

    def __init__(self, steps: np.ndarray, storage: torch.Tensor, minibatch: int) -> None:
        torch.manual_seed(0)
        self._steps, self._storage, self._minibatch = steps, storage, minibatch
        self._policy = torch.nn.Sequential(
            torch.nn.Linear(steps[0, 0].size, _HIDDEN),
            torch.nn.GELU(),
            torch.nn.Linear(_HIDDEN, _ACTIONS),
        ).to(storage.device)
        self._optimizer = torch.optim.Adam(self._policy.parameters())

    def epoch(self) -> None:
        self._roll_out()
        self._update()

    @torch.no_grad()
    def _roll_out(self) -> None:
        storage, agents = self._storage, self._steps.shape[1]
        ids = np.arange(agents)
        lengths = torch.zeros(agents, dtype=torch.int32, device=storage.device)
        if isinstance(storage, TensorSegments):
            storage.clear()
        for observations in self._steps:
            if isinstance(storage, TensorSegments):
                storage.prefetch(observations, ids)
            on_host = torch.as_tensor(observations)
            on_device = on_host.to(storage.device)
            logits = self._policy(on_device.reshape(agents, -1).float())
            actions = torch.multinomial(logits.softmax(1).nan_to_num(1), 1)
            storage[0:agents, int(lengths[0])] = (
                on_device if type(storage) is torch.Tensor else on_host
            )
            lengths += 1
            actions.cpu()
            if isinstance(storage, TensorSegments):
                storage.wait()

    def _update(self) -> None:
        horizon, agents = self._steps.shape[:2]
        priorities = torch.ones(agents, device=self._storage.device)
        for _ in range(agents // self._minibatch):
            batch = self._storage[torch.multinomial(priorities, self._minibatch)]
            logits = self._policy(batch.reshape(self._minibatch * horizon, -1).float())
            loss = -logits.log_softmax(1).mean()
            loss.item()
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
