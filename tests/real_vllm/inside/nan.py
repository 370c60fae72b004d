"""Runs in a rig: plants NaNs in the model and in its KV cache, on the workers."""

import torch

from tests.real_vllm.inside.offline import _core

_saved = {}


def plant(llm, how, **arguments):
    """Calls one of the functions below on every worker. Each undoes the last one's weights."""
    _core(llm).collective_rpc(_on_worker, args=(how, arguments))
    llm.reset_prefix_cache()
    _core(llm).reset_encoder_cache()


def _on_worker(worker, how, arguments):
    model = worker.model_runner.get_model()
    with torch.inference_mode():
        while _saved:
            weight, original = _saved.popitem()
            weight.data.copy_(original)
        if arguments.pop("rank", worker.rank) == worker.rank:
            globals()[how](model, **arguments)


def _weights(model, name):
    for weight in filter(torch.is_tensor, [dict(model.named_parameters()).get(name)]):
        _saved[weight] = weight.data.clone()
        yield weight.data


def nothing(model):
    pass


def weight(model, name, index=3):
    for each in _weights(model, name):
        each[index] = torch.nan


def overflow(model, name):
    """Finite weights, whose products do not fit the model's type."""
    for each in _weights(model, name):
        each.copy_(each.sign() * torch.finfo(each.dtype).max)


def one_off(model, module, faults):
    """Each of `faults`, a token id and its position, makes that module's output NaN once."""
    left, step = set(map(tuple, faults)), {}

    def note(_, args, kwargs):
        positions = torch.atleast_2d(kwargs["positions"])[0].tolist()
        if kwargs["input_ids"] is None:  # as in a later pipeline stage, or with images
            ids = map({position: token for token, position in left}.get, positions)
        else:
            ids = kwargs["input_ids"].tolist()
        step["tokens"] = zip(ids, positions)  # noqa: B905

    def strike(_, args, output):
        for row, token in enumerate(step.pop("tokens", ())):
            if token in left:
                left.remove(token)
                states = output[0] if isinstance(output, tuple) else output
                states.view(-1, states.shape[-1])[row] = torch.nan

    if module in (of_this_stage := dict(model.named_modules())):
        model.register_forward_pre_hook(note, with_kwargs=True)
        of_this_stage[module].register_forward_hook(strike)


def _caches(model):
    layers = [each for each in model.modules() if type(each).__name__ == "Attention"]
    return [each.kv_cache[0] if type(each.kv_cache) is list else each.kv_cache for each in layers]


def stale(model, layer):
    for number, cache in enumerate(_caches(model)):
        cache.fill_(torch.nan if number == layer else 0)


def broken_entries(llm):
    """How many values of the KV caches are not finite, a drafter's too, on all ranks."""

    def count(worker):
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        caches = [each.kv_cache for each in layers if hasattr(each, "kv_cache")]
        caches = [each[0] if type(each) is list else each for each in caches]
        return sum(int((~cache.isfinite()).sum()) for cache in caches)

    return sum(_core(llm).collective_rpc(count))


def graph_replays(llm):
    from cpu_rig import graphs

    return graphs.replays.total()
