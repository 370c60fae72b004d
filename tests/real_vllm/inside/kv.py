"""Runs in a rig: overwrites a part of a request's KV, as it runs or where it is cached."""

import ctypes

import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from tests.differential.mismatches import BLOCK, NO_COPY, OTHER_ID, Corruption
from tests.real_vllm.inside.nan import _caches
from tests.real_vllm.inside.offline import STEP_LIMIT, _core, _drain, _samples


def run_corrupted(llm, name, prompts, fault, source="computed", rank=None, streams=True, **params):
    """Plants `fault` in the KV of the first prompt, and gives the samples of both.

    The second is the donor of foreign values. A wrong token's values come from a twin.
    """
    fault, (own, other), results = Corruption(*fault), prompts, {}
    donor, start = fault.donor(own, other)
    params["output_kind"] = RequestOutputKind["CUMULATIVE" if streams else "FINAL_ONLY"]
    has_bad_input = fault.kind == "wrong_token" and source == "computed" and rank is None
    if has_bad_input:
        params["extra_args"] = {"fault": "prompt", "fault_value": OTHER_ID, "fault_once": 1}
        params["extra_args"]["fault_at"] = fault.position
    elif fault.kind == "wrong_token":
        twin = _begin(llm, f"{name}-twin", donor, cache_salt=name)
        _finish(llm, results)
    if source == "computed":
        blocks = _begin(llm, name, own, **params)
    else:
        blocks = _begin(llm, f"{name}-first", own)
        _finish(llm, results)
    others = _begin(llm, f"{name}-other", other, max_tokens=8)
    if source != "computed":
        _finish(llm, results)
    if not has_bad_input:
        donors = twin if fault.kind == "wrong_token" else blocks if donor is own else others
        places = _slots(blocks, fault.position, fault), _slots(donors, start, fault)
        arguments = tuple(fault), *places, source, rank
        _core(llm).model_executor.collective_rpc(_write, args=arguments)
    if source == "offload":
        assert llm.reset_prefix_cache()
    if source != "computed":
        _begin(llm, name, own, **params)
    _finish(llm, results)
    return [results[name], results[f"{name}-other"]]


def hinder_later_audits(llm, by):
    """Lets one more audit run. Later ones meet a "flush", or are refused for their "input"."""
    from tokensan.probes.adapters.vllm.recomputing import hidden_requests

    engine, scheduler, seen = llm.llm_engine, _core(llm).scheduler, set()
    step = engine.step

    def step_and_hinder():
        outputs = step()
        seen.update(each for each in scheduler.requests if each.startswith("tokensan"))
        if by == "flush" and len(seen) > 1:
            llm.reset_prefix_cache()
        if by == "input" and seen:
            hidden_requests.obstacle = lambda *_: "its image is no longer at hand"
        return outputs

    engine.step = step_and_hinder


def _begin(llm, name, prompt, cache_salt=None, max_tokens=6, **params):
    """Adds a request, and gives its blocks once its prompt is on its way through the model."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=1, **params)
    prompt = {"prompt_token_ids": prompt} | ({"cache_salt": cache_salt} if cache_salt else {})
    request_id = llm.llm_engine.add_request(name, prompt, params)
    assert not any(each.finished for each in llm.llm_engine.step())
    return _core(llm).scheduler.kv_cache_manager.get_block_ids(request_id)[0]


def _finish(llm, results):
    for _ in range(STEP_LIMIT):
        if llm.llm_engine.has_unfinished_requests():
            results |= {each.request_id: _samples(each)[0] for each in llm.llm_engine.step()}
    _drain(llm)


def _slots(blocks, start, fault):
    return [(blocks[each // BLOCK], each % BLOCK) for each in range(start, start + fault.length)]


@torch.inference_mode()
def _write(worker, fault, slots, donors, source, rank):
    fault, caches = Corruption(*fault), _caches(worker.model_runner.get_model())
    if rank not in (None, worker.rank):
        return
    is_fp8 = worker.cache_config.cache_dtype == "fp8_e5m2"
    scale = NO_COPY if fault.kind == "wrong_token" else 1
    for cache in caches if fault.layer is None else [caches[fault.layer]]:
        cache = cache.view(torch.float8_e5m2) if is_fp8 else cache
        page = cache[slots[0][0]]
        sound = page.clone()
        for (_, offset), (block, place) in zip(slots, donors, strict=True):
            values = cache[block, :, place].float() * scale
            page[:, offset] = torch.randn_like(values) if fault.kind == "unknown" else values
        if source == "offload":
            from cpu_rig.offloading import host_address

            ctypes.memmove(host_address(page.data_ptr()), page.data_ptr(), page.nbytes)
            page.copy_(sound)
