"""The checks that people write instead."""

from collections.abc import Callable

import torch
from torch import Tensor

Check = Callable[[Tensor, int], None]


def by_hand(ids: Tensor, bound: int) -> None:
    if ids.min().item() < 0 or ids.max().item() >= bound:
        raise ValueError("bad token id")


def assert_async(ids: Tensor, bound: int) -> None:
    torch._assert_async(ids.min() >= 0)
    torch._assert_async(ids.max() < bound)


CHECKS: dict[str, Check] = {"`.item()` by hand": by_hand, "`_assert_async`": assert_async}


def checked_embedding(check: Check) -> Callable[..., Tensor]:
    """A stand-in for `torch.embedding`."""
    original = torch.embedding

    def embedding(weight: Tensor, ids: Tensor, *options: bool) -> Tensor:
        check(ids, weight.shape[0])
        return original(weight, ids, *options)

    return embedding
