"""Where a batch is decoded, and the safety net under decoding on a device."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np
import torch

from puffer_ext.codec import Packed, clock
from puffer_ext.device.launch import KernelError, triton_is_foreign
from puffer_ext.device.uploads import Uploader, resolved
from puffer_ext.device.work import Work, decode_into, most_records
from puffer_ext.errors import UsageError

CHECKED_BATCHES = 3

# Devices whose decoder has failed. It is not tried again in this process, by any store.
_host_only: set[torch.device] = set()


def parse_decode(decode: str) -> str:
    if decode not in ("auto", "host", "device"):
        raise UsageError(f"decode is {decode!r}. Use 'auto', 'host' or 'device'.")
    return decode


def decoder_for(decode: str, device: torch.device) -> "Decoder | None":
    """A new decoder on that device, or None where the host is to decode."""
    if decode == "host" or (decode == "auto" and (device.type != "cuda" or triton_is_foreign())):
        return None
    if device.type not in ("cuda", "cpu"):
        _give_up(device, "the kernels need a CUDA device")
        return None
    return Decoder(resolved(device))


def _give_up(device: torch.device, reason: str) -> None:
    if device not in _host_only:
        _host_only.add(device)
        warnings.warn(
            f"puffer-ext cannot decode on {device}: {reason}. Batches are decoded on the host from "
            "now on, with the same result. Set decode to 'host' to silence this.",
            stacklevel=2,
        )


class Decoder:
    """One store's way to the device. It trusts the kernels once they have matched the host."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.uploader = Uploader(device)
        self.seconds = 0.0
        self._launches = 0
        self._checked: Counter[Hashable] = Counter()

    @property
    def works(self) -> bool:
        return self.device not in _host_only

    def read(
        self,
        kind: Hashable,
        on_device: Callable[[], torch.Tensor | None],
        on_host: Callable[[], np.ndarray | None],
    ) -> torch.Tensor | None:
        """`on_device()`, a batch's bytes, or None if the host has to make the batch.

        The first few that the kernels make of each kind of row are compared with `on_host()`,
        which gives None if another thread has changed the rows meanwhile.
        """
        began, launches = clock(), self._launches
        try:
            batch = on_device()
            self.seconds += clock() - began
            decoded = self._launches > launches
            due = decoded and self._checked[kind] < CHECKED_BATCHES
            if batch is not None and due and (expected := on_host()) is not None:
                _require_equal(batch, expected)
                self._checked[kind] += 1
        except KernelError as error:
            _give_up(self.device, str(error))
            return None
        return batch

    def upload(self, packed: Packed) -> Work:
        data, jobs = self.uploader.send_together(packed.data, packed.jobs)
        return Work(data, jobs, packed.width, most_records(packed.jobs))

    def rows(self, work: Work, count: int, size: int, zeroed: bool = False) -> torch.Tensor:
        """(count, size) bytes. Unless they are `zeroed` first, the jobs must fill every row."""
        allocate = torch.zeros if zeroed else torch.empty
        out = allocate((count, work.width), dtype=torch.uint8, device=self.device)
        decode_into(out, work)
        self._launches += 1
        return out if size == work.width else out[:, :size].contiguous()


def _require_equal(batch: torch.Tensor, expected: np.ndarray) -> None:
    wrong = np.count_nonzero(batch.numpy(force=True).ravel() != expected.ravel().view(np.uint8))
    if wrong:
        raise KernelError(
            f"{wrong:,} of a batch's {expected.nbytes:,} bytes differ from the host decoder's"
        )
