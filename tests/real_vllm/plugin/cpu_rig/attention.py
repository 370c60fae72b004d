"""Paged attention in plain PyTorch, one request at a time."""

import os
import sys
from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention import backend

from cpu_rig import graphs


@dataclass
class RigMetadata:
    """The runner's own buffers, so that a replayed graph sees each step's values."""

    query_starts: torch.Tensor
    lengths: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    causal: bool
    num_decode_tokens = 0  # MLA's layer reads it, for context parallelism


class RigBuilder(backend.AttentionMetadataBuilder):
    _cudagraph_support = backend.AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        batch = common_attn_metadata
        return RigMetadata(
            batch.query_start_loc[: batch.num_reqs + 1],
            batch.seq_lens[: batch.num_reqs],
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.causal,
        )


class RigAttention(backend.AttentionImpl):
    def __init__(
        self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window,
        kv_cache_dtype, logits_soft_cap=None, attn_type="decoder", *args, **kwargs,
    ):  # fmt: skip
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.window = sliding_window or sys.maxsize
        self.kv_cache_dtype = kv_cache_dtype
        self.is_encoder = attn_type == "encoder_only"

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **kwargs):
        output.zero_()
        if attn_metadata is not None and self.is_encoder:
            self._attend_within(query, key, value, attn_metadata, output)
        elif attn_metadata is not None:
            self._attend_to_cache(layer, query, key, value, kv_cache, attn_metadata, output)
        return output

    @graphs.kernel
    def do_kv_cache_update(self, layer, key, value, kv_cache, slots):
        block_size = kv_cache.shape[2]
        (stored,) = torch.where(slots >= 0)
        pairs = torch.cat([key[stored], value[stored]], dim=-1)
        if self.kv_cache_dtype == "fp8_e5m2":
            pairs = pairs.to(torch.float8_e5m2).view(kv_cache.dtype)
        kv_cache[slots[stored] // block_size, :, slots[stored] % block_size] = pairs

    @graphs.kernel
    def _attend_within(self, query, key, value, batch, output):
        starts = batch.query_starts.tolist()
        for span in map(slice, starts, starts[1:]):
            by_head = (each[span].transpose(0, 1) for each in (query, key, value))
            attended = scaled_dot_product_attention(*by_head, scale=self.scale)
            output[span] = attended.transpose(0, 1).reshape(output[span].shape)

    @graphs.kernel
    def _attend_to_cache(self, layer, query, key, value, kv_cache, batch, output):
        starts, block_size = batch.query_starts.tolist(), kv_cache.shape[2]
        self.do_kv_cache_update(layer, key, value, kv_cache, batch.slot_mapping[: starts[-1]])
        for row, length in enumerate(batch.lengths.tolist()):
            start, end = starts[row], starts[row + 1]
            if start == end or length == 0:
                continue
            first_query = length - (end - start)
            first_block = max(first_query - self.window + 1, 0) // block_size
            blocks = batch.block_table[row, first_block : -(-length // block_size)]
            pages = kv_cache[blocks].transpose(0, 1).flatten(1, 2)
            if self.kv_cache_dtype == "fp8_e5m2":
                pages = pages.view(torch.float8_e5m2).to(query.dtype)
            positions = torch.arange(first_block * block_size, length)
            keys, values = pages[:, : len(positions)].chunk(2, dim=-1)
            distance = torch.arange(first_query, length)[:, None] - positions
            visible = (distance >= 0) & (distance < self.window)
            attended = scaled_dot_product_attention(
                query[start:end].transpose(0, 1),
                keys,
                values,
                attn_mask=visible if batch.causal else None,
                scale=self.scale,
                enable_gqa=True,
            )
            if os.environ.get("CPU_RIG_WHOLE_PAGES"):  # as FlashAttention 3 masks unused slots
                attended += (0 * pages[:, len(positions) :]).sum()
            output[start:end] = attended.transpose(0, 1).reshape(output[start:end].shape)


class RigBackend(backend.AttentionBackend):
    """The cache is [blocks, KV heads, block size, 2 x head size], keys before values."""

    accept_output_buffer = True
    supported_dtypes = (torch.float32, torch.bfloat16, torch.float16)
    supported_kv_cache_dtypes = ("auto", "fp8_e5m2")

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return RigAttention

    @staticmethod
    def get_builder_cls():
        return RigBuilder

    @classmethod
    def supports_attn_type(cls, attn_type):
        return attn_type in ("decoder", "encoder_only")

    @classmethod
    def supports_sliding_window(cls):
        return True

    @classmethod
    def supports_non_causal(cls):
        return True

    # Older versions ask for a shape, newer ones for a named layout.
    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, cache_dtype_str=None):
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)

    @classmethod
    def supported_kv_cache_layouts(cls):
        from vllm.v1.kv_cache_layout import KVCacheLayout

        return (KVCacheLayout.LBHNC,)
