"""A request's masks, penalties and cut-offs, applied in place to its rows of logits."""

import math
from collections import Counter

import torch
from torch import Tensor

from tokensan.engine.batch import Row
from tokensan.engine.device import upload
from tokensan.engine.sampling.params import SamplingParams
from tokensan.kernels.sampling.torch_kernels import PLACEHOLDER


def shape_logits(logits: Tensor, row: Row) -> None:
    """Apply a request's masks and penalties. `logits[i]` follows the row's first i drafts."""
    request, params, device = row.request, row.request.params, logits.device
    if params.logit_bias:
        bias = upload(list(params.logit_bias.values()), device, logits.dtype)
        logits[:, upload(list(params.logit_bias), device)] += bias
    if params.allowed_token_ids is not None:
        others = torch.ones_like(logits[0], dtype=torch.bool)
        others.index_fill_(0, upload(params.allowed_token_ids, device), False)
        logits.masked_fill_(others, -torch.inf)
    too_early = params.min_tokens - (row.end - len(request.prompt))
    if too_early > 0:
        logits[:too_early].index_fill_(1, upload(list(request.stop_ids), device), -torch.inf)
    if params.reads_history:
        _apply_history(logits, row)
    if not params.is_greedy:
        _apply_cut_offs(logits.div_(params.temperature), params)


def _apply_history(logits: Tensor, row: Row) -> None:
    request = row.request
    output = row.sequence.token_ids[len(request.prompt) : row.end]
    grammar = row.sequence.grammar_at(row.end)
    if grammar is not None and row.drafts:
        grammar = grammar.copy()
    for scores, draft in zip(logits, [*row.drafts, PLACEHOLDER], strict=True):
        if request.params.has_penalties:
            _penalize(scores, request.prompt, output, request.params)
        if banned := [ids[-1] for ids in request.bad_words if _ends_with(output, ids[:-1])]:
            scores.index_fill_(0, upload(banned, scores.device), -torch.inf)
        if grammar is not None:
            forbidden = grammar.forbidden(len(scores)).to(scores.device, non_blocking=True)
            scores.masked_fill_(forbidden, -torch.inf)
        if not 0 <= draft < len(scores):
            return  # no token can come from a later row
        output.append(draft)
        if grammar is not None:
            grammar.advance([draft])


def _ends_with(ids: list[int], tail: list[int]) -> bool:
    return not tail or ids[-len(tail) :] == tail


def _penalize(scores: Tensor, prompt: list[int], output: list[int], params: SamplingParams) -> None:
    if (penalty := params.repetition_penalty) != 1:
        seen = upload(list({*prompt, *output}), scores.device)
        values = scores[seen]
        scores[seen] = torch.where(values > 0, values / penalty, values * penalty)
    counts = Counter(output)
    costs = [params.presence_penalty + params.frequency_penalty * n for n in counts.values()]
    scores[upload(list(counts), scores.device)] -= upload(costs, scores.device, scores.dtype)


def _apply_cut_offs(logits: Tensor, params: SamplingParams) -> None:
    """Apply top-k, top-p and min-p. The best token always stays."""
    if params.min_p:
        floor = logits.amax(dim=1, keepdim=True) + math.log(params.min_p)
        logits.masked_fill_(logits < floor, -torch.inf)
    top_k = params.top_k if 0 < params.top_k < logits.shape[1] else None
    if top_k is None and params.top_p == 1:
        return
    best = logits.sort(dim=1, descending=True).values if top_k is None else logits.topk(top_k)[0]
    floor = best[:, -1:]
    if params.top_p < 1:
        short = (best.softmax(dim=1).cumsum(dim=1) < params.top_p).sum(dim=1, keepdim=True)
        floor = best.gather(1, short.clamp(max=best.shape[1] - 1))  # the sum can fall short of p
    logits.masked_fill_(logits < floor, -torch.inf)
