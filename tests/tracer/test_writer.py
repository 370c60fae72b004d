import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import tracemalloc
from collections import Counter

import pytest

from tests.support.wrapped import FAULTS, finish, python, running, stored, wait_until, wrapped
from tokensan.tracer.read.follow import Follower
from tokensan.tracer.records import COMMON_FIELDS, TRACE_FILE_NAME, Event, Severity
from tokensan.tracer.settings import settings
from tokensan.tracer.write import flood, writer
from tokensan.tracer.write.writer import emit

CHAIN = (Event.RECOVERED, Event.NEXT_TOKEN, Event.OUTCOME)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENSAN_TRACE_DIR", str(tmp_path / "trace"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(writer, "_warned", set())
    settings.cache_clear()
    yield tmp_path / "trace"
    writer.flush()
    settings.cache_clear()


def incident(request, cause="nan_logits"):
    for event in CHAIN:
        emit(event, Severity.FAULT, request_id=request, engine_request_id=request, cause=cause)


def chains(records):
    return Counter(record["request_id"] for record in records if record["event"] in CHAIN)


def test_a_record_has_the_common_fields_then_its_own_in_a_private_file(folder):
    emit(Event.EMBEDDING, Severity.FAULT, value=-1, rows=5)
    [record] = stored(folder)
    assert list(record)[: len(COMMON_FIELDS) + 1] == [*COMMON_FIELDS, "rows"]
    assert (record["pid"], record["policy"], record["value"]) == (os.getpid(), "drop", -1)
    assert record["stack"][-1].startswith(__file__)
    assert folder.stat().st_mode & 0o077 == (folder / TRACE_FILE_NAME).stat().st_mode & 0o077 == 0


def test_every_folder_that_is_made_on_the_way_is_private(tmp_path):
    finish(wrapped(["sh", "-c", "true"]), tmp_path)
    top = tmp_path / "tokensan-traces"
    assert [path.stat().st_mode & 0o777 for path in (top, *top.iterdir())] == [0o700, 0o700]


def test_a_request_that_goes_on_gives_away_only_its_first_id_past_the_table(folder):
    for step, value in enumerate([500, 501, 502, 500]):
        fields = {"value": value, "bound": 100, "input_ids": [value], "max": value, "step": step}
        emit(Event.EMBEDDING, Severity.FAULT, request_id="a", cause="caller_supplied", **fields)
    shown = [(each["value"], each["max"], each["input_ids"]) for each in stored(folder)]
    assert shown == [(500, 500, [500]), (None, None, None), (None, None, None), (500, 500, [500])]


def test_odd_values_still_give_one_line_of_strict_json(folder):
    emit("odd", request_id="a\n\x1b[2J\ud800", numbers=(float("nan"), 1.5), path=folder)
    [record] = stored(folder)
    assert (record["numbers"], record["path"]) == (["nan", 1.5], str(folder))
    assert (folder / TRACE_FILE_NAME).read_text("ascii").removesuffix("\n").isprintable()


def test_a_record_that_cannot_be_written_warns_and_does_not_raise(capsys):
    loop = []
    loop.append(loop)
    assert emit("odd", loop=loop)["event"] == "odd"
    assert "record was lost: RecursionError" in capsys.readouterr().err


def test_an_incident_prints_its_first_hop_and_its_outcome(capsys):
    incident("a")
    printed = [json.loads(line)["event"] for line in capsys.readouterr().err.splitlines()]
    assert printed == [Event.RECOVERED, Event.OUTCOME]


def test_stderr_is_rate_limited_but_shows_a_new_cause(capsys, folder):
    for number in range(200):
        incident(str(number))
    incident("new", cause="placeholder_leak")
    printed = chains(map(json.loads, capsys.readouterr().err.splitlines()))
    assert flood.ECHO_BURST <= len(printed) < 100
    assert set(printed.values()) == {2} and "new" in printed
    assert len(chains(stored(folder))) == 201


@pytest.mark.parametrize("supervisor", [None, "key another-host @address"])
def test_with_no_supervisor_near_the_writer_says_what_is_guarded(capsys, monkeypatch, supervisor):
    if supervisor:
        monkeypatch.setenv("TOKENSAN_SUPERVISOR", supervisor)
    for rank in (0, 1):
        missing = {"drafts": "not found\x1b[2J"}
        emit(Event.PROBES, rank=rank, adapter="vllm", attached=["a", "b"], missing=missing)
    guarding, warning = capsys.readouterr().err.splitlines()
    assert guarding.startswith("tokensan: guarding vllm with 2 probes, policy drop; trace in /")
    assert warning == r"tokensan: warning: probe drafts is missing: not found\x1b[2J"


