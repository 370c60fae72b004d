"""With CPU_RIG_WHOLE_PAGES=1, attention multiplies the unused slots of a last page by zero.

FlashAttention 3 does so, which lets a NaN that an earlier request left there into the output.
"""

import os

import torch


def install():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend

    attend = Backend.forward_decode

    def forward_decode(self, q, k, v, layer, batch, *args, **kwargs):
        output = attend(self, q, k, v, layer, batch, *args, **kwargs)
        if os.environ.get("CPU_RIG_WHOLE_PAGES") == "1":
            pool = self.token_to_kv_pool
            pages = pool.get_value_buffer(layer.layer_id).unflatten(0, (-1, pool.page_size))
            has_window = self.use_sliding_window_kv_pool and (layer.sliding_window_size or 0) > 0
            slots = self.swa_out_cache_loc if has_window else batch.out_cache_loc
            last_pages = pages[slots // pool.page_size].to(output.dtype)
            output = output + torch.sum(last_pages.flatten(1) * 0, 1, keepdim=True)
        return output

    Backend.forward_decode = forward_decode
