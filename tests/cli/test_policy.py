import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.wrapped import python, running, stored, wrapped
from tokensan.cli.policy import policy
from tokensan.tracer.policies import Policy
from tokensan.tracer.settings import Settings, settings
from tokensan.tracer.write import switch

# A server that takes one step for each line it is sent.
SERVER = python("""
    import sys
    from tokensan.probes.attaching.activation import activate_as_plugin
    from tokensan.tracer.write.switch import current_policy
    activate_as_plugin()
    for line in sys.stdin:
        print(current_policy(), flush=True)
""")


def step(server):
    print(file=server.stdin, flush=True)
    return server.stdout.readline().strip()


def command(*arguments):
    return CliRunner().invoke(policy, list(map(str, arguments)), env={"TOKENSAN_TRACE_DIR": None})


@pytest.fixture
def this_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENSAN_TRACE_DIR", str(tmp_path))
    settings.cache_clear()
    held = switch.hold_switch(settings())
    yield switch.switch_path(settings())
    os.close(held)
    settings.cache_clear()


@pytest.mark.parametrize("server_command", [wrapped(SERVER), SERVER], ids=["run", "plugin"])
def test_the_next_step_uses_the_new_policy_and_records_it(tmp_path, monkeypatch, server_command):
    monkeypatch.chdir(tmp_path)
    with running(server_command, tmp_path, TOKENSAN_POLICY="clamp") as server:
        assert step(server) == "clamp"
        assert "switched from clamp to drop" in command(" Drop").output
        assert [step(server), step(server)] == ["drop", "drop"]
    [record] = stored(tmp_path, "policy_switch")
    assert (record["previous"], record["policy"]) == ("clamp", "drop")


def test_a_killed_runs_switch_is_dead_even_to_a_run_of_the_same_id(tmp_path):
    same = {"TOKENSAN_POLICY": "drop", "TOKENSAN_RUN_ID": "same", "TOKENSAN_TRACE_DIR": tmp_path}
    with running(SERVER, tmp_path, **same) as server:
        step(server)
        command("trace", "--trace-dir", tmp_path)
        assert step(server) == "trace"
        server.send_signal(signal.SIGKILL)
        server.wait()
    assert "no running server" in command("clamp", "--trace-dir", tmp_path).output
    with running(SERVER, tmp_path, **same) as server:
        assert step(server) == "drop"


def test_it_says_when_there_is_no_server_or_no_such_policy(tmp_path):
    result = command("drop", "--trace-dir", tmp_path / "missing")
    assert result.exit_code == 1 and "no running server" in result.output
    result = command("dorp")
    assert result.exit_code == 2 and "drop, clamp, assert, trace" in result.output


def test_of_several_servers_only_the_named_one_is_switched(tmp_path, this_run):
    other = Settings(trace_dir=tmp_path, run_id="other")
    held = switch.hold_switch(other)
    assert "--run-id" in command("trace", "--trace-dir", tmp_path).output
    assert command("trace", "--trace-dir", tmp_path, "--run-id", "other").exit_code == 0
    assert switch.read_switch(switch.switch_path(other)) is Policy.TRACE
    assert switch.current_policy() is Policy.DROP
    os.close(held)


def test_steps_do_not_read_the_file(this_run, monkeypatch):
    reads = []
    monkeypatch.setattr(switch, "LOOK_SECONDS", 3600)
    monkeypatch.setattr(switch, "read_switch", lambda path: reads.append(path) or Policy.DROP)
    for _ in range(1000):
        switch.current_policy()
    assert reads == [this_run]


@pytest.mark.parametrize(
    ("content", "mode", "expected"),
    [(b"trace\n", 0o600, "trace"), (b"trace\n", 0o666, "drop"), (b"\xff\n", 0o600, "drop")],
)
def test_a_switch_that_is_garbled_or_open_to_others_is_ignored(this_run, content, mode, expected):
    this_run.write_bytes(content)
    this_run.chmod(mode)
    assert switch.current_policy() == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as a second user needs root")
def test_another_user_is_refused():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        config = Settings(trace_dir=Path(folder))
        held = switch.hold_switch(config)
        os.seteuid(65534)
        try:
            result = command("trace", "--trace-dir", folder)
        finally:
            os.seteuid(0)
        assert result.exit_code == 1 and "only the user who owns" in result.output
        assert switch.read_switch(switch.switch_path(config)) is Policy.DROP
        os.close(held)


@pytest.mark.parametrize("server_command", [wrapped(SERVER), SERVER], ids=["run", "plugin"])
def test_a_server_follows_a_file_that_is_swapped_as_a_configmap_is(tmp_path, server_command):
    def publish(content):
        (tmp_path / "next").write_bytes(content)
        (tmp_path / "next").replace(tmp_path / "policy")
        time.sleep(switch.LOOK_SECONDS)

    publish(b"\xef\xbb\xbfTrace\r\n")
    variables = {"TOKENSAN_POLICY_FILE": tmp_path / "policy", "TOKENSAN_TRACE_DIR": tmp_path / "t"}
    with running(server_command, tmp_path, **variables) as server:
        assert step(server) == "trace"
        publish(b"clamp")
        assert step(server) == "clamp"
        assert f"policy clamp, from {tmp_path}" in command("--trace-dir", tmp_path / "t").output
        assert "write drop there" in command("drop", "--trace-dir", tmp_path / "t").output
        publish(b"dorp")
        assert step(server) == "clamp"
        assert "cannot follow" in server.communicate()[1]


def test_with_no_argument_it_shows_the_policy_in_force(this_run):
    switch.write_switch(this_run, Policy.CLAMP)
    assert command("--trace-dir", this_run.parent).output.endswith(": policy clamp\n")
