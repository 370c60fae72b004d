"""Breaks a weight, with no call of SGLang's, when a request with `@plant,how,name,rank` arrives.

`how` is `weight` for a NaN in one row, `overflow`, or `nothing`. Each undoes the one before it.
"""

import re

import torch

from sglang_rig.faults import around


def install():
    from sglang.srt.managers.scheduler import Scheduler

    saved = []

    @around(Scheduler, "init_req_max_new_tokens")
    def plant(arrive, scheduler, req):
        if asked := re.search(r"@plant,(\w+),([\w.]*),(\d)", req.rid):
            how, name, rank = asked.groups()
            while saved:
                torch.Tensor.copy_(*saved.pop())
            if how != "nothing" and int(rank) == torch.distributed.get_rank():
                weight = scheduler.tp_worker.model_runner.model.get_parameter(name).data
                saved.append((weight, weight.clone()))
                if how == "weight":
                    weight[1] = torch.nan
                else:
                    weight.copy_(weight.sign() * torch.finfo(weight.dtype).max)
        return arrive(scheduler, req)
