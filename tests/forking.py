"""A fork starts in milliseconds, where importing torch and pufferlib takes seconds."""

import multiprocessing
import os
import traceback

import torch

FORK = multiprocessing.get_context("fork" if hasattr(os, "fork") else None)
PATIENCE = 120  # seconds; only a hang comes near it


def in_fork(function, *args):
    """Return what the function returns in a forked process."""
    receiver, sender = FORK.Pipe(duplex=False)

    def call():
        torch.set_num_threads(1)
        try:
            sender.send((function(*args), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    process = FORK.Process(target=call)
    process.start()
    sender.close()
    try:
        assert receiver.poll(PATIENCE), "the process hung"
        result, failure = receiver.recv()
        process.join(10)
    finally:
        process.kill()
        process.join()
    assert failure is None, failure
    return result
