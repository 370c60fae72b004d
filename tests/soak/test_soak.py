"""Mixed traffic, a tenth of it faulty, against a wrapped server that has a defect.

`make soak` shows what each test prints: those are the figures of docs/faults.md.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.soak.client import send
from tests.soak.traffic import draw_calls
from tests.support.engine import server

pytestmark = pytest.mark.timeout(0)  # the soak has a deadline of its own, which grows with it

FINISHED = ("stop", "length")
FLAT_MEGABYTES = 8  # what the allocator may add in the second half


def ends(pairs):
    return dict(Counter(reply.end for _, reply in pairs))


def test_unguarded_the_same_traffic_kills_the_server(model, flags, tmp_path):
    calls = [replace(call, hang_up_after=None) for call in draw_calls(200, seed=0)]
    with server(model, tmp_path, *flags) as running, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda call: send(running.port, call), calls))
        assert running.process.wait(120) == 70
    assert "IndexError" in running.log.read_text()
    assert any(not call.cause and r.end == "failed" for call, r in zip(calls, replies, strict=True))


def test_no_bystander_is_harmed(soak):
    bystanders, compared = soak.pairs(faulty=False), 0
    for call, reply in bystanders:
        assert reply.end in (*FINISHED, "hung up"), (call, reply)
        if (clean := soak.clean_tokens.get(call.name)) is not None:
            clean = clean if reply.end in FINISHED else clean[: len(reply.token_ids)]
            assert reply.token_ids == clean, call
            compared += len(clean)
    print(f"bystanders: {ends(bystanders)}; {compared} greedy tokens equal a clean run's")


def test_every_faulty_request_fails_unless_its_client_has_gone(soak):
    faulty = soak.pairs(faulty=True)
    for call, reply in faulty:
        assert reply.end == "hung up" or reply.error.startswith("tokensan: "), (call, reply)
    print(f"faulty: {ends(faulty)}")


def test_incidents_name_exactly_the_faulty_requests(soak):
    named = {incident["request_id"]: incident for incident in soak.incidents}
    assert len(named) == len(soak.incidents)
    for call, reply in soak.pairs(faulty=True):
        incident = named.pop(call.client_id, None)
        if incident is None:
            assert reply.end == "hung up", call  # before it came to its fault
        else:
            assert incident["cause"] == call.cause
            # Its row may have been cut after a valid token, and its client gone by the next step.
            assert incident["outcome"] == "request_failed" or reply.end == "hung up"
    assert named == {}
    print(f"incidents: {dict(Counter(incident['cause'] for incident in soak.incidents))}")


def test_nothing_is_left_behind(soak):
    assert (soak.health["requests"], soak.health["blocks_in_use"]) == (0, 0)
    assert soak.exit_status == 0


def test_memory_is_flat(soak):
    for name, samples in soak.megabytes.items():
        print(f"{name}, MB resident at each tenth: {' '.join(f'{mb:.1f}' for mb in samples)}")
        assert samples[-1] - samples[len(samples) // 2 - 1] < FLAT_MEGABYTES


def test_the_traffic_did_exercise_the_engine(soak):
    usages = [reply.usage for reply in soak.replies if reply.usage]
    drafts = [usage["completion_tokens_details"] for usage in usages]
    counts = {
        "preemptions": soak.health["preemptions"],
        "cached tokens": sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages),
        "accepted drafts": sum(each["accepted_prediction_tokens"] for each in drafts),
        "rejected drafts": sum(each["rejected_prediction_tokens"] for each in drafts),
        "hang-ups": sum(reply.end == "hung up" for reply in soak.replies),
        "ids out of range": sum(incident["value"] is not None for incident in soak.incidents),
    }
    print(counts)
    assert all(counts.values())
