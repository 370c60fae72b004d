"""Lets vLLM's native KV offloading and its checksums run, with `memmove` as the copy engine."""

import ctypes

import numpy as np
from vllm.distributed.kv_transfer.kv_checksum import checksum
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

from cpu_rig.cuda_stand_ins import do_nothing

_copies = []  # destination, source and size


def host_address(address):
    """Where the bytes at this address on the device were last stored."""
    return next(to + address - at for to, at, size in _copies[::-1] if at <= address < at + size)


class Stream(CopyStream):
    wait_for_compute = make_compute_wait = wait_for = abort = do_nothing
    synchronize = elapsed_seconds = do_nothing

    def submit(self, batch, num_ops):
        for each in range(num_ops):
            copy = batch.dst_ptrs[each], batch.src_ptrs[each], batch.sizes[each]
            _copies.append(tuple(map(int, copy)))
            ctypes.memmove(*_copies[-1])

    def done(self):
        return True


class Engine(CopyEngine):
    def __init__(self, device_to_cpu):
        self.device_to_cpu = device_to_cpu

    def new_stream(self):
        return Stream()

    def new_batch(self, num_ops):
        return CopyBatch(*np.zeros((3, num_ops), np.uint64))


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu, **_):
        return Engine(device_to_cpu)


DeviceRuntimeFactory.register(PlatformEnum.OOT, __name__, "Runtime")
checksum.kv_checksum_platform_supported = lambda: True
