"""Rotation keeps what matters, loses nothing uncounted, and never holds up the serving thread."""

import fcntl
import json
import os
import re
import signal
import threading
import time
from collections import Counter

import pytest

from tests.support.bare_guard import configured
from tests.support.traces import hop, jsonl, outcome, tokensan
from tests.support.wrapped import FAULTS, TIMEOUT, finish, python, running, stored, wrapped
from tokensan.tracer.records import TRACE_FILE_NAME, Event, Severity
from tokensan.tracer.write import trace_file, writer
from tokensan.tracer.write.rotation import rotator
from tokensan.tracer.write.rotation.rotator import Rotator

CAP = 100_000


def fault(request, cause="nan_logits"):
    common = {"request_id": request, "engine_request_id": request, "cause": cause}
    writer.emit(Event.SAMPLER_OUTPUT, Severity.FAULT, value=9, bound=9, stack=[], **common)
    writer.emit(Event.OUTCOME, Severity.FAULT, outcome="request_failed", **common)


def incidents(folder):
    return json.loads(tokensan("explain", folder, "--json").stdout)["incidents"]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize(("cause", "rotates"), [("caller_supplied", False), ("nan_logits", True)])
def test_a_flood_of_callers_mistakes_is_counted_and_rotates_nothing(tmp_path, cause, rotates):
    with configured(tmp_path, trace_max_mb=CAP / 1e6):
        for number in range(500):
            fault(str(number), cause)
        writer.flush()
    assert bool(stored(tmp_path, Event.DELETED)) == rotates
    counts = [each for each in stored(tmp_path, Event.REPEATS) if each["site"] == Event.OUTCOME]
    gone = sum(each["incidents"] for each in stored(tmp_path, Event.DELETED))
    assert len(stored(tmp_path, Event.OUTCOME)) + sum(c["count"] for c in counts) + gone == 500


def test_a_flood_from_ever_new_processes_displaces_no_other_cause(tmp_path):
    """Each process has an allowance of its own, and marks its first incident as one to keep."""
    real = {100: "garbage_value", 300: "nan_logits", 301: "nan_logits", 500: "nan_logits"}
    for number in range(900):
        name, fields = str(number), {"cause": real.get(number, "caller_supplied")}
        fields |= {"pid": number, "severity": "fault", "kept": number not in real}
        lines = jsonl([hop(request=name, **fields), outcome(request=name, **fields)])
        trace_file.append(tmp_path, lines.encode())
        Rotator(CAP).rotate(tmp_path)
        assert size_of(tmp_path) <= CAP
    left = {int(each["request_id"]) for each in incidents(tmp_path)}
    assert {0, *real, 899} <= left and len(left) < 100
    (tally,) = stored(tmp_path, Event.DELETED)
    assert tally["causes"] == {"caller_supplied": 900 - len(left)}


def test_a_first_incident_that_is_larger_than_the_cap_stays_without_its_prompt(tmp_path):
    prompt = {"prompt_token_ids": [7] * CAP}
    trace_file.append(tmp_path, jsonl([hop(**prompt), outcome()]).encode())
    Rotator(CAP).rotate(tmp_path)
    assert size_of(tmp_path) <= CAP
    assert [each["outcome"] for each in incidents(tmp_path)] == ["request_failed"]


@pytest.mark.parametrize("obstacle", ["the file's lock", "the folder's lock", "a slow rotation"])
def test_the_serving_thread_never_waits(tmp_path, monkeypatch, obstacle):
    go_on, serving, sleep, choose = threading.Event(), threading.get_ident(), time.sleep, []
    naps, real_choose = [], rotator.choose

    def slow_choose(*arguments):
        choose.append(threading.get_ident())
        go_on.wait(TIMEOUT if choose[-1] != serving else 0)
        return real_choose(*arguments)

    monkeypatch.setattr(rotator, "choose", slow_choose)
    monkeypatch.setattr(time, "sleep", lambda t: (naps.append(threading.get_ident()), sleep(t)))
    with configured(tmp_path, trace_max_mb=CAP / 1e6):
        fault("first")
        held = os.open(tmp_path / TRACE_FILE_NAME if "file" in obstacle else tmp_path, os.O_RDONLY)
        if "lock" in obstacle:
            fcntl.flock(held, fcntl.LOCK_EX)
        for number in range(200):
            fault(str(number))
        assert serving not in naps + choose
        assert size_of(tmp_path) > CAP  # so a rotation is due, and could not be done
        os.close(held)
        go_on.set()
        writer.flush()
    assert choose and size_of(tmp_path) <= CAP


def test_a_process_that_ends_does_what_a_killed_one_left_undone(tmp_path):
    lines = jsonl(hop(request=str(number)) for number in range(600))
    (tmp_path / "recovered_chain_trace.000001.jsonl").write_text(lines)
    with configured(tmp_path, trace_max_mb=CAP / 1e6):
        fault("last")
        assert size_of(tmp_path) > CAP
        writer.flush()
    assert size_of(tmp_path) <= CAP


MANY = """
import os
for child in "abc":
    if not os.fork():
        for number in range(300):
            fault(f"{child}{number}", stack=["x" * 2000] * 3)
        os._exit(0)
for child in "abc":
    os.wait()
"""


def test_processes_that_write_during_rotations_lose_nothing_uncounted(tmp_path):
    finish(python(FAULTS, MANY), tmp_path, TOKENSAN_TRACE_DIR=tmp_path, TOKENSAN_TRACE_MAX_MB=1)
    Rotator(1_000_000).rotate(tmp_path)
    events = Counter(record["event"] for record in stored(tmp_path))
    (tally,) = stored(tmp_path, Event.DELETED)
    # A process that ends in the middle of a rotation may have counted a file that is still there.
    assert events[Event.OUTCOME] + tally["incidents"] >= 900 > events[Event.OUTCOME]


ROTATING = """
from tokensan.tracer.write.writer import flush
print(flush=True); input()
for number in range(900):
    fault(str(number), cause)
    flush()
print(flush=True)
"""


@pytest.mark.parametrize("cause", ["nan_logits", "caller_supplied"])
def test_the_last_line_counts_every_incident_of_files_that_came_and_went(tmp_path, cause):
    command = wrapped(python(FAULTS, f"cause = {cause!r}", ROTATING), "--trace-max-mb", 0.1)
    with open(tmp_path / "log", "w") as log:
        shell = ["sh", "-c", f'exec "$@" 2>{log.name}', "sh"]
        with running([*shell, *command], tmp_path) as run:
            run.stdout.readline()
            run.send_signal(signal.SIGSTOP)
            print(file=run.stdin, flush=True)
            run.stdout.readline()
            run.send_signal(signal.SIGCONT)
            assert run.wait(TIMEOUT) == 0
    assert stored(tmp_path, Event.DELETED) and not list(tmp_path.rglob(".unread-*"))
    assert re.search(
        r"^tokensan: 900 incidents \(3 shown.*\n\Z", (tmp_path / "log").read_text(), re.M
    )
