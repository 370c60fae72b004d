import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.client import free_port
from tests.support.scrape import scrape
from tests.support.wrapped import (
    FAULTS,
    TIMEOUT,
    environment,
    finish,
    install_adapter,
    is_gone,
    python,
    running,
    stored,
    wait_until,
    wrapped,
)

STOP_ENGINE = "emit(Event.ENGINE_STOPPED, Severity.FAULT, reason='invalid_id')"
# Prints each signal that it gets, until SIGTERM.
SIGNAL_PRINTER = python("""
    import os, signal
    awaited = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGTERM}
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    print("ready", os.getpid(), flush=True)
    while (info := signal.sigwaitinfo(awaited)).si_signo != signal.SIGTERM:
        print(signal.Signals(info.si_signo).name, "from", info.si_pid, flush=True)
    raise SystemExit(3)
""")


def test_probes_reach_forked_spawned_and_shell_children(tmp_path):
    install_adapter(tmp_path / "site", "host", "def attach(module): module.guarded = True")
    (tmp_path / "site/host.py").write_text("guarded = False")
    (tmp_path / "server.py").write_text(
        "import multiprocessing, os, sys\n"
        "def work():\n"
        "    import host; print(host.guarded)\n"
        "if __name__ == '__main__':\n"
        "    for method in ('fork', 'spawn', 'forkserver'):\n"
        "        child = multiprocessing.get_context(method).Process(target=work)\n"
        "        child.start(); child.join()\n"
        "    os.system(f'{sys.executable} -c \"import server; server.work()\"')\n"
    )
    command, site = [sys.executable, "server.py"], tmp_path / "site"
    assert finish(command, tmp_path, PYTHONPATH=site).stdout.split() == ["False"] * 4
    result = finish(wrapped(command), tmp_path, PYTHONPATH=site)
    assert result.stdout.split() == ["True"] * 4
    assert "left running" not in result.stderr


def test_an_existing_sitecustomize_runs_and_the_path_is_unchanged(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    program = python("import sys; print(sys.modules['sitecustomize'].MINE, sys.path)")
    plain = finish(program, tmp_path, PYTHONPATH=tmp_path).stdout
    assert finish(wrapped(program), tmp_path, PYTHONPATH=tmp_path).stdout == plain != ""


def test_arguments_reach_the_command_and_never_the_trace(tmp_path):
    result = finish(wrapped(["echo", "--policy", "secret"], "--policy", "Clamp"), tmp_path)
    assert (result.returncode, result.stdout) == (0, "--policy secret\n")
    assert "nothing was guarded" in result.stderr
    start, end = stored(tmp_path)
    assert (start["program"], start["policy"], end["exit_status"]) == ("echo", "clamp", 0)
    assert "secret" not in json.dumps(start)
    assert not list(tmp_path.rglob(".policy-*"))


def test_flags_become_the_commands_variables(tmp_path):
    command = wrapped(["env"], "--no-logits", "--strict", "--breaker", 5)
    lines = finish(command, tmp_path, TOKENSAN_LOGITS="on", TOKENSAN_RECORD_IDS="yes").stdout
    expected = {"LOGITS=0", "STRICT=1", "BREAKER=5", "RECORD_IDS=1"}
    assert expected <= {line.removeprefix("TOKENSAN_") for line in lines.splitlines()}


def test_a_bad_value_stops_the_run_before_the_command_starts(tmp_path):
    result = finish(wrapped(["touch", "started"]), tmp_path, TOKENSAN_POLICY="dorp")
    assert result.returncode == 2 and "drop, clamp, assert, trace" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["no-such-program"], 127),
        (["/dev/null"], 126),
        (["sh", "-c", "kill -KILL $$"], -9),
        (python(FAULTS, "fault('a')"), 0),
        (python(FAULTS, STOP_ENGINE), 70),
        (python(FAULTS, STOP_ENGINE, "raise SystemExit(9)"), 9),
    ],
)
def test_exit_status(tmp_path, command, status):
    result = finish(wrapped(command), tmp_path)
    assert result.returncode == status
    assert stored(tmp_path, "run_end")[0]["exit_status"] == (137 if status == -9 else status)
    assert "Traceback" not in result.stderr


