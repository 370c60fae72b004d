"""Has vLLM's own loop end a request, as it does when a grammar rejects a token.

That loop also packs logprobs and fills in statistics, so an output made anywhere else would lack
whatever the next release adds.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tokensan.probes import blamed_parameters

# What this calls, as the scheduler's module names it.
NEEDED = (
    "Scheduler._update_request_with_output",
    "RequestStatus.FINISHED_ERROR",
    "Request.is_finished",
    "Request.num_output_tokens",
)


class Failures:
    def __init__(self, scheduler: Any) -> None:
        self.due: dict[str, str] = {}  # the reasons of requests that end at their next output
        self._scheduler = scheduler

    @contextlib.contextmanager
    def ending(self, output: Any) -> Iterator[None]:
        """Fail the requests that are due, if `update_from_output` meets them inside this block."""
        scheduler = self._scheduler
        for row, request_id in enumerate(output.req_ids):
            if request_id in self.due and request_id in scheduler.requests:
                _prepare_row(output, row, scheduler.requests[request_id])
        take_tokens = scheduler._update_request_with_output

        def take_tokens_or_fail(request: Any, *args: Any, **kwargs: Any) -> Any:
            if request.request_id not in self.due:
                return take_tokens(request, *args, **kwargs)
            request.status, request.resumable = type(request.status).FINISHED_ERROR, False
            request.stop_reason = self.due[request.request_id]
            return [], True

        with contextlib.ExitStack() as changes:
            patch = mock.patch.object(scheduler, "_update_request_with_output", take_tokens_or_fail)
            changes.enter_context(patch)
            if (routed_experts := getattr(scheduler, "aux_output_connector", None)) is not None:
                take = routed_experts.take_output  # it would die of a prompt that is half done

                def take_output(request: Any, *args: Any) -> Any:
                    return None if request.request_id in self.due else take(request, *args)

                changes.enter_context(mock.patch.object(routed_experts, "take_output", take_output))
            yield

    def note_outputs(self, outputs: dict[int, Any]) -> None:
        """Give each failure an `error`, which is all that the Rust front end shows a client."""
        for each in (each for batch in outputs.values() for each in batch.outputs):
            if each.request_id in self.due and hasattr(each, "error") and each.finished:
                reason = self.due[each.request_id]
                code = "validation_error" if blamed_parameters(reason) else "tokensan"
                each.error = sys.modules["vllm.outputs"].RequestError(code, reason)
        for request_id in list(self.due):
            request = self._scheduler.requests.get(request_id)
            if request is None or request.is_finished():
                del self.due[request_id]


def _prepare_row(output: Any, row: int, request: Any) -> None:
    """Give a failing request a token, as the loop passes over a row that has none."""
    rows = output.sampled_token_ids = output.sampled_token_ids or [[] for _ in output.req_ids]
    rows[row] = rows[row] or [0]
    for field in ("prompt_logprobs_dict", "prompt_token_id_logprobs_dict"):
        getattr(output, field, {}).pop(request.request_id, None)
    if request.pooling_params is not None:
        # The front end would die on a pooling request's output that has none. One NaN also
        # passes for a score, where an empty tensor would cost `LLM.score` its whole batch.
        output.pooler_output = list(output.pooler_output or [None] * len(rows))
        output.pooler_output[row] = torch.full((1,), torch.nan, device="cpu")
