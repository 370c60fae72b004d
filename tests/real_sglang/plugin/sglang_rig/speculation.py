"""Lets EAGLE, a standalone drafter and n-gram run, with trees of drafts and overlap scheduling."""

import copy
import dataclasses
import sys
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention

from sglang_rig.absent_packages import empty_module


def install():
    sys.modules["sgl_kernel.speculative"] = empty_module("sgl_kernel.speculative")
    from sglang.srt.arg_groups import speculative_hook

    speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None
    _attend_to_drafts()
    _use_triton_kernels()


def _attend_to_drafts():
    """The verifier's attention is exact. A drafter's is causal, which is exact only for a chain."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    def measuring(attend):
        def forward(self, q, k, v, layer, batch, *args, **kwargs):
            mode = batch.forward_mode
            if mode.is_target_verify():
                return _attend_over_trees(self, q, k, v, layer, batch)
            if mode.is_decode() or mode.is_draft_extend_v2():  # These batches lack their lengths.
                batch = copy.copy(batch)
                by_request = batch.positions.view(len(batch.req_pool_indices), -1)
                batch.extend_prefix_lens = by_request[:, 0]
                batch.extend_seq_lens = torch.full_like(by_request[:, 0], by_request.shape[1])
                batch.seq_lens = batch.extend_prefix_lens + batch.extend_seq_lens
            return attend(self, q, k, v, layer, batch, *args, **kwargs)

        return forward

    def one_for_each_step(factory):
        steps = range(factory.speculative_num_steps)
        backends = [Backend(factory.draft_model_runner) for _ in steps]
        return SimpleNamespace(attn_backends=backends, init_forward_metadata=lambda batch: None)

    Backend.forward_extend = measuring(Backend.forward_extend)
    Backend.forward_decode = measuring(Backend.forward_decode)
    DraftBackendFactory.create_decode_backend = one_for_each_step
    DraftBackendFactory.create_draft_extend_backend = lambda factory: None


def _attend_over_trees(backend, q, k, v, layer, batch):
    pool, tree = backend.token_to_kv_pool, batch.spec_info
    keys, values = pool.get_kv_buffer(layer.layer_id)
    keys[batch.out_cache_loc], values[batch.out_cache_loc] = k, v
    count, outputs = len(batch.req_pool_indices), []
    queries = q.view(count, -1, layer.tp_q_head_num, layer.qk_head_dim)
    for row, own_slots in enumerate(batch.out_cache_loc.view(count, -1)):
        prefix = int(batch.positions.view(count, -1)[row, 0])
        table = backend.req_to_token_pool.req_to_token[batch.req_pool_indices[row]]
        slots = torch.cat([table[:prefix].long(), own_slots])
        sees = torch.eye(len(own_slots), dtype=torch.bool)
        for parent, child in enumerate(tree.retrieve_next_token[row].tolist()):
            while child != -1:
                sees[child] |= sees[parent]
                child = int(tree.retrieve_next_sibling[row, child])
        heads = (each.transpose(0, 1) for each in (queries[row], keys[slots], values[slots]))
        mask = torch.nn.functional.pad(sees, (prefix, 0), value=True)
        output = scaled_dot_product_attention(*heads, mask, scale=layer.scaling, enable_gqa=True)
        outputs.append(output.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _use_triton_kernels():
    """The wheel has Triton twins of its CUDA kernels, for other accelerators."""
    from sglang.kernels.ops.speculative import reconstruct_tree, spec_tree, target_only_sampling
    from sglang.srt.speculative import eagle_utils
    from triton.runtime.interpreter import InterpreterBuilder

    spec_tree._is_xpu = reconstruct_tree._is_xpu = True
    sample = target_only_sampling.tree_speculative_sampling_target_only_triton
    eagle_utils.tree_speculative_sampling_target_only = sample
    eagle_utils.top_k_renorm_prob = _top_k
    eagle_utils.top_p_renorm_prob = _top_p
    load = InterpreterBuilder.create_masked_load

    def load_with_any_mask(self, pointers, mask, *args):
        return load(self, pointers, dataclasses.replace(mask, data=mask.data != 0), *args)

    InterpreterBuilder.create_masked_load = load_with_any_mask


def _top_k(probs, k):
    ranks = probs.argsort(descending=True, stable=True).argsort()
    return torch.nn.functional.normalize(probs * (ranks < k[:, None]), p=1)


def _top_p(probs, p):
    ranked, order = probs.sort(descending=True)
    mass_before = (ranked.cumsum(1) - ranked).gather(1, order.argsort())
    return torch.nn.functional.normalize(probs * (mass_before < p[:, None]), p=1)
