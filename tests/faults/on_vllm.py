"""The kinds and the look-alikes whose mechanism only vLLM has. Nothing in vLLM is swapped.

`start(runner, policy, environment, **options)` gives an offline engine in a rig.
"""

from tests.faults import score
from tests.faults.score import FAILS, GOES_ON, Answer, Kind, Played
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.engines import EngineDied
from tests.real_vllm.other_checkpoints import POSITIONS, gpt2, llava
from tests.real_vllm.rig import V1_17, V2_35
from tests.real_vllm.traffic import bystander, victim
from tokensan.tracer.records import Cause, Event

WATCHERS = "tests.faults.vllm_watchers"


def picture():
    return victim(prompt="what is <image> here", image="red")


def marker_at_a_text_only_drafter():
    """The victim, the options of a sound engine, and those that bring the fault."""
    return picture(), {"model": llava()}, {"drafter": "eagle"}


def context_longer_than_the_position_table():
    options = {"model": gpt2(), "environment": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}}
    return victim(prompt=list(range(300, 300 + POSITIONS - 2))), options, {}


KINDS = {
    Kind(12, "Marker reaches the drafter", Event.EMBEDDING, Cause.MULTIMODAL_MARKER, GOES_ON): (
        marker_at_a_text_only_drafter
    ),
    Kind(16, "Position overflow", Event.EMBEDDING, Cause.POSITION_OVERFLOW, FAILS): (
        context_longer_than_the_position_table
    ),
}


def score_kind(kind, start):
    faulty, sound, mistake = KINDS[kind]()
    stock = start(V1_17, **sound)
    clean = _play(stock, faulty if mistake else victim())
    unguarded = _play(start(V1_17, **sound, **mistake) if mistake else stock, faulty)
    engine = start(V1_17, "drop", **sound, **mistake)
    played = _play(engine, faulty)
    return score.judge(
        kind,
        _where(V1_17),
        engine.trace.records(),
        unguarded=score.symptom(unguarded, clean),
        contained=score.is_contained(played, clean, kind.fate, vocab_size=SMALL_VOCAB, greedy=True),
        is_victim=lambda incident: incident["request_id"] == faulty["request_id"],
    )


def _play(engine, faulty):
    try:
        first, sample, last = engine.run(bystander(), faulty, bystander(prompt="another"))
    except EngineDied as death:
        return Played(crash=death.kind)
    answer = Answer(sample.token_ids, sample.finish_reason, sample.stop_reason)
    return Played(answer, [first.token_ids, last.token_ids], engine.call("blocks_in_use"))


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
    engine = start(vocab=2 * SMALL_VOCAB)
    (sample,) = engine.run(victim(temperature=100, seed=0, max_tokens=12))
    notices = score.report_of(engine.trace.records())["notices"]
    assert [notice["cause"] for notice in notices] == [Cause.BEYOND_TOKENIZER]
    return engine, sum(token >= SMALL_VOCAB for token in sample.token_ids)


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
    "Unwritten memory past num_sampled": (V2_35, past_num_sampled),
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
