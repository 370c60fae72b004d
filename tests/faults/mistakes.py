"""Mistakes that engines have made, rebuilt as parts and patches for the built-in one.

None writes a bad id of its own choosing: each computes, and the id is what comes of it.
"""

import itertools
from dataclasses import replace
from unittest import mock

import torch

from tests.faults.models import VOCAB_SIZE
from tokensan.engine import core
from tokensan.engine.batch import Batch
from tokensan.engine.config import EngineConfig
from tokensan.engine.defects import with_defect
from tokensan.engine.drafters import ModelDrafter
from tokensan.engine.model.checkpoint import Checkpoint
from tokensan.engine.model.decoder import Decoder
from tokensan.engine.parts import Parts
from tokensan.engine.runner import Runner
from tokensan.engine.scheduling import request
from tokensan.engine.scheduling.scheduler import Scheduler
from tokensan.kernels.sampling.torch_kernels import PLACEHOLDER, owners, race_scores


def parts(defect=None, **swapped):
    """The engine's parts, or those of `--defect`, with some of them swapped."""
    chosen = Parts.of("torch")
    if defect:
        chosen = with_defect(chosen, defect, "torch", VOCAB_SIZE, EngineConfig.recovery_tile)
    return replace(chosen, **swapped)


def blind_to_logits(**swapped):
    """Nothing asks whether a row of logits had any token to offer."""
    return parts(cut_broken_rows=lambda sampled, top_logits, batch: sampled, **swapped)


def padding_lane_wins():
    """The recovery kernel of both defects, in an engine that is otherwise sound."""
    return blind_to_logits(sample_recovered_tokens=parts("recovered-tail").sample_recovered_tokens)


def recover_by_running_best(probs, noise, drafts, draft_ends, tile):
    """The best so far starts as no id at all, and only a greater score replaces it."""
    score, best = race_scores(probs, noise, drafts, draft_ends).max(dim=1)
    return torch.where(score > -torch.inf, best, PLACEHOLDER)


def recover_two_drafts_a_request(probs, noise, drafts, draft_ends, tile):
    """The grid is too small, and the output reuses the buffer of each row's top probability."""
    buffer = probs.amax(dim=1).view(torch.int32)
    starts = torch.cat([draft_ends.new_zeros(1), draft_ends])[owners(draft_ends, len(drafts))]
    written = torch.arange(len(drafts)) - starts < 2
    buffer[written] = race_scores(probs, noise, drafts, draft_ends).argmax(dim=1).int()[written]
    return buffer.long()


def recover_by_packed_key(probs, noise, drafts, draft_ends, tile):
    """An argmax as one maximum over keys of score and id, whose upper half is never masked off."""
    scores = race_scores(probs, noise, drafts, draft_ends).clamp(min=0).view(torch.int32)
    return (scores.long() << 32 | torch.arange(probs.shape[1])).amax(dim=1)


def recover_by_running_sum(probs, noise, drafts, draft_ends, tile):
    """The first id at which a bfloat16 sum of probabilities passes a uniform threshold."""
    threshold = (-noise[owners(draft_ends, len(drafts)), 0]).exp()
    sums = torch.stack(list(itertools.accumulate(probs.bfloat16().T)))
    return (sums <= threshold).sum(dim=0)


def optimistic_backup(row):
    """Reads as if every draft had been accepted, in a table where unknown tokens are -1."""
    drafts = EngineConfig.num_speculative_tokens
    return [*row.sequence.token_ids, *[PLACEHOLDER] * (1 + drafts)][row.end + drafts]


def embed_empty_draft_slots():
    return mock.patch.object(Batch, "take_drafts", lambda batch: batch.input_ids[batch.draft_slots])


def promise_drafts_after_a_skipped_step():
    """Draft slots are filled from the step before, which a request need not have been in."""
    make_row = Runner._row

    def with_slots(runner, work):
        return replace(make_row(runner, work), drafts=[PLACEHOLDER] * work.max_drafts)

    return mock.patch.object(Runner, "_row", with_slots)


def blank_forbidden_drafts():
    """No mistake by itself: drafts from the first that a request forbids become empty slots."""
    propose = ModelDrafter.propose

    def blanking(drafter, batch, *arguments):
        drafts = propose(drafter, batch, *arguments)
        for row, ids in zip(batch.rows, drafts, strict=True):
            if allowed := row.request.params.allowed_token_ids:
                ids[torch.isin(ids, torch.tensor(allowed)).cumprod(dim=0) == 0] = PLACEHOLDER
        return drafts

    return mock.patch.object(ModelDrafter, "propose", blanking)


def wait_out_an_empty_row():
    """A row with no token is taken for an unfinished prefill."""
    return mock.patch.object(Scheduler, "_fail_for_want_of_a_token", lambda *_: None)


def bound_ids_by(stored_rows):
    """The runner takes the size of the table for that of the vocabulary."""
    build = Runner.__init__

    def with_wider_bound(runner, *arguments):
        build(runner, *arguments)
        runner._vocab_size = stored_rows

    return mock.patch.object(Runner, "__init__", with_wider_bound)


def accept_any_drafter():
    def load(config, target):
        return Decoder(Checkpoint(config.draft_model), target.dtype, target.device)

    return mock.patch.object(core, "_load_drafter", load)


def accept_any_prompt():
    check = request._check

    def unchecked(prompt, *arguments):
        return check([0] * len(prompt), *arguments)

    return mock.patch.object(request, "_check", unchecked)
