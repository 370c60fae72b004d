"""The kinds and the look-alikes on real vLLM. A fault is `planted` where no request provokes it.

`start(runner, policy, environment, **options)` gives an offline engine in a rig.
"""

import contextlib

from tests.faults import score
from tests.faults.score import FAILS, GOES_ON, Answer, Kind, Played, Scene
from tests.real_vllm.checkpoints import SMALL_VOCAB as V
from tests.real_vllm.drafter_checkpoints import eagle_with_its_own_table
from tests.real_vllm.engines import EngineDied
from tests.real_vllm.other_checkpoints import POSITIONS, gpt2, llava
from tests.real_vllm.rig import V1_17, V2_36
from tests.real_vllm.traffic import bystander, planted, trigger_a, trigger_b, trigger_c, victim
from tokensan.tracer.records import Cause, Event

WATCHERS = "tests.faults.vllm_watchers"


def picture():
    return victim(prompt="what is <image> here", image="red")


def with_fault(kind, value, at=2, **options):
    return Scene(planted(kind, value, at), options, victim())


def masked_row_giving(value):
    return trigger_b(temperature=0) | {"vllm_xargs": planted("sampled", value, 0)["vllm_xargs"]}


def marker_at_a_text_only_drafter():
    return Scene(picture(), {"model": llava()}, picture(), {"drafter": "eagle"})


def added_token_at_a_drafter():
    request = victim(prompt=[300, V + 5, 301])
    drafter = {"drafter": "eagle", "speculation": {"model": eagle_with_its_own_table(V)}}
    return Scene(request, {"vocab": 2 * V}, request, drafter)


def context_longer_than_the_position_table():
    options = {"model": gpt2(), "environment": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}}
    return Scene(victim(prompt=list(range(300, 300 + POSITIONS - 2))), options)


def penalties_over_leftover_placeholders():
    request = victim(embeds=32, repetition_penalty=1.2)
    return Scene(request, {"enable_prompt_embeds": True}, dict(request), needs_history=True)


_MASKED, _LEAK, _SAMPLER = Cause.ALL_MASKED_LOGITS, Cause.PLACEHOLDER_LEAK, Event.SAMPLER_OUTPUT
_DRAFT, _RECOVERED = {"drafter": "draft_model"}, Event.RECOVERED
_SYNC_EAGLE = {"drafter": "eagle", "async_scheduling": False}

# fmt: off
KINDS = {
    Kind(1, "V from a masked row", _RECOVERED, _MASKED, FAILS):
        (V1_17, lambda: Scene(trigger_a(), _DRAFT)),
    Kind(2, "-1 from a masked row, planted", _SAMPLER, _MASKED, FAILS):
        (V2_36, lambda: Scene(masked_row_giving(-1), {})),
    Kind(3, "Id 0 from a masked row", Event.LOGITS, _MASKED, FAILS):
        (V2_36, lambda: Scene(trigger_b(temperature=0), {})),
    Kind(4, "Placeholders reach penalties", Event.PENALTIES, _LEAK, GOES_ON):
        (V1_17, penalties_over_leftover_placeholders),
    Kind(5, "Placeholder as next token, planted", Event.EMBEDDING, _LEAK, FAILS):
        (V2_36, lambda: with_fault("input", -1)),
    Kind(6, "-1 as a draft, planted", Event.EMBEDDING, _LEAK, GOES_ON):
        (V2_36, lambda: with_fault("draft", -1, drafter="eagle", drafts=2)),
    Kind(7, "V enters the token table", _RECOVERED, _MASKED, FAILS):
        (V1_17, lambda: Scene(trigger_a(), {"drafter": "eagle"})),
    Kind(8, "An emptied row hangs, planted", _RECOVERED, Cause.NAN_LOGITS, FAILS):
        (V1_17, lambda: Scene(trigger_c(), _SYNC_EAGLE, is_first=True)),
    Kind(9, "Logprobs index by V", _RECOVERED, _MASKED, FAILS):
        (V1_17, lambda: Scene(trigger_a(logprobs=1), _DRAFT)),
    Kind(10, "Padded vocabulary, planted", Event.EMBEDDING, Cause.PADDED_VOCAB, FAILS):
        (V2_36, lambda: with_fault("input", V + 10, vocab=V + 6)),
    Kind(11, "Drafter lacks the token", Event.EMBEDDING, Cause.DRAFT_VOCAB_MISMATCH, GOES_ON):
        (V1_17, added_token_at_a_drafter),
    Kind(12, "Marker reaches the drafter", Event.EMBEDDING, Cause.MULTIMODAL_MARKER, GOES_ON):
        (V1_17, marker_at_a_text_only_drafter),
    Kind(13, "Garbage, planted", _SAMPLER, Cause.GARBAGE_VALUE, FAILS):
        (V2_36, lambda: with_fault("sampled", score.BITS_OF_A_FLOAT)),
    Kind(14, "64-bit value, planted", _SAMPLER, Cause.INTEGER_WRAP, FAILS):
        (V2_36, lambda: with_fault("sampled", 2**32 + 5)),
    Kind(15, "Sampler overruns, planted", _SAMPLER, Cause.SAMPLER_OUT_OF_RANGE, FAILS):
        (V2_36, lambda: with_fault("sampled", V)),
    Kind(16, "Position overflow", Event.EMBEDDING, Cause.POSITION_OVERFLOW, FAILS):
        (V1_17, context_longer_than_the_position_table),
    Kind(17, "Negative id in a prompt", Event.PROMPT, Cause.CALLER_SUPPLIED, FAILS):
        (V1_17, lambda: Scene(victim(prompt=[5, -(2**40)], detokenize=False), {})),
}
# fmt: on


