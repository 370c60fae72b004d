"""Runs in a rig: what the scenarios do with an offline `LLM`. Plain data in, plain data out."""

import inspect
import sys

import torch
import vllm
from PIL import Image
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import BeamSearchParams, RequestOutputKind, StructuredOutputsParams

from tests.real_vllm.checkpoints import HIDDEN

# Far more than any scenario needs: a request that is still running then never ends.
STEP_LIMIT = 60

_bad_history = set()


def run(llm, requests, step_limit=STEP_LIMIT):
    """Steps the engine by hand, so that requests can join late, be aborted, or be seen to hang."""
    engine = llm.llm_engine
    # Compiled on a thread, a grammar would let its request join at a different step each time.
    _core(llm).structured_output_manager._use_async_grammar_compilation = False
    waiting, running, results = list(requests), {}, {}
    for step in range(step_limit):
        for request in [one for one in waiting if one.get("join_at", 0) <= step]:
            waiting.remove(request)
            name = request["request_id"]
            lora = request.get("lora") and LoRARequest(*request["lora"])
            params = (
                _pooling_params
                if engine.model_config.runner_type == "pooling"
                else _sampling_params
            )(request)
            engine.add_request(name, _prompt(request), params, lora_request=lora)
            running[name], results[name] = (
                request,
                [_sample(None) for _ in range(request.get("n", 1))],
            )
        for name in [name for name, one in running.items() if one.get("abort_at") == step]:
            engine.abort_request([name])
            for sample in results[name]:
                sample["finish_reason"] = sample["finish_reason"] or "abort"
            del running[name]
        for output in engine.step() if running else ():
            _merge(results[output.request_id], output, running[output.request_id].get("stream"))
            if output.finished:
                del running[output.request_id]
        if not waiting and not running:
            break
    engine.abort_request(list(running))
    _drain(llm)
    return results


def generate(llm, requests):
    """`LLM.generate`, as an RL rollout calls it."""
    prompts = [request["prompt"] for request in requests]
    outputs = llm.generate(prompts, list(map(_sampling_params, requests)), use_tqdm=False)
    _drain(llm)
    return {one["request_id"]: _samples(out) for one, out in zip(requests, outputs, strict=True)}


def beam_search(llm, prompts):
    """For each prompt, the tokens and the finish reason of each of its sequences."""
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.beam_search(prompts, BeamSearchParams(beam_width=2, max_tokens=2))
    return [[(beam.tokens, beam.finish_reason) for beam in each.sequences] for each in outputs]


def as_a_later_release():
    vllm.__version__ = "0.99.0"


def watch_sampling_history(llm):
    """From now on, notes the ids past the vocabulary that the V1 verifier finds in its history."""
    bound = llm.llm_engine.model_config.get_vocab_size()

    def note(_module, arguments):
        metadata = arguments[-1]
        for row in [*metadata.output_token_ids, *metadata.spec_token_ids]:
            _bad_history.update(id_ for id_ in row if id_ >= bound)

    model_runner(llm).rejection_sampler.register_forward_pre_hook(note)


def bad_sampling_history(llm):
    return _bad_history


def tokensan_traces(llm):
    """The signs in this process that tokensan has been at work."""
    signs = [name for name in sys.modules if name.startswith("tokensan.probes.adapters.vllm")]
    return signs if inspect.isbuiltin(torch.embedding) else [*signs, "torch.embedding"]


def blocks_in_use(llm):
    pool = _core(llm).scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # One block is reserved.


def forget_prefixes(llm):
    """Empties the prefix cache on the device, and leaves what has been offloaded."""
    return llm.reset_prefix_cache()


def counters(llm):
    return {one.name: one.value for one in llm.get_metrics() if hasattr(one, "value")}


def runner_module(llm):
    return type(model_runner(llm)).__module__


def model_runner(llm):
    return _core(llm).model_executor.driver_worker.worker.model_runner


def _core(llm):
    return llm.llm_engine.engine_core.engine_core


def _drain(llm):
    """Finishes the steps that async scheduling has in flight."""
    core = _core(llm)
    for _ in range(STEP_LIMIT):
        if core.batch_queue or core.scheduler.has_requests():
            llm.llm_engine.step()


def _prompt(request):
    if "embeds" in request:  # of that many positions
        seeded = torch.Generator().manual_seed(0)
        return {"prompt_embeds": torch.randn(request["embeds"], HIDDEN, generator=seeded)}
    prompt = {
        "prompt" if isinstance(request["prompt"], str) else "prompt_token_ids": request["prompt"]
    }
    if "image" in request:  # of one colour
        prompt["multi_modal_data"] = {"image": Image.new("RGB", (16, 16), request["image"])}
    return prompt | {key: request[key] for key in ["cache_salt"] if key in request}


def _pooling_params(request):
    return PoolingParams(task="embed", extra_kwargs=request.get("vllm_xargs"))


def _sampling_params(request):
    harness_keys = ("request_id", "prompt", "join_at", "abort_at", "lora", "image", "embeds")
    fields = {key: value for key, value in request.items() if key not in harness_keys}
    fields.pop("cache_salt", None)
    if fields.pop("stream", False):
        fields["output_kind"] = RequestOutputKind.DELTA
    if fields.pop("whole", False):  # as a server asks for a reply that is not streamed
        fields["output_kind"] = RequestOutputKind.FINAL_ONLY
    fields["extra_args"] = fields.pop("vllm_xargs", None)
    if "structured_outputs" in fields:
        fields["structured_outputs"] = StructuredOutputsParams(**fields["structured_outputs"])
    return SamplingParams(**fields)


def _merge(samples, output, is_delta):
    """An output holds only those of a request's samples that have news."""
    indices = [each.index for each in output.outputs] if isinstance(output.outputs, list) else [0]
    for index, sample in zip(indices, _samples(output), strict=True):
        for part in ("token_ids", "logprobs") if is_delta else ():
            sample[part] = samples[index].get(part, []) + sample[part]
        samples[index] = sample


def _samples(output):
    if not isinstance(output.outputs, list):
        end = "error" if getattr(output, "error", None) else "stop"
        pooled = {
            "embedding": output.outputs.data.tolist(),
            "cached_tokens": output.num_cached_tokens,
        }
        return [{"token_ids": [], "finish_reason": end, **pooled}]
    rows = zip(output.prompt_token_ids or (), output.prompt_logprobs or (), strict=False)
    scores = {"prompt_logprobs": [row[token].logprob for token, row in rows if row]}
    return [_sample(sample, output.num_cached_tokens) | scores for sample in output.outputs]


def _sample(sample, cached_tokens=0):
    if sample is None:
        return {"token_ids": [], "finish_reason": None}
    logprobs = [{id_: one.logprob for id_, one in row.items()} for row in sample.logprobs or ()]
    return {
        "token_ids": list(sample.token_ids),
        "text": sample.text,
        "finish_reason": sample.finish_reason,
        "stop_reason": sample.stop_reason,
        "logprobs": logprobs,
        "cached_tokens": cached_tokens,
    }
