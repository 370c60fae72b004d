"""Has a process that waits for another rank nap. By itself it spins, on that rank's core."""

import time


def install():
    from vllm.distributed.device_communicators import shm_broadcast

    shm_broadcast.sched_yield = lambda: time.sleep(0.002)
