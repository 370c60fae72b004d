"""The scenarios' requests, as bodies for `/v1/completions`; offline engines take them too."""

import itertools

from tests.real_vllm import checkpoints

_serial = itertools.count()


def request(name, prompt, **fields):
    return {"request_id": f"{name}-{next(_serial):04}", "prompt": prompt, **fields}


def bystander(**fields):
    """Greedy, so that its tokens can be compared with those it gets alone."""
    fields = {"temperature": 0, "max_tokens": 8, **fields}
    return request("bystander", fields.pop("prompt", "the quick brown fox"), **fields)


def long_bystander(**fields):
    """Still streaming when a request that is sent after it has ended."""
    return bystander(max_tokens=120, **fields)


def trigger_a(**fields):
    """The grammar ends up allowing only the end of the text, which `min_tokens` forbids."""
    choice = {"choice": ["yes", "no"]}
    fields = {"temperature": 1, "min_tokens": 10, "max_tokens": 16, "seed": 0, **fields}
    return request("trigger-a", "is the sky blue", structured_outputs=choice, **fields)


def trigger_b(**fields):
    """The only allowed token is also a bad word."""
    allowed = [checkpoints.tokenizer().token_to_id("no")]
    fields = {"temperature": 1, "max_tokens": 8, "seed": 0, **fields}
    return request("trigger-b", "say no", allowed_token_ids=allowed, bad_words=["no"], **fields)


def trigger_c(**fields):
    return planted("logits", "nan", **{"temperature": 1, "seed": 0, **fields})


def victim(**fields):
    """The request of `planted`, without its fault."""
    fields = {"temperature": 0, "max_tokens": 6, **fields}
    return request("victim", fields.pop("prompt", "a victim speaks"), **fields)


def planted(kind, value, at=2, once=False, rank=None, **fields):
    """Asks the rig for a fault; plugin/cpu_rig/faults.py lists the kinds."""
    fault = {"fault": kind, "fault_value": value, "fault_at": at, "fault_once": int(once)}
    if rank is not None:
        fault["fault_rank"] = rank
    return victim(vllm_xargs=fault, **fields)