def test_a_torn_last_line_does_not_spoil_the_next_record(folder):
    folder.mkdir()
    (folder / TRACE_FILE_NAME).write_text('{"v": 1, "eve')
    emit("next")
    assert json.loads((folder / TRACE_FILE_NAME).read_text().splitlines()[1])["event"] == "next"


def test_a_vanished_folder_is_made_again_with_one_warning(folder, capsys):
    emit("first")
    for event in ("second", "third"):
        shutil.rmtree(folder)
        emit(event)
        assert stored(folder, event)
    assert capsys.readouterr().err.count("vanished and") == 1


@pytest.mark.parametrize("trouble", ["not a folder", "full"])
def test_records_go_to_a_temporary_folder_with_one_warning(folder, tmp_path, capsys, trouble):
    if trouble == "full":
        folder.mkdir()
        (folder / TRACE_FILE_NAME).symlink_to("/dev/full")
    else:
        folder.touch()
    incident("a")
    [fallback] = tmp_path.glob("tokensan-*")
    assert chains(stored(fallback)) == {"a": 3}
    assert capsys.readouterr().err.count(f"writing to {fallback} instead") == 1


def test_a_stuck_lock_holder_does_not_stall_the_writer(folder):
    emit("first")
    with open(folder / TRACE_FILE_NAME) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        emit("second")
    assert stored(folder, "second")


def test_a_flood_is_counted_in_whole_incidents(folder, monkeypatch):
    monkeypatch.setattr(flood, "INCIDENT_BURST", 50)
    for number in range(1000):
        incident(str(number))
    incident("new", cause="placeholder_leak")
    wait_until(lambda: (folder / TRACE_FILE_NAME).read_text().count(Event.REPEATS) >= 3)
    writer.flush()
    written = chains(stored(folder))
    assert 50 <= len(written) < 500 and set(written.values()) == {3} and "new" in written
    counted = Counter()
    for record in stored(folder, Event.REPEATS):
        counted[record["site"]] += record["count"]
    assert counted == dict.fromkeys(CHAIN, 1001 - len(written))


def test_a_request_that_faults_at_every_step_still_gets_its_outcome(folder):
    for step in range(100):
        emit(Event.LOGITS, Severity.FAULT, engine_request_id="a", step=step)
    emit(Event.OUTCOME, Severity.FAULT, engine_request_id="a")
    writer.flush()
    assert len(stored(folder, Event.LOGITS)) == flood.RECORDS_PER_SITE
    assert sum(r["count"] for r in stored(folder, Event.REPEATS)) == 100 - flood.RECORDS_PER_SITE
    assert stored(folder, Event.OUTCOME)


def test_memory_stays_flat_in_a_flood():
    gate, sizes = flood.FloodGate(), []
    hop = {"event": Event.LOGITS, "severity": Severity.FAULT, "cause": "nan_logits"}
    tracemalloc.start()
    for batch in range(3):
        for number in range(8000):
            gate.judge(hop | {"engine_request_id": f"{batch}-{number}"})
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] < 1.25 * sizes[1]


MANY_WRITERS = """
import os, threading
def write(name):
    for number in range(100):
        fault(f"{name}-{number}", padding=["x" * 1000] * 5)
emit("before_fork")
children = []
for child in "abc":
    if pid := os.fork():
        children.append(pid)
        continue
    threads = [threading.Thread(target=write, args=(child + t,)) for t in "01"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    os._exit(0)
for pid in children:
    os.waitpid(pid, 0)
"""


def test_lines_of_many_processes_and_threads_never_interleave(folder, tmp_path):
    finish(python(FAULTS, MANY_WRITERS), tmp_path, TOKENSAN_TRACE_DIR=folder)
    records = stored(folder, Event.SAMPLER_OUTPUT)
    assert len({record["request_id"] for record in records}) == len(records) == 600


def test_the_cap_holds_across_processes_and_the_first_chain_survives(folder, tmp_path):
    program = python(FAULTS, "fault('first', cause='garbage_value')", MANY_WRITERS, "fault('last')")
    finish(program, tmp_path, TOKENSAN_TRACE_DIR=folder, TOKENSAN_TRACE_MAX_MB=0.5)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 500_000
    requests = Counter(record["request_id"] for record in stored(folder))
    assert requests["first"] == requests["last"] == 2
    assert len(requests) < 100


def test_every_record_written_before_a_sigkill_is_readable(folder, tmp_path):
    program = python(FAULTS, "for n in range(10**9): fault(str(n)); print(n, flush=True)")
    with running(program, tmp_path, TOKENSAN_TRACE_DIR=folder) as process:
        for _ in range(50):
            process.stdout.readline()
        process.kill()
        process.wait()
    with contextlib.closing(Follower(folder)) as follower:
        requests = Counter(record["request_id"] for record in follower.poll())
    assert all(requests[str(number)] == 2 for number in range(50))
