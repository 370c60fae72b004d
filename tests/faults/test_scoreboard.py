"""The rows of `make faults` that need no vLLM. tests/real_vllm/test_scoreboard.py has the rest."""

import functools
import os

import pytest

from tests.faults import on_engine, on_transformers, on_vllm, score
from tests.faults.engine_scenes import KINDS, LOOK_ALIKES
from tests.faults.models import ADDED_TOKENS, is_about_the_overflow
from tests.support.forked import forked
from tests.support.host_reads import HostReads
from tests.support.traces import explain

score_on_engine = functools.cache(on_engine.score_kind)


def label(kind):
    return f"{kind.number} {kind.name}"


def numbered(number):
    return next(kind for kind in KINDS if kind.number == number)


def test_every_kind_has_a_row():
    kinds = [*KINDS, *on_transformers.KINDS, *on_vllm.KINDS]
    assert {kind.number for kind in kinds} == set(range(1, 18))


@pytest.mark.parametrize("kind", KINDS, ids=label)
def test_a_fault_that_harms_the_engine_is_named_and_contained(kind):
    result = score_on_engine(kind)
    assert result.misses == [], result.report


def test_a_miss_shows_as_a_miss():
    blind = on_engine.score_kind(numbered(3), TOKENSAN_LOGITS="0")
    assert blind.misses == list(score.CHECKS)


@pytest.mark.parametrize("kind", on_transformers.KINDS, ids=label)
def test_a_fault_in_generate_is_named_at_its_line(kind):
    result = on_transformers.score_kind(kind)
    assert result.misses == [], result.report


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_occurs_and_raises_no_alarm(name):
    result = on_engine.score_look_alike(name)
    assert result.occurrences > 0
    assert result.false_alarms == 0


@pytest.mark.parametrize(
    ("number", "says", "never"),
    [
        (2, "first in a live row", "vocabulary's size"),
        (3, "forbids a stop token", "stop_token_ids and"),
        (6, "a draft slot still held", "in flight was never filled"),
        (10, "the logits are wider than the vocabulary", "no crash"),
        (13, "read as the float32", "logits"),
        (15, "from healthy logits", "masked"),
    ],
)
def test_the_report_says_what_was_seen_and_no_more(number, says, never):
    report = " ".join(score_on_engine(numbered(number)).report.split())
    assert says in report and never not in report


@pytest.mark.parametrize("kind", [*map(numbered, (1, 4, 5, 7, 11, 13))], ids=label)
def test_trace_lets_the_engine_die_and_foretells_what_drop_does(kind):
    run = forked(on_engine.with_mistake, KINDS[kind], policy="trace")
    assert run.result.crash == "IndexError"
    (incident,) = score.report_of(run.records)["incidents"]
    found = (incident["origin"], incident["cause"], incident["outcome"])
    assert found == (kind.origin, kind.cause, "engine_stopped")
    promise = "only this request fails" if kind.fate == score.FAILS else "the request goes on"
    assert f"with policy drop {promise}" in explain(run.records).stdout


def prompt_of_added_tokens():
    scene = KINDS[numbered(11)]()
    scene.victim = scene.victim | {"prompt": list(ADDED_TOKENS[:4])}
    return scene


def test_of_the_ids_past_a_drafters_table_only_the_first_is_recorded():
    weight, hop = forked(on_engine.with_mistake, prompt_of_added_tokens, policy="drop").hops
    assert is_about_the_overflow(weight)
    assert {*hop["input_ids"], hop["min"], hop["max"]} == {ADDED_TOKENS[0], None}


def play_and_watch_reads(set_scene):
    """In few steps, as Triton's interpreter is slow."""
    with on_engine.staged(scene := set_scene()) as engine, HostReads() as reads:
        return on_engine.play(engine, scene.victim, compared=4), reads.places


@pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="needs Triton's interpreter")
def test_the_device_path_gives_the_same_result_and_reads_no_tensor_on_the_host():
    kind = numbered(1)
    direct, device = (
        forked(play_and_watch_reads, KINDS[kind], policy="drop", TOKENSAN_BACKEND=backend)
        for backend in ("torch", "triton")
    )
    (expected, direct_reads), (played, device_reads) = direct.result, device.result
    assert direct_reads and device_reads == []
    assert played == expected
    (incident,) = score.report_of(device.records)["incidents"]
    assert (incident["origin"], incident["cause"]) == (kind.origin, kind.cause)
