"""Checks the ids of a step's output as the scheduler will get them: in lists on the host."""

import functools
import operator
import sys
from typing import Any

from tokensan.probes.adapters.vllm.requests import client_id
from tokensan.probes.guard.sites import Site
from tokensan.probes.guard.step import Step
from tokensan.tracer.records import Cause, Event
from tokensan.tracer.settings import settings
from tokensan.tracer.write.writer import emit

_REMEMBERED_REQUESTS = 4096


class OutputIds:
    def __init__(self, site: Site, vocab_size: int) -> None:
        self.tokenizer_size = sys.maxsize  # only the scheduler has a tokenizer, and tells it
        self._site = site
        self._vocab_size = vocab_size
        self._told_of_no_text: set[str] = set()

    def check(self, step: Step, output: Any) -> bool:
        """Repair bad ids in place. Returns whether there may be new verdicts."""
        rows = output.sampled_token_ids or ()
        ids: list[int] = functools.reduce(operator.iadd, rows, [])  # twice as fast as `chain`
        if not ids or (min(ids) >= 0 and max(ids) < min(self._vocab_size, self.tokenizer_size)):
            return False
        for request_id, row in zip(output.req_ids, rows, strict=False):
            is_bad = step.check_host_ids(self._site, request_id, row, self._vocab_size)
            if not is_bad and row and max(row) >= self.tokenizer_size:
                self._notice_no_text(step, request_id, max(row))
        return True

    def _notice_no_text(self, step: Step, request_id: str, value: int) -> None:
        """An id past the tokenizer but inside the vocabulary is safe, and decodes to nothing."""
        if request_id in self._told_of_no_text:
            return
        if len(self._told_of_no_text) > _REMEMBERED_REQUESTS:
            self._told_of_no_text.clear()
        self._told_of_no_text.add(request_id)
        emit(
            Event.STEP_OUTPUT,
            request_id=client_id(request_id),
            engine_request_id=request_id,
            step=step.number,
            value=value if settings().record_ids else None,
            cause=Cause.BEYOND_TOKENIZER,
            function=self._site.function,
            tokenizer_size=self.tokenizer_size,
        )
