import json

import pytest

from tokensan.tracer.read import follow
from tokensan.tracer.read.follow import Follower
from tokensan.tracer.records import TRACE_FILE_NAME
from tokensan.tracer.write import trace_file
from tokensan.tracer.write.rotation.rotator import Rotator


def line(step, **fields):
    record = {"v": 1, "event": "site", "severity": "fault", "run_id": "r", "step": step, **fields}
    return json.dumps(record).encode() + b"\n"


def steps(follower):
    return [record["step"] for record in follower.poll()]


@pytest.mark.parametrize("name", ["", TRACE_FILE_NAME])
def test_rotation_neither_loses_nor_repeats_a_record(tmp_path, name):
    follower, seen = Follower(tmp_path / name), []
    for step in range(300):
        trace_file.append(tmp_path, line(step, kept=step < 3))
        Rotator(max_bytes=4000).rotate(tmp_path)
        if step % 13 == 0:
            seen += steps(follower)
    assert seen + steps(follower) == list(range(300))
    latecomer = steps(Follower(tmp_path / name))
    assert latecomer[:3] == [0, 1, 2] and latecomer[-1] == 299 and len(latecomer) < 50


def test_half_a_line_waits_for_its_end_and_junk_is_counted(tmp_path):
    path = tmp_path / "pod.log"
    follower = Follower(path)
    assert steps(follower) == []
    with path.open("wb", buffering=0) as file:
        file.write(b"junk\n" + line(1)[:9])
        assert steps(follower) == []
        file.write(line(1)[9:])
    assert (steps(follower), follower.skipped) == ([1], 1)


def test_a_run_folder_that_appears_later_is_followed(tmp_path):
    follower = Follower(tmp_path)
    assert steps(follower) == []
    (tmp_path / "run").mkdir()
    trace_file.append(tmp_path / "run", line(1))
    assert steps(follower) == [1]


def test_earlier_records_can_be_left_out_and_truncation_is_noticed(tmp_path):
    trace_file.append(tmp_path, line(1))
    follower = Follower(tmp_path, from_start=False)
    trace_file.append(tmp_path, line(2))
    assert steps(follower) == [2]
    (tmp_path / TRACE_FILE_NAME).write_bytes(line(3))
    assert steps(follower) == [3]


def test_a_long_backlog_comes_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "_BYTES_PER_POLL", 100)
    (tmp_path / TRACE_FILE_NAME).write_bytes(b"".join(map(line, range(20))))
    follower = Follower(tmp_path)
    seen = steps(follower)
    assert len(seen) < 20
    while follower.behind:
        seen += steps(follower)
    assert seen == list(range(20))
