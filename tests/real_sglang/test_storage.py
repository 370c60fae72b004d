"""Wrong KV that has reached the storage tier harms no later request, in real SGLang."""

import json

import pytest

from tests.differential.mismatches import PROMPT_LENGTH, prompt
from tests.real_sglang.differential_rows import HOST
from tests.real_sglang.servers import request

pytestmark = pytest.mark.wide
STORAGE = HOST | {
    "chunked_prefill_size": 16,
    "hicache_storage_backend": "file",
    "hicache_storage_prefetch_policy": "wait_complete",
    "hicache_storage_backend_extra_config": json.dumps({"prefetch_threshold": 4}),
}
_IN_A_PUBLISHED_CHUNK = 21 + 1 - PROMPT_LENGTH


def ask(server, fault=None, seed=0):
    """Gives the tokens, and how much of the prompt came from storage. Only storage keeps any."""
    _, reply = server.post("/generate", request(fault, prompt(seed), stream=False))
    assert server.is_idle_with_no_leak()  # which flushes the cache
    tiers = reply.get("meta_info", {}).get("cached_tokens_details") or {}
    return reply.get("output_ids"), tiers.get("storage", 0)


@pytest.mark.parametrize(
    ("policy", "fault"), [(None, "layer,0"), ("drop", "layer,0"), ("drop", "input,-1")]
)
def test_a_later_request_loads_wrong_kv_only_without_the_guard(start, tmp_path, policy, fault):
    variables = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path)}
    server, (right, _) = start(policy, variables=variables, **STORAGE), ask(start())
    ask(server, f"{fault},{_IN_A_PUBLISHED_CHUNK},once")
    (first, _), (second, loaded) = ask(server), ask(server)
    assert loaded >= 48
    assert [first == right, second == right] == [bool(policy)] * 2
    if policy:
        assert len(server.trace.incidents()) == 1
