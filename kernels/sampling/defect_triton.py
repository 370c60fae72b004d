"""A recovery kernel that is wrong on purpose, in the way that vLLM 0.17.1's was.

The last tile's padding lanes load probability 0 and stay in the race. Any real probability beats
them, so it passes every test with healthy logits. In a row of NaNs the first of them wins, and its
index is the size of the vocabulary.
"""

# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokensan.kernels.sampling.torch_kernels import owners


@triton.jit
def _recover(
    out: tl.tensor, probs: tl.tensor, noise: tl.tensor, drafts: tl.tensor, rows: tl.tensor,
    vocab_size: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + index)
    draft = tl.load(drafts + index)
    best_score = tl.full((), float("-inf"), tl.float32)
    best = tl.zeros((), tl.int64)
    for first in range(0, vocab_size, TILE):
        lanes = first + tl.arange(0, TILE)
        inside = lanes < vocab_size
        prob = tl.load(probs + index * vocab_size + lanes, mask=inside, other=0.0)
        score = prob / tl.load(noise + row * vocab_size + lanes, mask=inside, other=1.0)
        # The mistake: `inside` is missing from this condition.
        score = tl.where((lanes != draft) & (score == score), score, float("-inf"))
        top, lane = tl.max(score, axis=0, return_indices=True)
        best = tl.where(top > best_score, (first + lane).to(tl.int64), best)
        best_score = tl.maximum(top, best_score)
    tl.store(out + index, best)


def sample_recovered_tokens(
    probs: Tensor, noise: Tensor, drafts: Tensor, draft_ends: Tensor, tile: int
) -> Tensor:
    out = torch.empty_like(drafts)
    rows = owners(draft_ends, len(drafts))
    _recover[(len(drafts),)](out, probs, noise, drafts, rows, probs.shape[1], TILE=tile)
    return out
