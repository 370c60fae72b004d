"""The V1 runner's two async write paths, which fill the last step's ids into host history.

Both are checked before they write, so a fork that also writes its token table is covered too.
"""

from typing import Any

from tokensan.probes import PLACEHOLDER, Call, Event, Site, Step
from tokensan.probes.adapters.vllm.runners.worker import Worker, in_step

OUTPUT_IDS = Site(Event.ASYNC_OUTPUT, "InputBatch.update_async_output_token_ids")
DRAFT_IDS = Site(Event.ASYNC_DRAFTS, "InputBatch.update_async_spec_token_ids", drafter=True)


@in_step
def output_ids(call: Call, worker: Worker, step: Step) -> None:
    batch = call["self"]
    histories = batch.sampling_metadata.output_token_ids
    if batch.sampled_token_ids_cpu is None or not histories:
        return
    waiting = [
        (index, request_id, row)
        for index, request_id in enumerate(batch.req_ids)
        if (row := batch.prev_req_id_to_index.get(request_id)) is not None
        and histories[index][-1:] == [PLACEHOLDER]
    ]
    if not waiting:
        return
    batch.async_copy_ready_event.synchronize()  # the function itself is about to
    rows = batch.sampled_token_ids_cpu.tolist()
    changed = False
    for index, request_id, row in waiting:
        ids = rows[row]
        count = (*ids, PLACEHOLDER).index(PLACEHOLDER, 1)
        live = ids[:count]
        if min(live) < 0 or max(live) >= worker.vocab_size:
            if worker.previous_step is not None:  # so that the chain begins where the id was born
                worker.session.read(worker.previous_step)
            fields = _history_fields(batch, index, histories[index])
            step.check_host_ids(
                OUTPUT_IDS, request_id, live, worker.vocab_size, padding=ids[count:],
                num_sampled_ids=count, **fields,
            )  # fmt: skip
            changed |= live != ids[:count]
            ids[:count] = live
    if changed:
        # A new tensor: the old one is also the last step's output, which may yet go to a client.
        batch.sampled_token_ids_cpu = batch.sampled_token_ids_cpu.new_tensor(rows)


def _history_fields(batch: Any, index: int, history: list[int]) -> dict[str, int]:
    first = len(history)
    while first and history[first - 1] == PLACEHOLDER:
        first -= 1
    return {
        "position": first,
        "first_placeholder": first,
        "num_placeholders": len(history) - first,
        "old_no_spec_end": int(batch.num_tokens_no_spec[index]),
    }


@in_step
def draft_ids(call: Call, worker: Worker, step: Step) -> None:
    batch, drafts = call["self"], call["draft_token_ids"]
    if not drafts or not batch.sampling_metadata.spec_token_ids:
        return
    if (request_ids := call["draft_token_req_ids"]) is not None:
        rows = {request_id: row for row, request_id in enumerate(request_ids)}
    else:
        rows = batch.prev_req_id_to_index or {}
    for request_id, slots in zip(
        batch.req_ids, batch.sampling_metadata.spec_token_ids, strict=False
    ):
        if slots and (row := rows.get(request_id)) is not None and row < len(drafts):
            ids = drafts[row]
            count = min((*ids, PLACEHOLDER).index(PLACEHOLDER), len(slots))
            live = ids[:count]
            if step.check_host_ids(
                DRAFT_IDS, request_id, live, worker.vocab_size, padding=ids[count:]
            ):
                ids[:count] = live
