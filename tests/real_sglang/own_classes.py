"""Runs in the rig: tries the adapter on SGLang's own classes that no CPU server uses."""

import importlib
import math
import sys
from array import array
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import torch

PAGE, PAGES = 4, 6
_FLEXKV = "sglang.srt.mem_cache.storage.flexkv"


def pools():
    """Yields pools with the number of ranks that share out each row's slots."""
    from sglang.srt.mem_cache import memory_pool

    common = {"size": PAGE * PAGES, "page_size": PAGE, "dtype": torch.float32, "device": "cpu"}
    common["enable_memory_saver"] = False
    heads = {"head_num": 1, "head_dim": 8}
    for ranks in (1, 2):
        yield memory_pool.MHATokenToKVPool(**common, **heads, layer_num=2), ranks
        latent = {"kv_lora_rank": 8, "qk_rope_head_dim": 4}
        yield memory_pool.MLATokenToKVPool(**common, **latent, layer_num=2), ranks
    recurrent = {"full_attention_layer_ids": [1], "mamba_pool": None}
    yield memory_pool.HybridLinearKVPool(**common, **heads, **recurrent), 1


def zeroes_free_pages_and_no_others():
    from sglang.srt.layers.dcp.layout import maybe_dcp_kernel_indices
    from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator

    from tokensan.probes.adapters.sglang import kv

    for pool, ranks in pools():
        page = PAGE * ranks
        allocator = PagedTokenToKVPoolAllocator(page * PAGES, page, pool.dtype, "cpu", pool, False)
        runner = SimpleNamespace(token_to_kv_pool=pool, token_to_kv_pool_allocator=allocator)
        freed, held = allocator.alloc(page), allocator.alloc(2 * page)
        allocator.free(freed)
        attention = getattr(pool, "full_kv_pool", pool)
        buffers = getattr(attention, "kv_buffer", None) or attention.k_buffer + attention.v_buffer
        for buffer in buffers:
            buffer.fill_(math.nan)

        kv.zero_free_pages(runner)
        rows = maybe_dcp_kernel_indices(held, ranks, 0).tolist()
        for buffer in buffers:
            assert buffer.isnan().flatten(1).any(1).nonzero().flatten().tolist() == rows
        assert kv.broken_slots(runner, torch.cat([freed, held])).tolist() == held.tolist()
        assert kv.unknown_pools(runner) == []

        # A request has used its second page up to the end of the first row.
        used = page + ranks
        runner.device, runner.req_to_token_pool = "cpu", SimpleNamespace(req_to_token=held[None])
        row = Mock(req_pool_idx=0, kv_committed_len=used, kv_allocated_len=used)
        req = Mock(kv=row, beam_group=None, extend_end=None)
        kv.zero_broken_slots(runner, kv.unused_slots(runner, req))
        assert kv.broken_slots(runner, held).tolist() == held[:used].tolist()


def verifies_outside_a_graph_unless_it_only_traces():
    from sglang.srt.speculative.eagle_post_verify_graphs import EaglePostVerifyGraphs

    from tokensan.probes import Session, Stamp
    from tokensan.probes.adapters.sglang.adapter import ADAPTER

    ADAPTER.attach()
    graphs, session = (
        object.__new__(EaglePostVerifyGraphs),
        Session("cpu", max_requests=1, vocab_size=8),
    )
    graphs._graphs = Mock(run=lambda **_: "replayed")
    graphs._verify_state_slots = Mock()
    facts = Mock(edits_logits=False, seeded=False, need_min_p=False)
    batch = MagicMock(hisparse_coordinator=None, sampling_info=Mock(facts=facts))
    batch.forward_mode.is_idle.return_value = False
    given = {"verify_input": MagicMock(topk=1, draft_probs=None), "logits_output": MagicMock()}
    for policy, expected in (("trace", "replayed"), ("drop", None)):
        with session.step(["a"], stamp=Stamp(1, policy)):
            assert graphs.run(batch=batch, can_run_cuda_graph=True, **given) == expected


def asks_flexkv_only_for_prefixes_that_are_trusted():
    """FlexKV itself is not installed. Its stand-in has every prefix, whatever the `extra_key`."""
    sys.modules[f"{_FLEXKV}.flexkv_connector"] = Mock()
    module = importlib.import_module(f"{_FLEXKV}.flexkv_radix_cache")
    from tokensan.probes.adapters.sglang.quarantine import Quarantine

    quarantine = Quarantine(Mock(), lambda value: [value])

    def loads(cache, tokens):
        req = Mock(origin_input_ids=array("q", tokens), output_ids=array("q"), extra_key=None)
        quarantine.rekey(req)
        key = module.RadixKey(req.origin_input_ids, req.extra_key)
        cache.flexkv_connector = Mock(lookup_kv=Mock(return_value=(0, 0)))
        cache.match_prefix(module.MatchPrefixParams(key=key, req=req))
        return cache.flexkv_connector.lookup_kv.called

    for number, mode in enumerate(module.FlexKVMode):
        cache, tokens = module.RadixCache.create_simulated(), [number, 5, 6]
        cache.__class__, cache._mode = module.FlexKVRadixCache, mode
        assert loads(cache, tokens)
        quarantine.distrust(Mock(origin_input_ids=array("q", tokens), output_ids=array("q")), 1, [])
        assert (loads(cache, tokens), loads(cache, [number, 7, 6])) == (False, True)


def main():
    from sglang.srt.plugins import load_plugins

    load_plugins()
    zeroes_free_pages_and_no_others()
    verifies_outside_a_graph_unless_it_only_traces()
    asks_flexkv_only_for_prefixes_that_are_trusted()


if __name__ == "__main__":
    main()
