"""The twin of `defect_triton`: a recovery that is wrong on purpose."""

import torch
from torch import Tensor

from tokensan.kernels.sampling.torch_kernels import race_scores


def sample_recovered_tokens(
    probs: Tensor, noise: Tensor, drafts: Tensor, draft_ends: Tensor, tile: int
) -> Tensor:
    scores = race_scores(probs, noise, drafts, draft_ends)
    padding_lanes = -scores.shape[1] % tile
    return torch.nn.functional.pad(scores, (0, padding_lanes), value=0.0).argmax(dim=1)
