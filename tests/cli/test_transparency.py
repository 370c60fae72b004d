"""A wrapped command ends as it does unwrapped: the same status, and the same stdout."""

import os
import shlex
import signal

import pytest

from tests.support.wrapped import (
    FAULTS,
    TIMEOUT,
    finish,
    python,
    running,
    stored,
    wrapped,
)

EXITS_3 = ["sh", "-c", "echo out; sleep 0.2; exit 3"]
FAULTY = python(FAULTS, "import os; fault('a'); print('out', flush=True); os._exit(3)")
# Shell lines in which "$@" is the command.
STATES = {
    "plain": '"$@"',
    "stderr's reader has gone": '"$@" 2> >(true)',
    "both readers have gone": 'set -o pipefail; "$@" 2>&1 | true',
    "stderr is closed": '"$@" 2>&-',
    "stderr is full": '"$@" 2>/dev/full',
    "stdin is closed": '"$@" <&-',
    "the folder is gone": 'mkdir gone; cd gone; rmdir ../gone; "$@"',
    "signals are ignored": "trap '' INT HUP CHLD; \"$@\"",
}


def ending(command, folder):
    done = finish(command, folder, TMPDIR=folder)
    return done.returncode, done.stdout


@pytest.mark.parametrize("command", [EXITS_3, FAULTY], ids=["clean", "faulty"])
@pytest.mark.parametrize("state", STATES)
def test_over_stream_states(tmp_path, state, command):
    if state == "both readers have gone":
        command = ["sh", "-c", "sleep 0.3; exit 3"]  # one that writes would race the reader
    shell = ["bash", "-c", STATES[state], "bash"]
    assert ending([*shell, *wrapped(command)], tmp_path) == ending([*shell, *command], tmp_path)


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "USR1", "ALRM", "ABRT", "RTMIN"])
def test_over_signals(tmp_path, name):
    def signalled(command):
        with running(command, tmp_path) as process:
            line = process.stdout.readline()
            process.send_signal(signal.Signals[f"SIG{name}"])
            return process.wait(TIMEOUT), line

    command = ["sh", "-c", "ulimit -c 0; echo ready; exec sleep 60"]
    assert signalled(wrapped(command)) == signalled(command)


@pytest.mark.parametrize("name", ["KILL", "SEGV"])
def test_a_command_that_dies_of_its_own_signal(tmp_path, name):
    command = ["sh", "-c", f"ulimit -c 0; kill -{name} $$"]
    assert ending(wrapped(command), tmp_path) == ending(command, tmp_path)


def test_a_script_with_no_interpreter_line_runs(tmp_path):
    (tmp_path / "start").write_text("echo $1; exit 4")
    (tmp_path / "start").chmod(0o700)
    assert ending(wrapped(["./start", "out"]), tmp_path) == (4, "out\n")


def test_ctrl_c_stops_a_shell_loop(tmp_path):
    body = shlex.join(wrapped(["sh", "-c", "echo ready; exec sleep 60"]))
    with running(["bash", "-c", f"for i in 1 2; do {body}; done"], tmp_path) as shell:
        shell.stdout.readline()
        os.killpg(shell.pid, signal.SIGINT)  # as the terminal does
        assert (shell.stdout.read(), shell.wait(TIMEOUT)) == ("", -signal.SIGINT)


@pytest.mark.parametrize("command", [["vllm serve m --api-key SECRET"], ["KEY=SECRET", "vllm"]])
def test_a_command_line_given_as_the_program_stays_out_of_the_trace(tmp_path, command):
    assert finish(wrapped(command), tmp_path).returncode == 127
    assert stored(tmp_path, "run_start") and "SECRET" not in str(stored(tmp_path))
