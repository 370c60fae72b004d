"""Lets requests that are sent side by side reach the scheduler in the same steps in every run.

`@wave,size,order,join` in an id holds the request until `size` of them are there, and then for
`join` passes of the scheduler's loop. A fourth number is the pass at which its client leaves.
"""

import re

from sglang_rig.faults import around


def install():
    from sglang.srt.environ import envs
    from sglang.srt.managers import scheduler
    from sglang.srt.managers.io_struct import AbortReq
    from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver

    held, passes = [], {}

    @around(SchedulerRequestReceiver, "_pull_raw_reqs")
    def hold(pull, receiver):
        if (arrived := pull(receiver)) is None:
            return None
        held.extend(each for each in arrived if _plan(each))
        if held and len(held) == _plan(held[0])[0]:
            for req in sorted(held, key=_plan):
                _, _, join, *leave = _plan(req)
                passes.setdefault(join, []).append(req)
                for when in leave:
                    passes.setdefault(when, []).append(AbortReq(rid=req.rid))
            held.clear()
        due, later = passes.pop(0, []), {when - 1: reqs for when, reqs in passes.items()}
        passes.clear()
        passes.update(later)
        return [each for each in arrived if not _plan(each)] + due

    @around(scheduler.Scheduler, "run_event_loop")
    def read_switches(run, *args):
        """SGLang reads them on import, which a forked server has behind it."""
        scheduler.TEST_RETRACT = envs.SGLANG_TEST_RETRACT.get()
        scheduler.TEST_RETRACT_INTERVAL = envs.SGLANG_TEST_RETRACT_INTERVAL.get()
        return run(*args)


def _plan(message):
    is_request = type(message).__name__.startswith("Tokenized")
    found = is_request and re.search(r"@wave,([\d,]+)", getattr(message, "rid", None) or "")
    return found and [int(each) for each in found[1].split(",")]
