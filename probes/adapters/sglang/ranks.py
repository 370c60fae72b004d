"""Gives the schedulers of all ranks the same verdicts, so that they end the same requests."""

from typing import Any

import torch

from tokensan.probes import Ledger, Verdict
from tokensan.probes.adapters.sglang.kv import srt


def groups_of(scheduler: Any) -> list[Any]:
    """Return the process groups whose schedulers serve the same requests in step."""
    groups = scheduler.attn_tp_cpu_group, scheduler.attn_cp_cpu_group
    return [group for group in groups if torch.distributed.get_world_size(group) > 1]


def agree(verdicts: list[Verdict], groups: list[Any]) -> list[Verdict]:
    """Return a step's verdicts as all ranks together see it. Every rank must call this."""
    for group in groups:
        if _has_any(len(verdicts), group):
            by_rank: list[list[Verdict]] = [[]] * torch.distributed.get_world_size(group)
            torch.distributed.all_gather_object(by_rank, verdicts, group)
            verdicts = Ledger.join([by_rank])
    return verdicts


def _has_any(count: int, group: Any) -> bool:
    exchanges = srt("managers.scheduler_components.shm_tag_exchange")
    if (shared_memory := exchanges.get_shm_exchange(group, "tokensan")) is not None:
        return any(each for (each,) in shared_memory.allgather([count]))
    total = torch.tensor([count], device="cpu")
    torch.distributed.all_reduce(total, group=group)
    return bool(total)
