"""`explain --check` exits 0 only if it has seen everything, and else says what it has not."""

import shutil
import tempfile

import pytest

from tests.support.traces import at, explain, hop, jsonl, record, tokensan
from tests.support.wrapped import FAULTS, finish, python, running, wrapped
from tokensan.tracer.records import TRACE_FILE_NAME, Event

GUARD = 'emit(Event.PROBES, adapter="toy", mode="guard", attached=["sampler"])'
PLUGIN = "from tokensan.probes.attaching import activation; activation.activate_as_plugin()"
TRACE = ("--trace-dir", "trace")


@pytest.fixture(autouse=True)
def in_a_place_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


def doubts(*arguments):
    """What the check could not see, which is nothing if it passes."""
    result = tokensan("explain", "--check", *arguments)
    said = result.stderr.partition("Error: ")[2]
    assert result.exit_code == (2 if said else 0)
    return said


def a_run(run_id, start, end=None, attached=("sampler",)):
    own = {"run_id": run_id, "host": "here", "pid": 1}
    records = [record(Event.RUN_START, time=at(start), **own)]
    records.append(record(Event.PROBES, time=at(start), attached=list(attached), **own))
    return records + [record(Event.RUN_END, time=at(end or 0), **own)] * (end is not None)


def test_a_run_in_which_nothing_was_guarded_fails_even_beside_a_guarded_one(tmp_path):
    finish(wrapped(python(FAULTS, GUARD), *TRACE), tmp_path)
    assert doubts("trace") == ""
    finish(wrapped(["true"], *TRACE, "--run-id", "bare"), tmp_path)
    for mode in ([], ["--json"]):
        assert "nothing was guarded in run bare" in doubts("trace", *mode)
    assert "nothing was guarded in 1 run" in doubts("trace", "--markdown")


@pytest.mark.parametrize("text", ["", "tokensan: warning: something else\n"])
def test_input_that_names_no_probe_fails(tmp_path, text):
    (tmp_path / "server.log").write_text(text)
    assert "nothing here says what was guarded" in doubts("server.log")


@pytest.mark.parametrize("is_supervised", [True, False])
def test_a_run_passes_while_it_lives_and_after_its_end_but_not_once_killed(tmp_path, is_supervised):
    program = python(PLUGIN, FAULTS, GUARD, "print(flush=True); input()")
    command = wrapped(program) if is_supervised else program
    for name in ("ended", "killed"):
        with running(command, tmp_path, TOKENSAN_POLICY="drop", TOKENSAN_TRACE_DIR=name) as run:
            run.stdout.readline()
            assert doubts(name) == ""
            if name == "ended":
                run.communicate("\n")
    assert doubts("ended") == ""
    assert "was cut short" in doubts("killed")
    plain = tokensan("explain", "killed")
    assert plain.exit_code == 0 and "was cut short" in plain.stdout


def test_the_end_of_a_run_does_not_bring_back_a_folder_that_the_program_removed(tmp_path):
    program = python(PLUGIN, "import shutil; shutil.rmtree('trace')")
    done = finish(program, tmp_path, TOKENSAN_POLICY="drop", TOKENSAN_TRACE_DIR="trace")
    assert done.returncode == 0 and not (tmp_path / "trace").exists()


@pytest.mark.parametrize(
    ("records", "since", "status"),
    [
        (a_run("a", 0) + a_run("b", 10, 30), 5, 2),
        (a_run("a", 0) + a_run("b", 10, 30), 20, 0),
        (a_run("a", 0) + a_run("a", 10, 30), 5, 2),
        (a_run("a", 0, 8, attached=()) + a_run("b", 10, 30), 5, 2),
        (a_run("a", 0, 8, attached=()) + a_run("b", 10, 30), 9, 0),
        (a_run("a", 0, 8), 9, 2),
        ([*a_run("a", 0, 30), record(Event.DELETED, time=at(10), count=2, incidents=1)], 5, 2),
        ([*a_run("a", 0, 30), record(Event.DELETED, time=at(10), count=2, incidents=1)], 20, 0),
    ],
)
def test_only_a_gap_in_the_period_counts(records, since, status):
    assert explain(records, "--check", "--since", at(since)).exit_code == status


def test_a_request_may_be_among_those_that_were_only_counted():
    counted = record(Event.REPEATS, site="sampler_output", site_severity="fault", count=3)
    assert explain([hop()], "--check", "--request", "other").exit_code == 0
    result = explain([hop(), counted], "--check", "--request", "other")
    assert result.exit_code == 2 and "3 fault records were only counted" in result.stderr


def test_the_live_file_alone_is_not_the_whole_trace(tmp_path):
    (tmp_path / TRACE_FILE_NAME).write_text(jsonl(a_run("a", 0, 8)))
    assert doubts(TRACE_FILE_NAME) == ""
    (tmp_path / "recovered_chain_trace.000001.jsonl").write_text(jsonl([hop()]))
    assert "the trace has 1 more file" in doubts(TRACE_FILE_NAME)


BLOCKED = """
import os
live = "trace/recovered_chain_trace.jsonl"
os.rename(live, "aside"); os.symlink("/dev/full", live)
fault("unseen")
os.replace("aside", live)
"""
NO_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); fault('unseen')"


def test_records_in_the_fallback_folder_are_pointed_to_also_on_another_machine(tmp_path):
    finish(wrapped(python(FAULTS, GUARD, BLOCKED), *TRACE), tmp_path)
    (fallback,) = (tmp_path / "tmp").iterdir()
    assert f"went to {fallback}, which was not read" in doubts("trace")
    assert tokensan("explain", "--check", "trace", fallback).exit_code == 1
    assert "was not read" not in tokensan("explain", "trace", fallback).stdout
    shutil.rmtree(fallback)
    assert "which was not read" in doubts("trace")


def test_a_run_that_never_reached_its_folder_is_found(tmp_path):
    finish(wrapped(python(FAULTS, GUARD), "--trace-dir", "traces/clean"), tmp_path)
    (tmp_path / "traces/file").touch()
    assert doubts("traces") == ""
    finish(wrapped(python(FAULTS, "fault('unseen')"), "--trace-dir", "traces/file/run"), tmp_path)
    (fallback,) = (tmp_path / "tmp").iterdir()
    assert f"went to {fallback}" in doubts("traces")
    assert f"went to {fallback}" in doubts("traces/file/run")
    assert doubts("traces/clean") == ""


def test_records_that_were_stored_nowhere_are_missed(tmp_path):
    finish(wrapped(python(FAULTS, GUARD, NO_ROOM), *TRACE), tmp_path)
    assert "are lost" in doubts("trace")
