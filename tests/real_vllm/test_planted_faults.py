"""Bad ids and broken rows from a faulty kernel: a covering set of runners, drafters and ranks."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.checkpoints import SMALL_VOCAB
from tests.real_vllm.rig import V1_17, V1_24, V2_24, V2_36
from tests.real_vllm.traffic import bystander, planted

AT = 2
FAULTS = {  # kind, value, and the causes that a report may give
    "V": ("sampled", SMALL_VOCAB, {"sampler_out_of_range"}),
    "-1": ("sampled", -1, {"sampler_out_of_range"}),
    "garbage": ("sampled", 1061800448, {"sampler_out_of_range", "garbage_value"}),
    "2^40": ("sampled", 2**40, {"sampler_out_of_range", "garbage_value", "integer_wrap"}),
    "nan-row": ("logits", "nan", {"nan_logits"}),
    "one-nan": ("logit", "nan", {"nan_logits"}),
    "one-inf": ("logit", "inf", {"nan_logits"}),
    "masked-row": ("logits", "-inf", {"all_masked_logits"}),
}
FEATURES = {
    "draft": {"drafter": "draft_model"},
    "eagle": {"drafter": "eagle"},
    "tp2": {"tensor_parallel_size": 2},
    "sync": {"async_scheduling": False},
    "triton": {"environment": {"TOKENSAN_BACKEND": "triton"}},
    "logprobs": {},
}


def case(runner, fault, features, stock, marks=()):
    kind, value, causes = FAULTS[fault]
    faulty = planted(kind, value, at=AT, **({"logprobs": 1} if "logprobs" in features else {}))
    options = {key: value for name in features.split() for key, value in FEATURES[name].items()}
    name = "-".join([str(runner), fault, *features.split()])
    return pytest.param(runner, faulty, options, stock, causes, id=name, marks=marks)


CASES = [
    case(V2_36, "V", "", "IndexError", pytest.mark.wide),
    case(V2_36, "-1", "", "IndexError"),
    case(V2_36, "2^40", "logprobs", "wild"),
    case(V2_36, "nan-row", "logprobs", "junk"),
    case(V2_36, "masked-row", "", "junk", pytest.mark.wide),
    case(V2_36, "one-inf", "sync", "junk"),
    case(V2_36, "V", "draft logprobs", "junk"),
    case(V2_36, "2^40", "draft logprobs", "wild", pytest.mark.wide),
    case(V2_36, "nan-row", "draft", "IndexError"),
    case(V2_36, "-1", "eagle", "IndexError"),
    case(V2_36, "garbage", "eagle", "wild", pytest.mark.wide),
    case(V2_36, "masked-row", "eagle logprobs", "junk", pytest.mark.wide),
    case(V2_36, "V", "tp2", "junk"),
    case(V2_36, "-1", "tp2 draft", "junk", pytest.mark.wide),
    case(V2_36, "nan-row", "tp2", "junk", pytest.mark.wide),
    case(V2_36, "V", "eagle triton", "IndexError"),
    case(V2_36, "one-nan", "triton", "junk"),
    case(V2_24, "V", "logprobs", "IndexError"),
    case(V2_24, "-1", "eagle", "IndexError"),
    case(V2_24, "nan-row", "eagle", "IndexError"),
    case(V2_24, "masked-row", "tp2", "junk"),
    case(V1_24, "V", "draft", "IndexError"),
    case(V1_24, "-1", "logprobs", "RuntimeError"),
    case(V1_24, "one-nan", "eagle logprobs", "junk"),
    case(V1_17, "V", "", "IndexError", pytest.mark.wide),
    case(V1_17, "-1", "draft", "IndexError"),
    case(V1_17, "garbage", "sync logprobs", "RuntimeError"),
    case(V1_17, "masked-row", "eagle", "junk"),
    case(V1_17, "V", "tp2", "junk", pytest.mark.wide),
]


@pytest.mark.parametrize(("runner", "faulty", "options", "stock", "causes"), CASES)
class TestPlantedFault:
    @pytest.mark.wide
    def test_harms_stock_vllm(self, start, alone, runner, faulty, options, stock, causes):
        engine = start(runner, **options)
        if stock == "junk":
            _, sample = engine.run(bystander(), faulty)
            assert sample.finish_reason == "length"
            assert sample.token_ids != alone(runner, faulty)
        else:
            # A wild read or write ends in a segfault, unless the address happens to be mapped.
            deaths = ("signal", "IndexError") if stock == "wild" else (stock,)
            assert checks.symptom(engine, faulty, bystander(), faulty) in deaths

    def test_fails_alone_under_drop(self, start, alone, runner, faulty, options, stock, causes):
        engine = start(runner, "drop", **options)
        before, failed, after = engine.run(bystander(), faulty, bystander())

        checks.assert_failed_by_guard(failed)
        assert failed.token_ids == alone(runner, faulty)[:AT]
        if "logprobs" in faulty:
            assert [max(row, key=row.get) for row in failed.logprobs] == failed.token_ids
        assert before.token_ids == after.token_ids == alone(runner, bystander())
        checks.assert_still_serving(engine, before.token_ids)

        incident = checks.only_incident(engine.trace, faulty)
        assert incident["cause"] in causes
        assert incident["outcome"] == "request_failed"
        if faulty["vllm_xargs"]["fault"] == "sampled":
            assert incident["value"] == faulty["vllm_xargs"]["fault_value"]


@pytest.mark.parametrize("runner", [V1_17, V2_36])
class TestBadIdOnRankOneOnly:
    # The true token is in rank 1's half of the embedding, so that rank's fault loses it.
    faulty = planted("sampled", SMALL_VOCAB, at=1, rank=1)

    @pytest.mark.wide
    def test_silently_changes_the_text_on_stock_vllm(self, start, alone, runner):
        (sample,) = start(runner, tensor_parallel_size=2).run(self.faulty)
        assert sample.finish_reason == "length"
        assert sample.token_ids != alone(runner, self.faulty)
        assert max(sample.token_ids) < SMALL_VOCAB

    def test_fails_its_request_under_drop(self, start, alone, runner):
        engine = start(runner, "drop", tensor_parallel_size=2)
        unharmed, failed = engine.run(bystander(), self.faulty)

        checks.assert_failed_by_guard(failed)
        assert failed.token_ids == alone(runner, self.faulty)[: len(failed.token_ids)]
        assert unharmed.token_ids == alone(runner, bystander())
        checks.assert_still_serving(engine, unharmed.token_ids)
        incident = checks.only_incident(engine.trace, self.faulty)
        assert {hop["rank"] for hop in incident["hops"]} == {1}