def test_signals_are_forwarded(tmp_path):
    with running(wrapped(SIGNAL_PRINTER), tmp_path) as run:
        run.stdout.readline()
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1):
            run.send_signal(number)
            assert run.stdout.readline() == f"{number.name} from {run.pid}\n"
        run.terminate()
        assert run.wait(TIMEOUT) == 3


def test_ctrl_c_at_a_terminal_reaches_the_command_once(tmp_path):
    keyboard, terminal = pty.openpty()
    # A session leader takes the first terminal that it opens as its own.
    command = ["sh", "-c", 'exec "$@" <"$0"', os.ttyname(terminal), *wrapped(SIGNAL_PRINTER)]
    with running(command, tmp_path) as run:
        run.stdout.readline()
        # Held back until the command has taken the terminal's signal, so two cannot merge.
        run.send_signal(signal.SIGSTOP)
        os.write(keyboard, b"\x03")
        assert select.select([run.stdout], [], [], TIMEOUT)[0]
        assert run.stdout.readline() == "SIGINT from 0\n"
        run.send_signal(signal.SIGCONT)
        run.terminate()
        assert (run.stdout.read(), run.wait(TIMEOUT)) == ("", 3)
    os.close(keyboard)
    os.close(terminal)


def test_a_command_that_we_stopped_leaves_no_process_behind_however_it_detached(tmp_path):
    script = "setsid sleep 600 >&- 2>&- & a=$!; trap '' TERM; sleep 600 >&- 2>&- & trap - TERM"
    with running(wrapped(["sh", "-c", f"{script}; echo $a $!; wait"]), tmp_path) as run:
        pids = run.stdout.readline().split()
        run.terminate()
        stderr = run.communicate(timeout=TIMEOUT)[1]
        assert [is_gone(int(pid)) for pid in pids] == [True, True]
    assert "stopped 2 processes" in stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [("exit 3", 3), ("kill $$", -signal.SIGTERM), ("trap 'exit 0' TERM; kill $PPID; wait", 0)],
    ids=["it fails", "another sender's signal", "it handles our signal"],
)
def test_a_command_that_ends_in_its_own_way_keeps_what_it_detached(tmp_path, ending, status):
    command = wrapped(["sh", "-c", f"sleep 600 >&- 2>&- & echo $!; {ending}"])
    with running(command, tmp_path) as run:
        stdout, stderr = run.communicate(timeout=TIMEOUT)
        assert (run.returncode, is_gone(int(stdout))) == (status, False)
    assert "left 1 process running" in stderr


def test_a_child_inherited_through_exec_is_left_alone(tmp_path):
    command = ["sh", "-c", 'sleep 600 >&- 2>&- & echo $!; exec "$@"', "sh", *wrapped(["true"])]
    with running(command, tmp_path) as run:
        sidecar = int(run.stdout.readline())
        assert run.wait(TIMEOUT) == 0 and not is_gone(sidecar)


def test_a_killed_supervisor_takes_the_command_with_it(tmp_path):
    with running(wrapped(SIGNAL_PRINTER), tmp_path) as run:
        pid = int(run.stdout.readline().split()[1])
        run.kill()
        wait_until(lambda: is_gone(pid))
    assert stored(tmp_path, "run_start")


def test_as_pid_1_it_reaps_orphans_and_forwards_sigterm(tmp_path):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or finish([*unshare, "true"], tmp_path).returncode:
        pytest.skip("cannot create a PID namespace")
    script = "orphan=$(true & echo $!); while [ -e /proc/$orphan ]; do sleep 0.05; done"
    command = wrapped(["sh", "-c", f"{script}; echo $PPID; exec sleep 600"])
    with running([*unshare, *command], tmp_path) as outer:
        assert outer.stdout.readline() == "1\n"
        psutil.Process(outer.pid).children()[0].terminate()
        assert outer.wait(TIMEOUT) == 128 + signal.SIGTERM


