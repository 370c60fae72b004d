"""Runs in a rig: each watcher counts one look-alike, in every worker, as it really occurs."""

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

_counts = []


def count(llm):
    return sum(llm.collective_rpc(_total))


def unwritten_slots(llm):
    """PyTorch's deterministic mode fills new tensors with the largest integer, not chance zeros."""
    runner, bound = _runner(llm), _vocab_size(llm)
    sample = runner.sample

    def watched(*args, **kwargs):
        torch.use_deterministic_algorithms(True, warn_only=True)
        result = sample(*args, **kwargs)
        torch.use_deterministic_algorithms(False)
        _counts.append((result[0].sampled_token_ids >= bound).sum())
        return result

    runner.sample = watched


def penalty_padding(llm):
    from vllm.v1.sample.ops import penalties

    apply, bound = penalties.apply_penalties, _vocab_size(llm)

    def watched(logits, prompts, outputs, *rest):
        _counts.append((prompts == bound).sum() + (outputs == bound).sum())
        return apply(logits, prompts, outputs, *rest)

    penalties.apply_penalties = watched


def markers(llm):
    model, bound = _runner(llm).get_model(), _vocab_size(llm)
    embed = model.embed_input_ids

    def watched(ids, *args, **kwargs):
        _counts.append((ids >= bound).sum())
        return embed(ids, *args, **kwargs)

    model.embed_input_ids = watched


def negative_ids(llm):
    _table(_runner(llm)).register_forward_pre_hook(
        lambda table, arguments: _counts.append((arguments[0] < 0).sum())
    )


def ids_outside_the_shard(llm):
    llm.collective_rpc(_watch_shard)


def _watch_shard(worker):
    def note(table, arguments):
        ids, shard = arguments[0], table.shard_indices
        outside = (ids < shard.org_vocab_start_index) | (ids >= shard.org_vocab_end_index)
        _counts.append(outside.sum())

    _table(worker.model_runner).register_forward_pre_hook(note)


def _total(worker):
    return int(sum(_counts))


def _table(runner):
    modules = runner.get_model().modules()
    return next(module for module in modules if type(module) is VocabParallelEmbedding)


def _runner(llm):
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    return runner


def _vocab_size(llm):
    return llm.llm_engine.model_config.get_vocab_size()
