"""vLLM's GPU worker with the stock model runner, on the CPU."""

import contextlib
import importlib
import os
from pathlib import Path
from unittest import mock

import torch

from cpu_rig import cuda_stand_ins, idling, interpreter

# Before the runners are imported: they bind some of the replaced names.
cuda_stand_ins.install()
idling.install()
interpreter.install()

from vllm.platforms import current_platform  # noqa: E402
from vllm.utils.torch_utils import set_random_seed  # noqa: E402
from vllm.v1.worker import gpu_worker, worker_base  # noqa: E402

from cpu_rig import compiler, cuda_kernels, faults, graphs, sleeping  # noqa: E402

KV_CACHE_BYTES = 64 << 20


class RigWorker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        # Slow under the interpreter, so only where compilation and capture need it, or on request.
        self.warms_up = "CPU_RIG_WARM_UP" in os.environ or not self.model_config.enforce_eager
        cuda_kernels.install()
        if hasattr(self.model_config.hf_text_config, "moe_intermediate_size"):
            importlib.import_module("cpu_rig.experts").install()
        self._sleep_mode_backend = sleeping.Sleeping(self)
        if not self.model_config.enforce_eager:
            compiler.install()
            graphs.install()
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self._rendezvous(), self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        if hasattr(self, "_init_workspace_and_model_runner"):
            self._init_workspace_and_model_runner()
            return
        gpu_worker.init_workspace_manager(self.device, 1)
        if self.use_v2_model_runner:
            from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        else:
            from vllm.v1.worker.gpu_model_runner import GPUModelRunner
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def _rendezvous(self):
        """A file, since PyTorch's TCP store listens on every interface."""
        folder = Path(os.environ["CPU_RIG_SCRATCH"])
        parallel = self.parallel_config
        server = self.vllm_config.instance_id if parallel.nnodes == 1 else "of-all-hosts"
        if parallel.distributed_executor_backend == "external_launcher":
            server = "of-all-ranks"
        return (folder / f"rendezvous-{server}-{parallel.data_parallel_index}").as_uri()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def _scoped_allocator_max_split(self, max_split_size_mb):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        if self.warms_up:
            self.model_runner.profile_run()
        return int(os.environ.get("CPU_RIG_KV_CACHE_BYTES", KV_CACHE_BYTES))

    def initialize_from_config(self, kv_cache_config):
        # A draft model's layers repeat the target's indices, which only known platforms may do.
        with mock.patch.object(type(current_platform), "is_cpu", return_value=True):
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self):
        self.planter = faults.planter_for(self.model_runner, self.rank)
        if self.warms_up:
            with mock.patch.object(gpu_worker, "kernel_warmup"):  # It tunes CUDA kernels.
                return super().compile_or_warm_up_model()
        times = getattr(worker_base, "CompilationTimes", None)
        return times(0.0, 0.0) if times else 0.0

    def execute_model(self, scheduler_output):
        self.planter.before_forward(scheduler_output)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output):
        with self.planter.sampling():
            return super().sample_tokens(grammar_output)
