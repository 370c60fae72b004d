"""500 requests of which a tenth are faulty, on a server that is short of KV slots."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_sglang.servers import V, request

REQUESTS, CLIENTS, PROMPTS = 500, 12, 25
OPTIONS = {"max_total_tokens": 256, "chunked_prefill_size": 32, "page_size": 4}
FAULTS = [
    {"fault": f"sampled,{V},2"},
    {"fault": "sampled,-1,0", "return_logprob": True},
    {"fault": "future,-1,1"},
    {"fault": "layer,0,3"},
    {"fault": "logits,nan,1", "temperature": 1, "top_p": 0.9},
    {"regex": "(yes|no)", "min_new_tokens": 8, "temperature": 1, "top_p": 0.9},
    {"prompt": [5, V]},
]


def traffic():
    dice = random.Random(0)
    stem = dice.choices(range(3, V), k=24)
    prompts = [
        stem[: dice.randrange(24)] + dice.choices(range(3, V), k=dice.randrange(1, 24))
        for _ in range(PROMPTS)
    ]
    faults = [FAULTS[each % len(FAULTS)] for each in range(REQUESTS // 10)]
    plan = [(dice.randrange(PROMPTS), each) for each in faults + [{}] * (REQUESTS - len(faults))]
    dice.shuffle(plan)
    return prompts, plan


@pytest.mark.parametrize("drafter", [None, pytest.param("NGRAM", marks=pytest.mark.wide)])
def test_no_bystander_is_harmed_and_no_slot_leaks(start, drafter):
    prompts, plan = traffic()
    plan = [each for each in plan if not (drafter and "future" in str(each))]
    bodies = [
        request(**{"prompt": prompts[number], "stream": number % 2 == 0} | fields)
        for number, fields in plan
    ]
    stock = start(drafter=drafter, **OPTIONS)
    expected = stock.tokens(*(request(prompt=each) for each in prompts))
    stock.run(*(body for body, (_, fields) in zip(bodies, plan, strict=True) if fields))
    assert stock.has_crashed()

    server = start("drop", variables={"CPU_RIG_WHOLE_PAGES": "1"}, drafter=drafter, **OPTIONS)
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(pool.map(server.generate, bodies))
    for (number, fields), reply in zip(plan, replies, strict=True):
        if fields:
            assert reply.status in (400, 500) and reply.message.startswith("tokensan: ")
        else:
            assert (reply.status, reply.token_ids) == (200, expected[number])
    assert server.is_idle_with_no_leak() and server.trace.records("probe_error") == []
    faulty = [body["rid"] for body, (_, fields) in zip(bodies, plan, strict=True) if fields]
    assert sorted(each["request_id"] for each in server.trace.incidents()) == sorted(faulty)
