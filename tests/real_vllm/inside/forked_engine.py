"""Runs in a rig, under a `ForkServer`: one offline `LLM`.

Its connection sends any number of ("module:function", keyword arguments). Each function is called
with the `LLM` first.
"""

import os
import pkgutil
import traceback

PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "cpu_rig.worker",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.qwen3",
    "compressed_tensors",
    # Each engine would import these as it starts, which takes up to 1.5 s.
    "vllm.compilation.backends",
    "vllm.entrypoints.common.cli_args",
]


def preload():
    for name in PRELOADED:
        try:
            __import__(name)
        except ModuleNotFoundError as error:
            if not name.startswith(error.name):  # Some are not in every version.
                raise


def main(connection, options):
    from vllm import LLM

    os.chdir(os.environ["CPU_RIG_SCRATCH"])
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
