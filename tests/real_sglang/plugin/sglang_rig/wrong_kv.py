"""Overwrites a part of a request's KV: as it runs, in the radix cache, or on the host.

A request asks for it once, with `@kv,kind,source,position,length,layer,donor,start` in its id. The
values are those of the request `donor` from position `start` on. For a cached source, the request
`NAME-first` has computed the same prompt. `@rank,1` spares other ranks. `@evict` frees the cache.
"""

import re

import torch

from sglang_rig.faults import around

_BUFFERS = ("k_buffer", "v_buffer")
_slots, _values, _spent = {}, {}, set()  # of each request's prompt, by its name


def install():
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.request_retirer import RequestRetirer
    from sglang.srt.mem_cache.base_prefix_cache import EvictParams

    @around(RequestRetirer, "release")
    def remember(release, retirer, req, **kwargs):
        if _name(req).endswith(("-first", "-other", "-twin")):
            _note(retirer.tree_cache, req, _name(req).removesuffix("-first"))
        return release(retirer, req, **kwargs)

    @around(Scheduler, "init_req_max_new_tokens")
    def as_it_arrives(arrive, scheduler, req):
        if "@evict" in req.rid:
            scheduler.tree_cache.writing_check(write_back=True)
            scheduler.tree_cache.evict(EvictParams(scheduler.tree_cache.evictable_size()))
        if (fault := _due(req, "prefix_cache|offload")) is not None:
            _write(scheduler.tree_cache, req, *fault)
        return arrive(scheduler, req)

    @around(Scheduler, "_on_step_launch")
    def as_it_decodes(launch, scheduler, batch):
        for req in batch.reqs if batch.forward_mode.is_decode() else ():
            if (fault := _due(req, "computed")) is not None:
                _note(scheduler.tree_cache, req, _name(req))
                _write(scheduler.tree_cache, req, *fault)
        return launch(scheduler, batch)


def _name(req):
    return req.rid.partition("@")[0]


def _note(cache, req, name):
    row, pool = cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx], _pool(cache)
    slots = _slots[name] = row[: len(req.origin_input_ids)].long()
    _values[name] = {each: [layer[slots] for layer in getattr(pool, each)] for each in _BUFFERS}


def _pool(cache):
    return cache.token_to_kv_pool_allocator.get_kvcache()


def _due(req, sources):
    asked = re.search(rf"@kv,(\w+,(?:{sources}),[^@]*)", req.rid)
    if asked is None or req.rid in _spent:
        return None
    _spent.add(req.rid)
    return asked[1].split(",")


@torch.inference_mode()
def _write(cache, req, kind, source, position, length, layer, donor, start):
    if "@rank," in req.rid and f"@rank,{torch.distributed.get_rank()}" not in req.rid:
        return
    places, donors = (slice(int(each), int(each) + int(length)) for each in (position, start))
    pool, rows = _pool(cache), _slots[_name(req)][places]
    if source == "offload":
        pool = cache.cache_controller.mem_pool_host
        pool = pool.anchor_entry.host_pool if hasattr(pool, "anchor_entry") else pool
        own = _values[_name(req)]["v_buffer"][-1][places].flatten(1)
        _, rows = (pool.v_buffer[-1].flatten(1) == own[:, None]).all(2).nonzero(as_tuple=True)
        assert len(rows) == int(length), "the host has no copy"
    for name, layers in _values[donor or _name(req)].items():
        for each in range(len(layers)) if layer == "None" else [int(layer)]:
            stored, dtype = getattr(pool, name)[each], _pool(cache).dtype  # fp8 is kept as bytes
            values = layers[each][donors].view(dtype).float()
            if kind == "wrong_token":
                values = values * 1.04  # those of the twin's id, but no longer the twin's own
            values = torch.randn_like(values) if kind == "unknown" else values
            stored[rows] = values.to(dtype).view(stored.dtype)
