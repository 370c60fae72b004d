"""Has an idle scheduler nap between polls. By itself it spins, on a core that other tests need."""

import time


def install():
    from sglang.srt.managers.scheduler import Scheduler

    Scheduler.maybe_sleep_on_idle = lambda scheduler: time.sleep(0.01)
