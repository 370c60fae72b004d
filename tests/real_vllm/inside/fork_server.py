"""Runs in a rig: imports vLLM once, then forks an offline `LLM` for each connection.

A connection sends (log path, environment, LLM arguments), then any number of
("module:function", keyword arguments). Each function is called with the `LLM` first.
"""

import gc
import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from socket import AF_UNIX, socket

PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "cpu_rig.worker",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.qwen3",
    "compressed_tensors",
]


def serve_engine(connection):
    from vllm import LLM

    log, environment, options = connection.recv()
    os.setpgid(0, 0)
    connection.send(os.getpid())
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(environment)
    if settings := sys.modules.get("tokensan.tracer.settings"):
        settings.settings.cache_clear()
    try:
        if before_start := options.pop("before_start", None):
            pkgutil.resolve_name(before_start)()
        llm = LLM(**options)
        connection.send((None, None))
        while True:
            function, arguments = connection.recv()
            connection.send((None, pkgutil.resolve_name(function)(llm, **arguments)))
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        connection.send((type(error).__name__, traceback.format_exc()))


def main():
    listener = socket(AF_UNIX)
    listener.bind("socket")  # Relative, as a socket's path must be short.
    listener.listen()
    for name in PRELOADED:
        try:
            __import__(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            try:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                serve_engine(Connection(client.detach()))
            finally:
                os.killpg(os.getpid(), signal.SIGKILL)  # With its workers, if it has any.
        client.close()


if __name__ == "__main__":
    main()
