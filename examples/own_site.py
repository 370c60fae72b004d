"""Checks the output of a sampler of one's own, and listens to what is found.

Run: tokensan run -- python examples/own_site.py
"""

import torch

from tokensan.probes import add_listener, check_ids

VOCAB_SIZE = 100


@add_listener
def alert(record: dict[str, object]) -> None:
    print(f"alert: {record['request_id']} had id {record['value']} at {record['event']}")


request_ids = ["alpha", "beta", "gamma"]
sampled = torch.tensor([17, VOCAB_SIZE, 42])  # as a faulty kernel left them

sampled, failed = check_ids(sampled, VOCAB_SIZE, site="my_sampler", request_ids=request_ids)

for request_id, token in zip(request_ids, sampled.tolist(), strict=True):
    print(request_id, "fails" if request_id in failed else f"gets token {token}")
