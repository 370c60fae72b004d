"""Plants the faults that no ordinary request provokes, below every probe.

A request asks for them at the end of its id: `@kind,value,position` and, for a fault that spares a
second try, `,once`. The position counts output tokens from 0. The kinds:

    logits    every logit of the row becomes the value, before penalties and masks
    sampled   the innermost sampling function, or the verifier, gives this id
    future    the overlap scheduler's map of future tokens holds it, after the write
    input     it enters the model's inputs after they have been checked
    draft     the first draft holds it
    layer     the output of the MLP of this layer becomes NaN, for the token behind that position
    beam      the same in the batch's last row, which is one of a beam search's further beams

For `input` and `layer` a negative position lies in the prompt. `@rank,1` spares other ranks.
"""

import contextlib
import functools
from typing import NamedTuple

import torch

_spent = set()


class Fault(NamedTuple):
    rid: str
    value: str
    position: int
    once: bool

    def spend(self):
        if self.once:
            _spent.add(self.rid)


def faults(kind, reqs):
    for row, req in enumerate(reqs):
        if "@rank," in req.rid and f"@rank,{torch.distributed.get_rank()}" not in req.rid:
            continue
        for name, *fields in (each.split(",") for each in req.rid.split("@")[1:]):
            if name == kind and req.rid not in _spent:
                yield row, Fault(req.rid, fields[0], int(fields[1]), "once" in fields)


def due(kind, reqs, lengths, width=1):
    """Yields (row, column, fault) for faults in the `width` tokens that follow `lengths`."""
    for row, fault in faults(kind, reqs):
        column = len(reqs[row].origin_input_ids) + fault.position - int(lengths[row])
        if 0 <= column < width:
            yield row, column, fault


def around(owner, name):
    """Puts a function, which gets the original first, in its place."""
    original = getattr(owner, name)

    def replace(hook):
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: hook(original, *a, **k)))

    return replace


def install():
    from sglang.srt.layers import sampler
    from sglang.srt.managers.overlap_utils import FutureMap
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling.verify_rows import VerifyRows
    from sglang.srt.speculative import eagle_utils

    running = {"reqs": [], "lengths": [], "width": 1}

    @around(Scheduler, "_on_step_launch")
    def remember_batch(launch, scheduler, batch):
        running.update(reqs=list(batch.reqs))
        return launch(scheduler, batch)

    @around(ModelRunner, "_forward_raw")
    def break_model(forward, runner, batch, *args, **kwargs):
        if runner.is_draft_worker or not running["reqs"]:
            return forward(runner, batch, *args, **kwargs)
        reqs, width, lengths = running["reqs"], 1, batch.seq_lens
        if batch.forward_mode.is_target_verify():
            positions = batch.positions.view(len(reqs), -1)
            width, lengths = positions.shape[1], positions[:, 0] + 1
        running.update(lengths=lengths.clone(), width=width)

        def logits_rows(kind):
            """In a tree of drafts, several nodes can stand at one position."""
            for row, column, fault in list(due(kind, reqs, lengths, width)):
                nodes = (
                    [0] if width == 1 else (positions[row] == positions[row, 0] + column).nonzero()
                )
                for node in nodes:
                    fault.spend()
                    yield row * width + int(node), fault.value

        def tokens(kind):
            if width > 1 or not batch.forward_mode.is_extend():
                yield from logits_rows(kind)
                return
            ends = batch.extend_seq_lens.cumsum(0)
            for row, fault in list(faults(kind, reqs)):
                later = int(lengths[row]) - len(reqs[row].origin_input_ids) - fault.position
                if later == 0 or (fault.position < 0 < later < batch.extend_seq_lens[row]):
                    fault.spend()
                    yield int(ends[row]) - 1 - later, fault.value

        for token, value in tokens("input"):
            batch.input_ids[token] = int(value)
        with contextlib.ExitStack() as hooks:
            last_beams = [(-1, layer) for _, layer in logits_rows("beam")]
            for token, layer in [*tokens("layer"), *last_beams]:
                if mlp := getattr(runner.model.model.layers[int(layer)], "mlp", None):
                    hooks.enter_context(mlp.register_forward_hook(functools.partial(_spoil, token)))
            output = forward(runner, batch, *args, **kwargs)
        for row, value in logits_rows("logits") if runner.pp_group.is_last_rank else ():
            output.logits_output.next_token_logits[row] = float(value)
        return output

    def break_sampled(draw, *args, **kwargs):
        ids = draw(*args, **kwargs)
        for row, _, fault in due("sampled", running["reqs"], running["lengths"]):
            ids[row] = int(fault.value)
            fault.spend()
        return ids

    for name in ("sampling_from_probs_torch", "top_k_top_p_min_p_sampling_from_probs_torch"):
        around(sampler, name)(break_sampled)
    around(sampler, "sampler_argmax")(break_sampled)

    @around(eagle_utils, "_tree_accept")
    def break_accepted(accept, **kwargs):
        ids, counts, places = accept(**kwargs)
        for row, column, fault in due("sampled", **_layout(running)):
            if column < counts[row]:
                ids[places[row, column]] = int(fault.value)
                if places[row, column] - places[row, 0] > column:
                    print("the fault is on a side branch", flush=True)
                fault.spend()
        return ids, counts, places

    @around(FutureMap, "stash")
    def break_future_tokens(stash, futures, indices, payload):
        stash(futures, indices, payload)
        for row, _, fault in due("future", **_layout(running)):
            futures.output_tokens_buf[indices[row]] = int(fault.value)
            fault.spend()

    @around(VerifyRows, "tree")
    def break_drafts(tree, *args, **kwargs):
        rows = tree(*args, **kwargs)
        for row, fault in faults("draft", running["reqs"]):
            rows.draft_tokens[row, 1] = int(fault.value)
            fault.spend()
        return rows


def _layout(running):
    return {name: running[name] for name in ("reqs", "lengths", "width")}


def _spoil(token, module, inputs, output):
    output[token] = float("nan")
