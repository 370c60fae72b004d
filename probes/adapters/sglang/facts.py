"""Records how SGLang is set up, as its scheduler begins to serve."""

import sys

from tokensan.probes import Call, Probe
from tokensan.tracer.write.server_facts import ServerFacts, record_server

_SCHEDULER = "sglang.srt.managers.scheduler"


def _record(call: Call) -> None:
    scheduler, module = call["self"], sys.modules[_SCHEDULER]
    parallel, speculation = module.get_parallel(), module.get_spec()
    if parallel.tp_rank or parallel.pp_rank:  # each rank has a scheduler
        return
    runner = scheduler.tp_worker.model_runner
    graph_runners = (runner.prefill_cuda_graph_runner, runner.decode_cuda_graph_runner)
    facts = ServerFacts(
        engine="sglang",
        checkpoint=str(scheduler.server_args.model_path),
        dtype=str(scheduler.model_config.dtype),
        kv_dtype=str(runner.kv_cache_dtype),
        eager=all(each is None or each is runner.eager_runner for each in graph_runners),
        async_scheduling=module.get_schedule().launches_before_result,
        quantization=scheduler.model_config.quantization,
        tensor_parallel=parallel.tp_size,
        pipeline_parallel=parallel.pp_size,
        data_parallel=parallel.dp_size,
        expert_parallel=parallel.ep_size > 1,
    )
    if not scheduler.spec_algorithm.is_none():
        facts = facts._replace(
            drafter=str(speculation.speculative_algorithm),
            draft_checkpoint=speculation.speculative_draft_model_path,
            draft_tokens=speculation.speculative_num_draft_tokens,
        )
    record_server(facts)


PROBE = Probe("server facts", _SCHEDULER, "Scheduler.run_event_loop", before=_record)