def score_kind(kind, start):
    runner, set_scene = KINDS[kind]
    scene = set_scene()

    def play(policy, request, **options):
        with contextlib.closing(start(runner, policy, **options)) as engine:
            if scene.needs_history and request is scene.faulty:
                engine.run(bystander(), bystander(), bystander())
            return _play(engine, request, 0 if scene.is_first else 1), engine.trace.records()

    return score.score_scene(kind, _where(runner), scene, play, V)


def _play(engine, request, row):
    batch = [bystander(), bystander(prompt="another")]
    batch[row:row] = filter(None, [request])
    try:
        samples = engine.run(*batch)
    except EngineDied as death:
        return Played(crash=death.kind)
    answer = score.NO_RIGHT_ANSWER
    if request:
        own = samples.pop(row)
        answer = Answer(own.token_ids, own.finish_reason, own.stop_reason)
    return Played(answer, [each.token_ids for each in samples], engine.call("blocks_in_use"))


def _watch(engine, watcher, *requests):
    engine.call(f"{WATCHERS}:{watcher}")
    samples = engine.run(*requests)
    assert all(sample.finish_reason for sample in samples)
    return engine, engine.call(f"{WATCHERS}:count")


def past_num_sampled(start):
    return _watch(start(drafter="eagle"), "unwritten_slots", bystander())


def penalty_padding(start):
    penalised = bystander(prompt="short", presence_penalty=0.5, repetition_penalty=1.2)
    return _watch(start(), "penalty_padding", bystander(), penalised)


def masked_markers(start):
    return _watch(start(model=llava()), "markers", bystander(), picture())


def ids_of_another_shard(start):
    return _watch(start(tensor_parallel_size=2), "ids_outside_the_shard", bystander())


def ids_with_no_text(start):
    """They earn a notice, which is what is counted here, and no incident."""
    engine = start(vocab=2 * V)
    (sample,) = engine.run(victim(temperature=100, seed=0, max_tokens=12))
    notices = score.report_of(engine.trace.records())["notices"]
    assert [notice["cause"] for notice in notices] == [Cause.BEYOND_TOKENIZER]
    return engine, sum(token >= V for token in sample.token_ids)


def stale_ids(start):
    engine = start()
    engine.call(f"{WATCHERS}:negative_ids")
    engine.call("tests.real_vllm.inside.warm_up:dummy_run_over_stale_ids")
    return engine, engine.call(f"{WATCHERS}:count")


def nan_in_the_warm_up(start):
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 32}
    spoil = "tests.real_vllm.inside.warm_up:spoil_logits_while_warming_up"
    engine = start(environment={"CPU_RIG_WARM_UP": "1"}, before_start=spoil, **small)
    engine.run(bystander())
    return engine, engine.log.read_text().count("warming up with NaN logits")


LOOK_ALIKES = {
    "Unwritten memory past num_sampled": (V2_36, past_num_sampled),
    "V as the padding of penalty tensors": (V1_17, penalty_padding),
    "Multimodal markers under the engine's mask": (V1_17, masked_markers),
    "Ids outside this rank's shard": (V1_17, ids_of_another_shard),
    "Ids past the tokenizer (a notice)": (V1_17, ids_with_no_text),
    "Stale ids in a dummy run": (V1_17, stale_ids),
    "NaN logits in the warm-up": (V1_17, nan_in_the_warm_up),
}


def score_look_alike(name, start):
    runner, show = LOOK_ALIKES[name]
    engine, occurrences = show(lambda **options: start(runner, "drop", **options))
    return score.count_alarms(name, _where(runner), occurrences, engine.trace.records())


def _where(runner):
    return f"vLLM {runner.rig.version}"
