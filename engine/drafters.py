"""Three ways to guess a request's next tokens: a smaller model, a head, or its own text."""

from array import array

import torch
from torch import Tensor

from tokensan.engine.batch import Batch
from tokensan.engine.hooks import Hooks
from tokensan.engine.model.attention import Layout
from tokensan.engine.model.decoder import Decoder
from tokensan.engine.parts import Parts

_NGRAM_LENGTHS = (4, 3, 2)


def look_up_ngram(token_ids: list[int], count: int) -> list[int]:
    """Return what followed the sequence's last few tokens when they last occurred."""
    packed = array("q", token_ids)
    history, size = packed.tobytes(), packed.itemsize
    for length in _NGRAM_LENGTHS:
        ending = history[-length * size :]
        found = history.rfind(ending, 0, len(history) - size)
        while found > 0 and found % size:  # the same bytes, but astride two ids
            found = history.rfind(ending, 0, found + len(ending) - 1)
        if found >= 0:
            return token_ids[found // size + length :][:count]
    return []


class ModelDrafter:
    """Drafts on the device, without waiting to hear what the target accepted.

    The first pass keeps the shape of the target's batch, rejected drafts included. A head pairs
    each hidden state with the token after it, so its inputs move left by one. A model needs every
    token, so its rows grow by one. Its KV lies in the same blocks as the target's.
    """

    def __init__(
        self, model: Decoder, is_head: bool, count: int, slots: int, parts: Parts, hooks: Hooks
    ) -> None:
        self._model, self._count, self._parts, self._hooks = model, count, parts, hooks
        self._extra = 0 if is_head else 1
        self._cache = model.new_cache(slots)

    def propose(self, batch: Batch, hidden: Tensor, next_ids: Tensor, counts: Tensor) -> Tensor:
        """[requests, drafts], to follow `next_ids`, the last of each row's `counts` tokens."""
        model, extra = self._model, self._extra
        rejected = batch.num_drafts - (counts - 1).clamp(min=0)
        ids, last = self._parts.rotate_inputs(
            batch.input_ids, batch.ends, next_ids, rejected, extra
        )
        self._hooks.rotation(ids, last + rejected + 1)

        lengths = [length + extra for length in batch.lengths]
        bounds = [row.start + length for row, length in zip(batch.rows, lengths, strict=True)]
        layout = Layout(batch.slots, batch.starts, lengths, bounds, model.dtype)
        hidden = model.forward(ids, layout, self._cache, hidden)[last]
        positions = layout.positions[last]
        drafts = [self._best(hidden)]
        for ahead in range(1, self._count if any(row.samples for row in batch.rows) else 1):
            reach = [bound + ahead for bound in bounds]
            layout = Layout(batch.slots, positions + ahead, [1] * len(reach), reach, model.dtype)
            hidden = model.forward(drafts[-1], layout, self._cache, hidden)
            drafts.append(self._best(hidden))
        proposed = torch.stack(drafts, dim=1)
        self._hooks.drafts(proposed)
        return proposed

    def _best(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden).max(dim=1).indices
