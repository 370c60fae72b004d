"""Attention over a paged KV cache, in plain PyTorch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Group(NamedTuple):
    """Neighbouring requests with equally many tokens in this pass, which share one call."""

    tokens: slice
    rows: int
    context: Tensor  # the cache slots that they attend to, flat
    mask: Tensor  # [rows, 1, tokens a row, context]


class Layout:
    """Where the flat tokens of one forward pass lie, worked out once for all layers.

    `slots` maps [request, position] to a slot of the cache. `starts`, each request's first
    position, is on the device, since a drafter does not wait to hear what was accepted. The host
    gives only each request's number of tokens and an upper bound of where it ends.
    """

    def __init__(
        self,
        slots: Tensor,
        starts: Tensor,
        lengths: Sequence[int],
        bounds: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        self._groups: list[_Group] = []
        positions, written = [], []
        row = token = 0
        for length, members in itertools.groupby(lengths):
            count = len(list(members))
            rows = slice(row, row + count)
            reach = torch.arange(max(bounds[rows]), device=slots.device)
            own = starts[rows, None] + reach[:length]
            visible = reach <= own[:, :, None]
            # A masked NaN still poisons the sum, so padding points at the request's own first slot
            # and never at what another request left behind.
            context = torch.where(visible[:, -1], slots[rows, : len(reach)], slots[rows, :1])
            mask = torch.where(visible[:, None], 0.0, -torch.inf).to(dtype)
            tokens = slice(token, token + count * length)
            self._groups.append(_Group(tokens, count, context.flatten(), mask))
            positions.append(own.flatten())
            written.append(slots[rows].gather(1, own).flatten())
            row, token = rows.stop, tokens.stop
        self.positions = torch.cat(positions)
        self._written = torch.cat(written)

    def attend(self, queries: Tensor, keys_and_values: Tensor, cache: Tensor) -> Tensor:
        """Store [tokens, 2 * KV heads, head size] in one layer's `cache`, and attend to it."""
        cache.index_copy_(0, self._written, keys_and_values)
        outputs = [_attend(queries[group.tokens], cache, group) for group in self._groups]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend(queries: Tensor, cache: Tensor, group: _Group) -> Tensor:
    tokens, heads, size = queries.shape
    context = cache.index_select(0, group.context).view(group.rows, -1, *cache.shape[1:])
    keys, values = context.transpose(1, 2).chunk(2, dim=1)
    if tokens == group.rows:
        # With one token a request, the heads that share a KV head can pose as its queries.
        queries = queries.view(tokens, keys.shape[1], -1, size)
        output = F.scaled_dot_product_attention(queries, keys, values, group.mask)
    else:
        queries = queries.view(group.rows, -1, heads, size).transpose(1, 2)
        output = F.scaled_dot_product_attention(queries, keys, values, group.mask, enable_gqa=True)
        output = output.transpose(1, 2)
    return output.reshape(tokens, heads * size)
