"""Has vLLM compute a request again, and throw away what its steps in flight return."""

import inspect
import time
from typing import Any


class Preemptions:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        parameters = inspect.signature(scheduler._preempt_request).parameters
        self._drops_stale_output = "drop_stale_output" in parameters
        self.stale: dict[str, int] = {}  # the last step whose output a request must not get

    def preempt(self, request: Any, last_step: int) -> bool:
        """Preempt as `reset_prefix_cache` does. Returns False if the request waits with blocks."""
        scheduler = self._scheduler
        if request in scheduler.running:
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
        elif request.status.name != "PREEMPTED":
            return False
        if self._drops_stale_output:
            request.drop_stale_output = True
        else:
            request.num_output_placeholders = 0
            scheduler.prev_step_scheduled_req_ids.discard(request.request_id)
            self.stale[request.request_id] = last_step
        return True

    def hide_stale_rows(self, scheduler_output: Any, step: int) -> None:
        """Unschedule preempted requests, so that an older `update_from_output` skips their rows."""
        if stale := self.stale:
            scheduled = scheduler_output.num_scheduled_tokens
            scheduler_output.num_scheduled_tokens = {
                request_id: count
                for request_id, count in scheduled.items()
                if stale.get(request_id, 0) < step
            }
            self.stale = {each: last for each, last in stale.items() if last > step}
