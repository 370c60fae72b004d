"""Imports an engine or PyTorch once, and forks a process for each test that needs one.

multiprocessing's forkserver runs only the tests' own Python, and only once. A rig has another
Python, and needs one parent under `tokensan run` and one without.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path


class ForkServer:
    """Calls a module's `preload()` once, and its `main(connection, *arguments)` in each child.

    `python` is the command of an interpreter. Other keywords go to `Popen`.
    """

    def __init__(self, python, module, log=None, **options):
        self.log = log
        self._orders, theirs = socket.socketpair()
        # Children would inherit a PYTHONPATH, and with it the checkout's folder names.
        code = f"import sys; sys.path.append({str(Path(__file__).resolve().parents[2])!r}); "
        code += f"from {__name__} import _serve; _serve({module!r})"
        with theirs, open(log, "wb") if log else contextlib.nullcontext() as output:
            options |= {"stdin": theirs, "stdout": output, "stderr": output}
            self._process = subprocess.Popen([*python, "-c", code], **options)

    def fork(self, log, variables, *arguments):
        """Gives the child's process id, which is also its group's, and a connection to it."""
        ours, theirs = Pipe()
        try:
            with theirs:
                socket.send_fds(self._orders, [b"."], [theirs.fileno()])
            ours.send_bytes(pickle.dumps((log, variables, arguments)))
            return ours.recv(), ours
        except (EOFError, OSError):
            output = self.log.read_text() if self.log else "see its stderr"
            raise RuntimeError(f"the fork server gave no child:\n{output}") from None

    def close(self):
        self._orders.close()
        self._process.wait()


def kill_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _serve(module):
    orders = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    program = importlib.import_module(module)
    program.preload()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while received := socket.recv_fds(orders, 1, 1)[1]:
        with Connection(*received) as connection:
            if os.fork() == 0:
                orders.close()
                _be_the_child(program, connection)
    os._exit(0)


def _be_the_child(program, connection):
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        log, variables, arguments = connection.recv()
        connection.send(os.getpid())
        for stream in (1, 2) if log else ():
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        os.environ.update(variables)
        if settings := sys.modules.get("tokensan.tracer.settings"):
            settings.settings.cache_clear()
        program.main(connection, *arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        kill_group(os.getpid())  # With its workers, if it has any.
