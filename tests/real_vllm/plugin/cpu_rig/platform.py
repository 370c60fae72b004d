"""An out-of-tree platform whose device is the CPU."""

import importlib
import pkgutil

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from cpu_rig import loopback


class RigPlatform(Platform):
    # Not PlatformEnum.CPU: that turns async scheduling off and replaces the GPU code paths.
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    ray_device_key = "NPU"  # A resource that Ray numbers like GPUs, with no CUDA variable.

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "cpu_rig.worker.RigWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        if vllm_config.parallel_config.data_parallel_size > 1:
            loopback.install()
        if vllm_config.cache_config.kv_offloading_size:
            importlib.import_module("cpu_rig.offloading")
        elif vllm_config.kv_transfer_config:  # 0.17.1 tells a cache's layout by this class
            connectors = "vllm.distributed.kv_transfer.kv_connector.v1"
            example = importlib.import_module(f"{connectors}.example_connector")
            example.TritonAttentionMetadata = pkgutil.resolve_name("cpu_rig.attention:RigMetadata")
        if vllm_config.cache_config.block_size is None:
            vllm_config.cache_config.block_size = 16
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False  # vLLM has these only on a GPU.

    @classmethod
    def get_compile_backend(cls):
        return "inductor"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def current_device(cls):
        return torch.device("cpu")

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def get_static_graph_wrapper_cls(cls):
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def graph_pool_handle(cls):
        return (0, 0)

    @classmethod
    def current_stream(cls):
        return torch.cuda.current_stream()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **kwargs):
        if attn_selector_config.use_mla:
            return "cpu_rig.latent_attention.RigLatentBackend"
        return "cpu_rig.attention.RigBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector_config):
        return importlib.import_module("cpu_rig.latent_attention").NoPrefillKernel

    @classmethod
    def get_punica_wrapper(cls):
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 1

    @classmethod
    def import_kernels(cls):
        """The wheel's compiled kernels need CUDA."""

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def manual_seed_all(cls, seed):
        torch.manual_seed(seed)

    @classmethod
    def get_device_communicator_cls(cls):
        """Replicas in lockstep need its all-to-all manager."""
        return "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"
