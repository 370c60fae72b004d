"""What the check of the weights costs in vLLM, beside the loading of the same weights.

    python -m benchmarks.weights

The checkpoint is in the page cache, so loading is as fast as it gets.
"""

import contextlib
import re
import tempfile
import time
from typing import Any

ROUNDS = 3


def seconds_of_a_check(llm: Any) -> float:
    """Runs in the rig."""
    from tests.real_vllm.inside.offline import model_runner

    started = time.perf_counter()
    model_runner(llm).tokensan_weights.note("reload")
    return time.perf_counter() - started


def main() -> None:
    import torch

    from benchmarks.timing import hardware, print_table
    from tests.differential import prose
    from tests.real_vllm.engines import Engine, ForkServer
    from tests.real_vllm.rig import V2_36

    options, rows = {"model": prose.trained_model(), "dtype": "bfloat16"}, []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(ForkServer(V2_36.rig, folder, wrapped=True)) as parent,
    ):
        for _ in range(ROUNDS):
            with contextlib.closing(Engine(parent, "drop", **options)) as engine:
                check = engine.call("benchmarks.weights:seconds_of_a_check")
                (load,) = re.findall(r"Model loading took .* ([\d.]+) s", engine.log.read_text())
            rows.append([f"{float(load):.2f}", f"{check:.3f}", f"{check / float(load):.1%}"])
    print(hardware(torch.device("cpu")))
    print_table(f"{prose.DENSE}, bfloat16", ["Loading, s", "The check, s", "Share"], rows)


if __name__ == "__main__":
    main()
