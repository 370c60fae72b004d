"""Logits to sampled rows, with drafts verified so that the target's distribution is kept.

Drafters propose their likeliest token. Accepting it with the probability p that the target gives
it, and otherwise sampling from the target without it, yields each token with just the target's
probability.
"""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from tokensan.engine.batch import Batch, Row
from tokensan.engine.device import HostCopy, upload
from tokensan.engine.hooks import Hooks
from tokensan.engine.parts import Parts
from tokensan.engine.sampling.logits import shape_logits
from tokensan.engine.scheduling.request import Logprobs
from tokensan.kernels.sampling.torch_kernels import owners

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class PendingLogprobs:
    def __init__(self, logprobs: Tensor, ids: Tensor, top: int) -> None:
        logprobs = logprobs.nan_to_num(_LOWEST_LOGPROB, neginf=_LOWEST_LOGPROB)
        chosen = logprobs.gather(1, ids[: len(logprobs), None].clamp(min=0))[:, 0]
        values, indices = logprobs.topk(top)
        self._copies = [HostCopy(tensor) for tensor in (chosen, indices, values)]

    def wait(self) -> list[Logprobs]:
        return [
            Logprobs(chosen, list(zip(ids, values, strict=True)))
            for chosen, ids, values in zip(*(copy.wait() for copy in self._copies), strict=True)
        ]


@dataclass
class Samples:
    ids: Tensor  # [requests, width], padded with -1
    top_logits: Tensor  # of every row of logits
    logprobs: dict[int, PendingLogprobs]  # by row


class Sampler:
    def __init__(
        self, parts: Parts, hooks: Hooks, tile: int, seed: int, device: torch.device
    ) -> None:
        self._parts, self._hooks, self._tile = parts, hooks, tile
        self._shared = torch.Generator(device).manual_seed(seed)
        self._seeded = torch.Generator(device)

    def sample(self, logits: Tensor, drafts: Tensor, batch: Batch) -> Samples:
        raw: dict[int, Tensor] = {}
        for index, (row, span) in enumerate(zip(batch.rows, batch.logit_spans, strict=True)):
            if row.samples:
                if row.request.params.logprobs is not None:
                    raw[index] = logits[span].log_softmax(dim=1)
                shape_logits(logits[span], row)

        ids = self._choose(logits, drafts, batch)
        self._hooks.sampled(ids, batch)
        top_logits = logits.amax(dim=1)
        ids = self._parts.cut_broken_rows(ids, top_logits, batch)
        logprobs = {
            index: PendingLogprobs(rows, ids[index], batch.rows[index].request.params.logprobs or 0)
            for index, rows in raw.items()
        }
        return Samples(ids, top_logits, logprobs)

    def _choose(self, logits: Tensor, drafts: Tensor, batch: Batch) -> Tensor:
        last = logits
        if len(drafts):
            verifying, last = logits[batch.draft_logits], logits[batch.logit_ends - 1]
            self._hooks.logits(verifying, False)
        self._hooks.logits(last, True)

        is_random = [row.samples and not row.request.params.is_greedy for row in batch.rows]
        bonus, uniform = _argmax(last), logits.new_zeros(len(drafts))
        if any(is_random):
            random = upload(is_random, batch.device, torch.bool)
            noise = self._draw(batch, is_random, uniform, logits.shape[1])
            bonus = torch.where(random, _argmax(last.softmax(dim=1) / noise), bonus)
        if not len(drafts):
            return bonus[:, None]

        # To a greedy request the target's best token is certain, and all others impossible.
        recovered = _argmax(verifying)
        chances = (recovered == drafts).float()
        if any(is_random):
            probs = verifying.softmax(dim=1)
            random = random[owners(batch.draft_ends, len(drafts))]
            odds = probs.gather(1, drafts[:, None].clamp(min=0))[:, 0]
            drawn = self._parts.sample_recovered_tokens(
                probs, noise, drafts, batch.draft_ends, self._tile
            )
            chances = torch.where(random, odds, chances)
            recovered = torch.where(random, drawn, recovered)
        self._hooks.recovered(recovered, batch)
        return self._parts.rejection_sample(
            drafts, batch.draft_ends, chances, uniform, recovered, bonus, batch.width
        )

    def _draw(self, batch: Batch, is_random: list[bool], uniform: Tensor, width: int) -> Tensor:
        """Fill `uniform`, and return exponential noise. A request uses its row of noise once."""
        noise = uniform.new_ones(len(batch.rows), width)
        for index, (row, span) in enumerate(zip(batch.rows, batch.logit_spans, strict=True)):
            if is_random[index]:
                generator = self._generator(row)
                noise[index].exponential_(generator=generator)
                uniform[span.start - index : span.stop - index - 1].uniform_(generator=generator)
        return noise.clamp_(min=1e-30)

    def _generator(self, row: Row) -> torch.Generator:
        """Draw random numbers. A seeded request's depend only on its seed and position."""
        if (seed := row.request.params.seed) is None:
            return self._shared
        digest = hashlib.blake2b(f"{seed} {row.end}".encode(), digest_size=8).digest()
        return self._seeded.manual_seed(int.from_bytes(digest, "little"))


def _argmax(scores: Tensor) -> Tensor:
    return scores.max(dim=1).indices  # several times faster than `argmax` on a CPU
