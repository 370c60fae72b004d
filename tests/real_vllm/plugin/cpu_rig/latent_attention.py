"""Multi-head latent attention in plain PyTorch, below vLLM's own MLA layer."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention import backend

from cpu_rig.attention import RigBackend


class RigLatentAttention(backend.MLAAttentionImpl):
    def __init__(self, scale, kv_b_proj, **others):
        self.scale, self.kv_b_proj = scale, kv_b_proj

    def forward_mqa(self, *args):
        raise NotImplementedError("`attend` takes the place of the layer's `forward_impl`")

    def do_kv_cache_update(self, latent, rotated_key, kv_cache, slots, *args):
        (stored,) = torch.where(slots >= 0)
        entries = torch.cat([latent[stored], rotated_key[stored, 0]], dim=-1)
        size = kv_cache.shape[-2]
        _pages(kv_cache)[slots[stored] // size, slots[stored] % size] = entries


def attend(layer, query, latent, rotated_key, kv_cache, batch, output, **others):
    output.zero_()
    starts = [] if batch is None else batch.query_starts.tolist()
    for row, (start, end) in enumerate(itertools.pairwise(starts)):
        length = int(batch.lengths[row])
        blocks = batch.block_table[row, : -(-length // kv_cache.shape[-2])]
        entries = _pages(kv_cache)[blocks].flatten(0, 1)[:length]
        latents, rotated = entries.split([layer.kv_lora_rank, layer.qk_rope_head_dim], dim=-1)
        by_head = layer.impl.kv_b_proj(latents)[0].view(length, layer.num_heads, -1)
        keys, values = by_head.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=-1)
        keys = torch.cat([keys, rotated[:, None].expand(-1, layer.num_heads, -1)], dim=-1)
        visible = torch.arange(length - (end - start), length)[:, None] >= torch.arange(length)
        heads_first = (each.transpose(0, 1) for each in (query[start:end], keys, values))
        attended = scaled_dot_product_attention(*heads_first, visible, scale=layer.impl.scale)
        output[start:end] = attended.transpose(0, 1).flatten(1)
    return output


def _pages(kv_cache):
    return kv_cache.squeeze(1) if kv_cache.dim() == 4 else kv_cache


class RigLatentBackend(RigBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls():
        return RigLatentAttention

    @classmethod
    def is_mla(cls):
        return True


class NoPrefillKernel:
    def __init__(self, **sizes):
        pass

    @staticmethod
    def get_name():
        return "CUSTOM"


MLAAttention.forward_impl = attend
