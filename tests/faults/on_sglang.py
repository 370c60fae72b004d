"""The kinds on real SGLang. The rig plants a fault wherever a request's id asks for one.

`start(policy, **options)` gives a server.
"""

import contextlib
import re

from tests.faults import score
from tests.faults.score import FAILS, GOES_ON, Answer, Kind, Played, Scene
from tests.real_sglang.servers import V, bystander, request
from tests.real_vllm.other_checkpoints import POSITIONS, gpt2
from tokensan.tracer.records import Cause, Event

WHERE = "SGLang 1.0.1"


def with_fault(fault, logprobs=False, **options):
    return Scene(request(fault, return_logprob=logprobs), options, request())


def context_longer_than_the_position_table():
    variables = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
    asked = request(prompt=list(range(300, 300 + POSITIONS - 2)))
    return Scene(asked, {"model_path": gpt2(), "variables": variables})


_MASKED, _LEAK, _SAMPLER = Cause.ALL_MASKED_LOGITS, Cause.PLACEHOLDER_LEAK, Event.SAMPLER_OUTPUT
_MASKED_ROW = "logits,-inf,2"

# fmt: off
KINDS = {
    Kind(1, "V from a masked row, planted", _SAMPLER, _MASKED, FAILS):
        lambda: with_fault(f"{_MASKED_ROW}@sampled,{V},2", overlap=False),
    Kind(2, "-1 from a masked row, planted", _SAMPLER, _MASKED, FAILS):
        lambda: with_fault(f"{_MASKED_ROW}@sampled,-1,2"),
    Kind(3, "Id 0 from a masked row, planted", Event.LOGITS, _MASKED, FAILS):
        lambda: with_fault(_MASKED_ROW),
    Kind(4, "A future token is not filled, planted", Event.MODEL_INPUTS, _LEAK, FAILS):
        lambda: with_fault("future,-1,2"),
    Kind(5, "Placeholder as next token, planted", Event.EMBEDDING, _LEAK, FAILS):
        lambda: with_fault("input,-1,2"),
    Kind(6, "-1 as a draft, planted", Event.MODEL_INPUTS, _LEAK, GOES_ON):
        lambda: with_fault("draft,-1,0", drafter="EAGLE"),
    Kind(7, "V enters the future tokens, planted", _SAMPLER, _MASKED, FAILS):
        lambda: with_fault(f"{_MASKED_ROW}@sampled,{V},2"),
    Kind(9, "Logprobs index by V, planted", _SAMPLER, _MASKED, FAILS):
        lambda: with_fault(f"{_MASKED_ROW}@sampled,{V},2", logprobs=True, overlap=False),
    Kind(10, "Padded vocabulary, planted", Event.EMBEDDING, Cause.PADDED_VOCAB, FAILS):
        lambda: with_fault(f"input,{V + 10},2", vocab=V + 6),
    Kind(13, "Garbage, planted", _SAMPLER, Cause.GARBAGE_VALUE, FAILS):
        lambda: with_fault(f"sampled,{score.BITS_OF_A_FLOAT},2"),
    Kind(14, "64-bit value, planted", _SAMPLER, Cause.INTEGER_WRAP, FAILS):
        lambda: with_fault(f"sampled,{2**32 + 5},2"),
    Kind(15, "Sampler overruns, planted", _SAMPLER, Cause.SAMPLER_OUT_OF_RANGE, FAILS):
        lambda: with_fault(f"sampled,{V},2"),
    Kind(16, "Position overflow", Event.EMBEDDING, Cause.POSITION_OVERFLOW, FAILS):
        context_longer_than_the_position_table,
    Kind(17, "Bad id in a prompt", Event.PROMPT, Cause.CALLER_SUPPLIED, FAILS):
        lambda: Scene(request(prompt=[5, V]), {}),
}
# fmt: on


def score_kind(kind, start):
    def play(policy, asked, **options):
        with contextlib.closing(start(policy, **options)) as server:
            return _play(server, asked), server.trace.records()

    return score.score_scene(kind, WHERE, KINDS[kind](), play, V)


def _play(server, asked):
    first, last, *replies = server.run(bystander(), request(), *filter(None, [asked]))
    has_no_leak = server.is_idle_with_no_leak()
    if server.has_crashed():
        return Played(crash=re.findall(r"^(\w+Error)\b", server.log.read_text(), re.MULTILINE)[-1])
    answers = [
        Answer(each.token_ids, each.finish["type"] if each.status == 200 else "error", each.message)
        for each in replies
    ]
    victim = answers[0] if answers else score.NO_RIGHT_ANSWER
    return Played(victim, [first.token_ids, last.token_ids], blocks_in_use=int(not has_no_leak))
