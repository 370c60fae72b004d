"""A platform for which SGLang takes its generic branches, and not those of its own CPU backend."""

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities, SRTPlatform


class Platform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def get_default_attention_backend(self):
        return "torch_native"

    def get_compile_backend(self, mode=None):
        return "eager"

    def supports_speculative_algorithm(self, algorithm):
        return True

    def get_speculative_cache_locs_fn(self):
        return _slots_between


def _slots_between(req_pool_indices, req_to_token, start_offset, end_offset, **_):
    columns = torch.arange(req_to_token.shape[1])
    wanted = (start_offset[:, None] <= columns) & (columns < end_offset[:, None])
    return req_to_token[req_pool_indices][wanted].long()
