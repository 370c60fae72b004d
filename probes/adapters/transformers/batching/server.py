"""Joins the HTTP requests of `transformers serve` to their incidents and their error statuses.

The server numbers its requests, and sends only that number to the model's process.
"""

from collections.abc import MutableMapping

from cachetools import FIFOCache

from tokensan.probes import STOP_REASON_PREFIX, Adapter, Call, Probe, blamed_parameters

_MODULE = "transformers.cli.serving.utils"
_CLIENT_ID, _CLIENT_IDS = "_tokensan_client_id", "_tokensan_client_ids"
_REMEMBERED_CHARACTERS = 1 << 20  # clients choose their ids, and so their length


def client_ids_of(manager: object) -> MutableMapping[str, str]:
    """Return the `x-request-id` of a manager's latest requests, by the ids that it knows."""
    if _CLIENT_IDS not in vars(manager):
        vars(manager)[_CLIENT_IDS] = FIFOCache(_REMEMBERED_CHARACTERS, getsizeof=len)
    client_ids: MutableMapping[str, str] = vars(manager)[_CLIENT_IDS]
    return client_ids


def send_client_id(call: Call) -> None:
    if call["engine"].use_cb:  # `generate()` would refuse a setting that it does not know
        call["generation_kwargs"][_CLIENT_ID] = call["request_id"]


def receive_client_id(call: Call) -> None:
    if type(client_id := call["generation_kwargs"].pop(_CLIENT_ID, None)) is str:
        client_ids_of(call["self"].manager)[str(call["request_id"])] = client_id


def set_status(call: Call) -> None:
    """Answer a request that the guard failed with the reason, and with 400 if it is to blame."""
    reason, finished = call["output"].error, call["finished"]
    if reason is None or not reason.startswith(STOP_REASON_PREFIX):
        return
    from fastapi import HTTPException  # the server needs it, and tokensan does not

    request_id = int(call["output"].request_id)
    if finished and finished[-1][0] == request_id:  # otherwise its client has left
        finished[-1] = request_id, HTTPException(400 if blamed_parameters(reason) else 500, reason)


ADAPTER = Adapter(
    "transformers serve",
    [
        Probe(name, _MODULE, path, arguments, if_present=True, **hook)  # type: ignore[arg-type]
        for name, path, arguments, hook in (
            (
                "ids sent",
                "BaseHandler._log_request",
                ("request_id", "engine", "generation_kwargs"),
                {"after": send_client_id},
            ),
            (
                "ids received",
                "CBGenerateRunner.generate",
                ("request_id", "generation_kwargs"),
                {"before": receive_client_id},
            ),
            (
                "statuses",
                "CBGenerateRunner._collect_output",
                ("output", "finished"),
                {"after": set_status},
            ),
        )
    ],
)
