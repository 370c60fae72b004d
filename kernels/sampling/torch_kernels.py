"""The steps of speculative sampling in PyTorch: what a CPU runs, and `triton_kernels`'s twin.

Drafts are flat: request i owns those from `draft_ends[i - 1]` to `draft_ends[i]`. A draft of -1
is an empty slot, which is never accepted. No function reads a tensor on the host.
"""

import torch
from torch import Tensor

PLACEHOLDER = -1


def owners(ends: Tensor, count: int) -> Tensor:
    """Return the row of each of `count` flat entries."""
    return torch.searchsorted(ends, torch.arange(count, device=ends.device), right=True)


def race_scores(probs: Tensor, noise: Tensor, drafts: Tensor, draft_ends: Tensor) -> Tensor:
    """Return each id's score in the race to replace a draft. A NaN never wins."""
    scores = probs / noise[owners(draft_ends, len(drafts))]
    is_draft = torch.arange(probs.shape[1], device=probs.device) == drafts[:, None]
    return scores.masked_fill_(is_draft | scores.isnan(), -torch.inf)


def sample_recovered_tokens(
    probs: Tensor, noise: Tensor, drafts: Tensor, draft_ends: Tensor, tile: int
) -> Tensor:
    """Return the token to use if each draft is rejected: a sample of `probs` without it.

    The largest of probability over exponential noise is such a sample, with no need to normalise.
    `probs` is [drafts, vocabulary] and `noise` [requests, vocabulary]. Only the kernel has tiles.
    """
    return race_scores(probs, noise, drafts, draft_ends).argmax(dim=1)


def rejection_sample(
    drafts: Tensor,
    draft_ends: Tensor,
    chances: Tensor,
    uniform: Tensor,
    recovered: Tensor,
    bonus: Tensor,
    width: int,
) -> Tensor:
    """Rows of [accepted drafts..., a recovered or bonus token, -1...], as [requests, width].

    A draft is accepted with the probability that the target gives it, its entry in `chances`.
    """
    columns = torch.arange(width, device=drafts.device)
    counts = torch.diff(draft_ends, prepend=draft_ends.new_zeros(1))[:, None]
    index = (draft_ends[:, None] - counts + columns).clamp(max=len(drafts) - 1)
    is_draft = columns < counts
    accepted = ((uniform < chances) & (drafts >= 0))[index] & is_draft
    last = accepted.cumprod(dim=1).sum(dim=1, keepdim=True)
    final = torch.where(is_draft, recovered[index], bonus[:, None])
    rows = torch.where(columns < last, drafts[index], final)
    return rows.masked_fill_(columns > last, PLACEHOLDER)


def prepare_next_token_ids_padded(
    sampled: Tensor, discarded: Tensor, backup: Tensor, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Return the token that each request goes on from, and the length of its row's valid prefix.

    A row that is discarded or has no valid prefix goes on from its `backup`.
    """
    valid = (sampled >= 0) & (sampled < vocab_size) & ~discarded[:, None]
    counts = valid.cumprod(dim=1).sum(dim=1)
    last = sampled.gather(1, (counts[:, None] - 1).clamp(min=0))[:, 0]
    return torch.where(counts > 0, last, backup), counts


def rotate_inputs(
    ids: Tensor, ends: Tensor, next_ids: Tensor, rejected: Tensor, extra: int
) -> tuple[Tensor, Tensor]:
    """Return a drafter's flat inputs, and where each request's next token lies in them.

    With `extra` 0 each row moves left by one to make room for its next token; with 1 it grows by
    a slot instead. Slots of rejected drafts keep the batch's shape, and hold id 0.
    """
    count = len(ids) + extra * len(ends)
    new_ends = ends + extra * torch.arange(1, len(ends) + 1, device=ids.device)
    last = new_ends - 1 - rejected
    slots = torch.arange(count, device=ids.device)
    rows = owners(new_ends, count)
    source = (slots - extra * rows + 1 - extra).clamp(max=len(ids) - 1)
    rotated = torch.where(slots < last[rows], ids[source], 0)
    return rotated.index_copy_(0, last, next_ids), last
