"""The runner's view of a step: each request's row, and the flat tensors made of them."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from tokensan.engine.device import upload
from tokensan.engine.model.decoder import Watcher
from tokensan.engine.sampling.grammar import Grammar
from tokensan.engine.scheduling.request import Request
from tokensan.kernels.sampling.torch_kernels import PLACEHOLDER


class Sequence:
    """A request's row of the host token table. It runs ahead of the scheduler's record."""

    def __init__(self, request: Request, token_ids: list[int]) -> None:
        self.request = request
        self.token_ids = token_ids  # ends in placeholders while a step is in flight
        self._grammar = request.grammar and request.grammar.copy()
        self._num_parsed = len(request.prompt)

    def grammar_at(self, end: int) -> Grammar | None:
        if self._grammar is not None:
            self._grammar.advance(self.token_ids[self._num_parsed : end])
            self._num_parsed = end
        return self._grammar


@dataclass
class Row:
    sequence: Sequence
    start: int
    end: int  # of its own tokens; its drafts follow
    drafts: list[int]  # placeholders, where only the device has them
    samples: bool
    blocks: list[int]

    @property
    def request(self) -> Request:
        return self.sequence.request

    @property
    def length(self) -> int:
        return self.end - self.start + len(self.drafts)

    @property
    def num_placeholders(self) -> int:
        return 1 + len(self.drafts)


class Batch:
    """Tensors are on the device. Those named `ends` are cumulative, with an entry a request."""

    def __init__(self, rows: list[Row], block_size: int, device: torch.device) -> None:
        self.rows = rows
        self.device = device
        self.watcher: Watcher | None = None  # a listener may set one, to see the target's modules
        self.lengths = [row.length for row in rows]
        self.host_ends = list(itertools.accumulate(self.lengths))
        self.width = max(row.num_placeholders for row in rows)
        logit_ends = list(itertools.accumulate(row.num_placeholders for row in rows))
        self.logit_spans = [slice(*span) for span in itertools.pairwise([0, *logit_ends])]

        ids: list[int] = []
        logit_slots: list[int] = []
        draft_slots: list[int] = []
        draft_logits: list[int] = []
        for row, span in zip(rows, self.logit_spans, strict=True):
            ids += row.sequence.token_ids[row.start : row.end] + row.drafts
            logit_slots += range(len(ids) - row.num_placeholders, len(ids))
            draft_slots += range(len(ids) - len(row.drafts), len(ids))
            draft_logits += range(span.start, span.stop - 1)
        self.input_ids = upload(ids, device)
        self.logit_slots = upload(logit_slots, device)  # the inputs whose logits are wanted
        self.draft_slots = upload(draft_slots, device)
        self.draft_logits = upload(draft_logits, device)  # the logits that verify them

        columns = [
            self.host_ends,
            logit_ends,
            [end - index for index, end in enumerate(logit_ends, 1)],
            [len(row.drafts) for row in rows],
            [row.start for row in rows],
            [row.start + row.length for row in rows],
        ]
        (
            self.ends,
            self.logit_ends,
            self.draft_ends,
            self.num_drafts,
            self.starts,
            self.sequence_lengths,
        ) = upload(columns, device)
        self.discarded = upload([not row.samples for row in rows], device, torch.bool)

        most = max(len(row.blocks) for row in rows)
        table = upload([row.blocks + [0] * (most - len(row.blocks)) for row in rows], device)
        offsets = torch.arange(block_size, device=device)
        self.slots = (table[:, :, None] * block_size + offsets).flatten(1)

    def fill(self, slots: list[int], source: Tensor, indices: list[int]) -> None:
        """Replace placeholders among the inputs with ids that never left the device."""
        if slots:
            values = source.flatten()[upload(indices, self.device)]
            self.input_ids.index_copy_(0, upload(slots, self.device), values)

    def take_drafts(self) -> Tensor:
        """Return the flat drafts for the verifier. The model gets id 0 in an empty slot."""
        drafts = self.input_ids[self.draft_slots]
        self.input_ids[self.draft_slots] = drafts.masked_fill(drafts == PLACEHOLDER, 0)
        return drafts
