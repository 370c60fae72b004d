"""Which modules are watched, and the function that each is handed to once it is imported.

Every wrapped process reads this as it starts, so it imports nothing.
"""

_VLLM = "tokensan.probes.adapters.vllm"
_SGLANG = "tokensan.probes.adapters.sglang.adapter"
_HF = "tokensan.probes.adapters.transformers"

TARGETS = {
    "torch": "tokensan.probes.pytorch.adapter:ADAPTER",
    "torch._inductor.codecache": "tokensan.probes.pytorch.embeddings.compile_cache:keep_cache_tag",
    "tokensan.engine.hooks": "tokensan.probes.adapters.builtin.adapter:ADAPTER",
    "tokensan.engine.scheduling.scheduler": "tokensan.probes.adapters.builtin.monitoring:ADAPTER",
    "tokensan.engine.server.driver": "tokensan.probes.adapters.builtin.health:ADAPTER",
    "transformers.generation.utils": f"{_HF}.generate:ADAPTER",
    "transformers.generation.continuous_batching.continuous_api": f"{_HF}.batching.adapter:ADAPTER",
    "transformers.cli.serving.utils": f"{_HF}.batching.server:ADAPTER",
    "sglang.srt.layers.vocab_parallel_embedding": f"{_SGLANG}:attach_to_layers",
    "sglang.srt.managers.scheduler": f"{_SGLANG}:attach_to_scheduler",
    "sglang.srt.managers.tp_worker": "tokensan.probes.adapters.sglang.monitoring:ADAPTER",
    "vllm.envs": f"{_VLLM}.layers.compile_cache:attach_to",
    "vllm.compilation.backends": f"{_VLLM}.layers.compile_cache:attach_to",
    "vllm.model_executor.layers.vocab_parallel_embedding": f"{_VLLM}.layers.embedding:attach",
    "vllm.v1.core.sched.scheduler": f"{_VLLM}.adapter:attach",
    "vllm.v1.engine.output_processor": f"{_VLLM}.adapter:attach",
    "vllm.v1.worker.gpu_model_runner": f"{_VLLM}.adapter:attach",
    "vllm.v1.worker.gpu.model_runner": f"{_VLLM}.adapter:attach",
}
