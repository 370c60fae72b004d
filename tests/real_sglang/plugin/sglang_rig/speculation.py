"""Lets EAGLE, a standalone drafter and n-gram run, with chains of drafts and overlap scheduling."""

import copy
import dataclasses
import sys
from types import SimpleNamespace

import torch

from sglang_rig.absent_packages import empty_module


def install():
    sys.modules["sgl_kernel.speculative"] = empty_module("sgl_kernel.speculative")
    from sglang.srt.arg_groups import speculative_hook

    speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None
    _attend_causally()
    _use_triton_kernels()


def _attend_causally():
    """That is exact for a chain. `torch_native` only needs lengths, which these batches lack."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    def measuring(attend):
        def forward(self, q, k, v, layer, batch, *args, **kwargs):
            mode = batch.forward_mode
            if mode.is_decode() or mode.is_target_verify() or mode.is_draft_extend_v2():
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
