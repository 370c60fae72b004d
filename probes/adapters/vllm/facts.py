"""Records how vLLM is set up, once its scheduler has started."""

from tokensan.probes import Call, Probe
from tokensan.tracer.write.server_facts import ServerFacts, record_server


def _record(call: Call) -> None:
    config = call["self"].vllm_config
    model, parallel = config.model_config, config.parallel_config
    compilation, kv_dtype = config.compilation_config, config.cache_config.cache_dtype
    has_graphs = getattr(compilation.cudagraph_mode, "name", "NONE") != "NONE"
    facts = ServerFacts(
        engine="vllm",
        checkpoint=model.model_weights or model.model,  # the latter is a copy of a remote one
        dtype=str(model.dtype),
        kv_dtype=str(model.dtype if kv_dtype == "auto" else kv_dtype),
        eager=bool(model.enforce_eager or not (compilation.mode or has_graphs)),
        async_scheduling=bool(config.scheduler_config.async_scheduling),
        quantization=model.quantization,
        tensor_parallel=parallel.tensor_parallel_size,
        pipeline_parallel=parallel.pipeline_parallel_size,
        data_parallel=parallel.data_parallel_size,
        expert_parallel=parallel.enable_expert_parallel,
    )
    if speculation := config.speculative_config:
        draft = speculation.draft_model_config  # the target's, for a method that has no model
        facts = facts._replace(
            drafter=speculation.method,
            draft_checkpoint=None if draft is None or draft is model else draft.model,
            draft_tokens=speculation.num_speculative_tokens,
        )
    record_server(facts)


PROBE = Probe("server facts", "vllm.v1.core.sched.scheduler", "Scheduler.__init__", after=_record)
