"""Finds this process's rank in a distributed program."""

import os

import torch

from tokensan.tracer.write.writer import set_rank


def note_rank() -> None:
    """Put the rank in the records that follow. A `finally` may have left the process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        set_rank(torch.distributed.get_rank())
    elif "WORLD_SIZE" in os.environ and os.environ.get("RANK", "").isdecimal():
        set_rank(int(os.environ["RANK"]))
