"""Which prompts load from a connector that goes by tokens, and stores blocks that are not full.

LMCache does with `save_unfull_chunk`. None of the connectors that run on a CPU does.
"""

from unittest.mock import Mock

import pytest

from tokensan.probes.adapters.vllm.kv.offloads import Offloads

BLOCK, PROMPT = 4, [1, 2, 3, 4, 5, 6]


class Request:
    def __init__(self, prompt, output=()):
        self.all_token_ids, self.num_prompt_tokens = [*prompt, *output], len(prompt)

    def is_finished(self):
        return True


class StoreOfEverything:
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return request.num_prompt_tokens - 1, False


@pytest.mark.parametrize(
    ("wrong_block", "output", "prompt", "loads"),
    [
        (1, [], PROMPT, False),
        (1, [7, 8], PROMPT, False),
        (1, [], [*PROMPT[:-1], 9], True),
        (0, [], [*PROMPT[:-1], 9], False),
        (2, [7, 8, 9], PROMPT, True),
    ],
)
def test_only_a_prompt_that_could_get_the_wrong_block_loads_nothing(
    wrong_block, output, prompt, loads
):
    scheduler = Mock(connector=StoreOfEverything())
    scheduler.kv_cache_manager.block_pool.hash_block_size = BLOCK
    assert scheduler.connector.get_num_new_matched_tokens(Request(prompt), 0) == (5, False)
    Offloads(scheduler).distrust(Request(PROMPT, output), wrong_block)
    assert scheduler.connector.get_num_new_matched_tokens(Request(prompt), 0) == (5 * loads, False)
