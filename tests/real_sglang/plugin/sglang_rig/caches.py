"""Lets the hierarchical cache and the pool of a sliding window run on CPU tensors."""

import inspect

import torch

from sglang_rig.faults import around


def install():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend
    from sglang.srt.mem_cache.pool_host import common, mha

    common._cuda_host_register = lambda *args: None
    mha.MHATokenToKVPoolHost.pin_memory = property(lambda pool: False, lambda pool, value: None)
    mha.transfer_kv_direct = _copy_rows
    torch.cpu.Stream.synchronize = lambda stream: None
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        _read_the_windows_pool(Backend, name)


def _copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def _read_the_windows_pool(backend, name):
    """The backend writes a window's KV to the window's slots, but reads it from the full ones."""
    signature = inspect.signature(getattr(backend, name))

    @around(backend, name)
    def attend(run, self, *args, **kwargs):
        if not (self.use_sliding_window_kv_pool and kwargs["sliding_window_size"]):
            return run(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments
        table = self.token_to_kv_pool.full_to_swa_index_mapping[given["req_to_token"]]
        starts = given.get("extend_prefix_lens", given["seq_lens"] - 1)
        for row, start in zip(given["req_pool_indices"], starts.tolist(), strict=True):
            table[row, : max(start - kwargs["sliding_window_size"], 0)] = 0  # a kernel skips them
        return run(**given | {"req_to_token": table})
