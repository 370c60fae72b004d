"""Takes the parts of tokensan that TAKEN_OUT names out of a server, as the server starts."""

import os
import runpy
from pathlib import Path

from sglang_rig.faults import around

_SHARED = Path(__file__).parents[3] / "real_vllm/inside/without.py"


def install():
    from sglang.srt.managers.scheduler import Scheduler

    @around(Scheduler, "run_event_loop")
    def take_out(run, *args):
        if "TAKEN_OUT" in os.environ:
            runpy.run_path(str(_SHARED))["take_out"]()
        return run(*args)
