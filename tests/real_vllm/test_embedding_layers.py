"""The faults that `torch.embedding` cannot see: each of them raises nothing in stock vLLM."""

import pytest

from tests.real_vllm.rig import V1_17, V2_36

LOOK_UP = "tests.real_vllm.inside.layers:look_up"

pytestmark = pytest.mark.parametrize("runner", [V1_17, V2_36])


def test_an_id_in_the_tables_padding_fails_its_request(start, runner):
    lookup = {"name": "embed_tokens", "ids": [5, 1010]}
    assert start(runner).call(LOOK_UP, **lookup) == [([5, 1010], [])]
    engine = start(runner, "drop", {"TOKENSAN_BACKEND": "triton"})
    assert engine.call(LOOK_UP, **lookup) == [([5, 0], [("request-1", "padded_vocab", "failed")])]
    (hop,) = engine.trace.records("embed_input_ids_out_of_range")
    assert (hop["module"], hop["rows"], hop["stored_rows"]) == ("Module.embed_tokens", 1000, 1024)


def test_every_rank_sees_an_id_before_masking_hides_it(start, runner):
    lookup = {"name": "embed_tokens", "ids": [700, 2000]}
    assert start(runner, tensor_parallel_size=2).call(LOOK_UP, **lookup) == [([700, 0], [])] * 2
    clamped = ([700, 999], [("request-1", "unknown", "clamped")])
    assert start(runner, "clamp", tensor_parallel_size=2).call(LOOK_UP, **lookup) == [clamped] * 2


def test_an_id_never_reads_the_next_lora_adapters_rows(start, runner):
    lookup = {"name": "embed_tokens", "ids": [5, 1000], "lora": True}
    assert start(runner).call(LOOK_UP, **lookup) == [([5, 6000], [])]
    failed = ([5, 0], [("request-1", "padded_vocab", "failed")])
    assert start(runner, "drop").call(LOOK_UP, **lookup) == [failed]


def test_position_and_token_type_tables_are_never_clamped_and_passed_on(start, runner):
    overflows = {"position_embeddings": 1000, "token_type_embeddings": 1001}
    stock = start(runner)
    for name, value in overflows.items():
        assert stock.call(LOOK_UP, name=name, ids=[5, value]) == [([5, value], [])]

    engine = start(runner, "clamp")
    for name, value in overflows.items():
        ((_, verdicts),) = engine.call(LOOK_UP, name=name, ids=[5, value])
        assert verdicts == [("request-1", "position_overflow", "failed")]


def test_where_no_adapter_could_fail_the_request_nothing_is_repaired(start, runner):
    engine = start(runner, "drop")
    assert engine.call(f"{LOOK_UP}_with_no_adapter", ids=[5, 1010]) == [5, 1010]
    (hop,) = engine.trace.records("embed_input_ids_out_of_range")
    assert (hop["value"], hop["severity"], hop["action"]) == (1010, "fault", "observed")