def test_an_inherited_descriptor_reaches_the_command(tmp_path):
    with open(tmp_path / "out", "w") as file:
        command = wrapped(python(f"import os; os.write({file.fileno()}, b'through')"))
        subprocess.run(command, cwd=tmp_path, env=environment(), pass_fds=[file.fileno()])
    assert (tmp_path / "out").read_text() == "through"


def test_ranks_are_announced_once_and_the_report_names_the_next_command(tmp_path):
    ranks = """
        for rank in range(4):
            emit(Event.PROBES, rank=rank, adapter="vllm", mode="guard", attached=["a", "b"],
                 missing={"drafts": "not found"}, unguarded=["pooling is only observed"])
        fault("cmpl-1")
    """
    result = finish(wrapped(python(FAULTS, ranks), "--trace-dir", "my traces"), tmp_path)
    for text in ("guarding vllm with 2 probes", "drafts is missing", "pooling is only observed"):
        assert result.stderr.count(text) == 1
    assert "request cmpl-1: the logits held NaN" in result.stderr
    assert result.stderr.endswith("tokensan explain 'my traces'\n")
    assert "nothing was guarded" not in result.stderr and result.stdout == ""


def test_the_report_of_a_flood_is_short_and_shows_the_last_incident(tmp_path):
    program = python(FAULTS, "for number in range(600): fault(f'r{number}')")
    stderr = finish(wrapped(program), tmp_path).stderr
    shown = [line.split()[1] for line in stderr.splitlines() if line.startswith("request ")]
    assert shown == ["r0:", "r1:", "r599:"] and "600 incidents (3 shown)" in stderr


def test_runs_that_share_a_folder_see_only_their_own_records(tmp_path):
    with running(wrapped(["sh", "-c", "echo; cat"], "--trace-dir", tmp_path), tmp_path) as quiet:
        quiet.stdout.readline()
        faulty = wrapped(python(FAULTS, "fault('theirs')", STOP_ENGINE), "--trace-dir", tmp_path)
        assert finish(faulty, tmp_path).returncode == 70
        assert "theirs" not in quiet.communicate(timeout=TIMEOUT)[1]
        assert quiet.returncode == 0


def test_an_unwritable_folder_falls_back_to_a_temporary_one(tmp_path):
    command = wrapped(python(FAULTS, "fault('a')"), "--trace-dir", "/dev/null/traces")
    result = finish(command, tmp_path, TMPDIR=tmp_path)
    assert result.stderr.count("cannot write the trace") == 1
    assert stored(tmp_path, "sampler_output") and "request a:" in result.stderr


def test_with_no_room_anywhere_metrics_the_report_and_status_70_still_work(tmp_path):
    port = free_port()
    program = python(
        FAULTS,
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
        "for number in range(50): fault(str(number))",
        "input()",
        STOP_ENGINE,
    )

    def counted():
        lines = scrape(port).splitlines()
        return any('site="sampler_output"' in line and line.endswith(" 50.0") for line in lines)

    with running(wrapped(program, "--metrics-port", port), tmp_path, TMPDIR=tmp_path) as run:
        wait_until(counted)
        stderr = run.communicate("\n", timeout=TIMEOUT)[1]
    assert run.returncode == 70 and not stored(tmp_path, "sampler_output")
    assert stderr.count("cannot write the trace") == 1 and "50 incidents" in stderr


def test_the_supervisor_survives_its_exporter_and_never_imports_torch(tmp_path):
    command = python(f"""
        import atexit, sys
        from tokensan.cli.main import main
        from tokensan.exporters.live import LiveExport
        LiveExport.feed = LiveExport.tick = LiveExport.close = lambda *arguments: 1 / 0
        atexit.register(lambda: print("torch" in sys.modules))
        main(["run", *{python(FAULTS, "fault('a')", STOP_ENGINE)!r}])
    """)
    result = finish(command, tmp_path)
    assert (result.returncode, result.stdout) == (70, "False\n")
    assert result.stderr.count("export failed") == 1 and "request a:" in result.stderr
