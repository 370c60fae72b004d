"""The replaceable steps between the sampler and the next inputs, as they should be."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokensan.engine.batch import Batch, Row
from tokensan.kernels.sampling.torch_kernels import PLACEHOLDER

# Fed to a request that has no token of its own to go on from. It is about to fail, so nothing
# computed from this id is delivered or cached.
FILLER = 0


def count_valid(ids: list[int], vocab_size: int) -> int:
    """Return a sampled row up to its first id that is not in the vocabulary."""
    return next((n for n, token in enumerate(ids) if not 0 <= token < vocab_size), len(ids))


def backup_token(row: Row) -> int:
    """Return the token that a row goes on from if it samples none: the next of its prompt."""
    return FILLER if row.samples else row.sequence.token_ids[row.end]


def cut_broken_rows(sampled: Tensor, top_logits: Tensor, batch: Batch) -> Tensor:
    """End each row before its first id from logits with no finite maximum, which is junk."""
    columns = torch.arange(batch.width, device=sampled.device)
    first = batch.logit_ends - batch.num_drafts - 1
    sources = (first[:, None] + columns).clamp(max=len(top_logits) - 1)
    sound = top_logits.isfinite()[sources].cumprod(dim=1).bool()
    return torch.where(sound, sampled, PLACEHOLDER)


@dataclass(frozen=True)
class Parts:
    sample_recovered_tokens: Callable[..., Tensor]
    rejection_sample: Callable[..., Tensor]
    prepare_next_token_ids_padded: Callable[..., tuple[Tensor, Tensor]]
    rotate_inputs: Callable[..., tuple[Tensor, Tensor]]
    cut_broken_rows: Callable[[Tensor, Tensor, Batch], Tensor] = cut_broken_rows
    backup_token: Callable[[Row], int] = backup_token
    count_async_output: Callable[[list[int], int], int] = count_valid

    @classmethod
    def of(cls, backend: str) -> "Parts":
        """Return the parts with the kernels of "triton", or their twins of "torch"."""
        kernels = importlib.import_module(f"tokensan.kernels.sampling.{backend}_kernels")
        return cls(
            kernels.sample_recovered_tokens,
            kernels.rejection_sample,
            kernels.prepare_next_token_ids_padded,
            kernels.rotate_inputs,
        )
