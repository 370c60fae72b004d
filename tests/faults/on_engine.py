"""Plays a scene on the built-in engine, in a process of its own, and scores it."""

import contextlib
import tempfile
import threading
from pathlib import Path

from tqdm import tqdm

from tests.faults import score
from tests.faults.engine_scenes import KINDS, LOOK_ALIKES, STEP_TOKENS
from tests.faults.models import VOCAB_SIZE
from tests.faults.score import Answer, Played
from tests.support.engine import listen, new_engine, new_request
from tests.support.forked import forked
from tokensan.engine.errors import RequestError
from tokensan.engine.scheduling.request import Output

WHERE = "built-in engine"
VICTIM = "victim"
PROMPTS = ("Once upon a time", "The quick brown fox")
COMPARED_TOKENS = 24  # of each bystander
JOINS_AT, STEP_LIMIT = 2, 80  # a victim that is still running at the limit never ends


def score_kind(kind, **variables):
    scene = KINDS[kind]
    clean, unguarded = forked(without_and_with_mistake, scene).result
    run = forked(with_mistake, scene, policy="drop", **variables)
    greedy = scene().victim["temperature"] == 0
    return score.judge(
        kind,
        WHERE,
        run.records,
        unguarded=score.symptom(unguarded, clean),
        contained=score.is_contained(
            run.result, clean, kind.fate, vocab_size=VOCAB_SIZE, greedy=greedy
        ),
        is_victim=lambda incident: incident["request_id"] == VICTIM,
    )


def score_look_alike(name):
    run = forked(count_look_alikes, LOOK_ALIKES[name], policy="drop")
    return score.count_alarms(name, WHERE, run.result, run.records)


def without_and_with_mistake(set_scene):
    scene = set_scene()
    with _engine(scene.model) as engine:
        clean = play(engine, scene.victim)
    return clean, with_mistake(set_scene)


def with_mistake(set_scene):
    with staged(scene := set_scene()) as engine:
        return play(engine, scene.victim)


def count_look_alikes(set_scene):
    scene, counts = set_scene(), []
    ((point, count),) = scene.count.items()
    with staged(scene) as engine:
        listen(engine, **{point: lambda *arguments: counts.append(int(count(*arguments)))})
        played = play(engine, scene.victim)
    assert played.crash is None and played.victim.finish_reason is not None, played
    return sum(counts)


@contextlib.contextmanager
def staged(scene):
    with contextlib.ExitStack() as stack:
        for patch in scene.patches:
            stack.enter_context(patch)
        yield stack.enter_context(_engine(scene.model, scene.drafter, scene.parts))


@contextlib.contextmanager
def _engine(model, drafter=None, parts=None):
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = {"draft_model": drafter and drafter(folder), "device": "cpu", "num_blocks": 128}
        yield new_engine(model(folder), parts, max_num_batched_tokens=STEP_TOKENS, **options)


def play(engine, victim, compared=COMPARED_TOKENS):
    """The victim joins two bystanders, which outlast it and are then aborted."""
    endless = {"temperature": 0, "ignore_eos": True, "max_tokens": None}
    bystanders = [
        Output(new_request(engine, endless | {"prompt": prompt}, "bystander")) for prompt in PROMPTS
    ]
    try:
        faulty = Output(new_request(engine, victim, VICTIM))
    except RequestError as error:
        faulty = Output(None, finish_reason="error", stop_reason=str(error))
    try:
        _step_until_done(engine, bystanders, faulty, compared)
    except Exception as error:
        return Played(crash=type(error).__name__)
    pool = engine.scheduler.pool
    return Played(
        Answer(faulty.token_ids, faulty.finish_reason, faulty.stop_reason),
        [output.token_ids[:compared] for output in bystanders],
        pool.num_blocks - pool.num_free,
    )


def _step_until_done(engine, bystanders, faulty, compared):
    whole = {output.request: output for output in (*bystanders, faulty)}
    for output in bystanders:
        engine.scheduler.add(output.request)
    for step in range(STEP_LIMIT):
        if step == JOINS_AT and faulty.request:
            engine.scheduler.add(faulty.request)
        for output in engine.step():
            whole[output.request].extend(output)
        if faulty.finish_reason and all(len(each.token_ids) >= compared for each in bystanders):
            break
    for output in bystanders:
        engine.scheduler.abort(output.request.id)
    for _ in range(2):  # the step in flight, and the verdicts that come with it
        engine.step()
