"""Runs in a rig: overwrites a part of a running request's KV cache."""

import torch
from vllm import SamplingParams

from tests.real_vllm.inside.nan import _caches
from tests.real_vllm.inside.offline import STEP_LIMIT, _core, _drain, _samples

BLOCK = 16


def run_corrupted(llm, name, prompts, fault, rank=None):
    """Runs two prompts, and plants `fault` in the first one's prompt once that is computed."""
    engine, core, (kind, position, length, layer) = llm.llm_engine, _core(llm), fault
    names, results = [name, f"{name}-other"], {}
    for each, prompt, max_tokens in zip(names, prompts, (4, 8), strict=True):
        extras = {"fault": "prompt", "fault_value": 7, "fault_at": position}
        params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=1)
        params.extra_args = extras if kind == "wrong_token" and each == name else None
        engine.add_request(each, {"prompt_token_ids": prompt}, params)
    engine.step()
    manager = core.scheduler.kv_cache_manager
    own, other = (manager.get_block_ids(each.request_id)[0] for each in core.scheduler.running)

    def slots(blocks, start):
        return [(blocks[each // BLOCK], each % BLOCK) for each in range(start, start + length)]

    sources = {
        "foreign": slots(other, position),
        "shifted": slots(own, (position + BLOCK) % (3 * BLOCK)),
        "unknown": None,
    }
    if kind in sources:
        core.model_executor.collective_rpc(
            _write, args=(slots(own, position), sources[kind], layer, rank)
        )
    for _ in range(STEP_LIMIT):
        results |= {each.request_id: _samples(each)[0] for each in engine.step()}
    _drain(llm)
    return [results[each] for each in names]


def _write(worker, slots, sources, layer, rank):
    caches = _caches(worker.model_runner.get_model()) if rank in (None, worker.rank) else []
    with torch.inference_mode():
        for cache in caches if layer is None else caches[layer : layer + 1]:
            for number, (block, offset) in enumerate(slots):
                if sources:
                    cache[block, :, offset] = cache[sources[number][0], :, sources[number][1]]
                else:
                    cache[block, :, offset] = torch.randn_like(cache[block, :, offset])
