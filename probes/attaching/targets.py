"""Which modules are watched, and the function that each is handed to once it is imported.

Read by every wrapped process as it starts, so it imports nothing.
"""

TARGETS: dict[str, str] = {}

TARGETS |= dict.fromkeys(
    (
        "vllm.v1.core.sched.scheduler",
        "vllm.v1.engine.output_processor",
        "vllm.v1.sample.rejection_sampler",
        "vllm.v1.sample.sampler",
        "vllm.v1.spec_decode.dflash",
        "vllm.v1.spec_decode.eagle",
        "vllm.v1.spec_decode.llm_base_proposer",
        "vllm.v1.worker.gpu_input_batch",
        "vllm.v1.worker.gpu_model_runner",
        "vllm.v1.worker.gpu_worker",
        "vllm.v1.worker.gpu.async_utils",
        "vllm.v1.worker.gpu.model_runner",
        "vllm.v1.worker.gpu.sample.logprob",
        "vllm.v1.worker.gpu.sample.penalties",
        "vllm.v1.worker.gpu.sample.sampler",
        "vllm.v1.worker.gpu.spec_decode.autoregressive.speculator",
        "vllm.v1.worker.gpu.spec_decode.dflash.speculator",
        "vllm.v1.worker.gpu.spec_decode.eagle.speculator",
        "vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator",
        "vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator",
        "vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator",
    ),
    "tokensan.probes.adapters.vllm.adapter:attach",
)

TARGETS["tokensan.engine.hooks"] = "tokensan.probes.adapters.builtin:attach"

TARGETS["torch"] = "tokensan.probes.pytorch.embedding:attach"
TARGETS["torch._inductor.codecache"] = "tokensan.probes.pytorch.compile_cache:keep_cache_tag"

TARGETS |= dict.fromkeys(
    (
        "vllm.lora.layers.vocab_parallel_embedding",
        "vllm.lora.layers.vocal_parallel_embedding",  # so spelled up to 0.24
        "vllm.model_executor.layers.vocab_parallel_embedding",
    ),
    "tokensan.probes.adapters.vllm.layers.embedding:attach",
)
TARGETS["vllm.model_executor.layers.fused_embed_norm"] = (
    "tokensan.probes.adapters.vllm.layers.direct_lookups:attach"
)
TARGETS |= dict.fromkeys(
    ("vllm.compilation.backends", "vllm.envs"),
    "tokensan.probes.adapters.vllm.layers.compile_cache:attach",
)
