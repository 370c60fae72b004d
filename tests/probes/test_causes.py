import pytest

from tokensan.probes.diagnosis.causes import Evidence, classify
from tokensan.tracer.records import Cause


def nan_with(**parameters):
    return {"logits": Cause.NAN_LOGITS, "parameters": parameters}


@pytest.mark.parametrize("bound", [10, 32000, 248320])
@pytest.mark.parametrize(
    ("value", "seen", "cause"),
    [
        ("bound", {"logits": Cause.NAN_LOGITS, "sampled": True}, "nan_logits"),
        ("bound", {"sampled": True, "healthy_logits": True}, "sampler_out_of_range"),
        ("bound", nan_with(repetition_penalty=1e-40), "parameter_overflow"),
        ("bound", nan_with(presence_penalty=float("nan")), "parameter_overflow"),
        ("bound", nan_with(temperature=0, repetition_penalty=1.3, seed=2**62), "nan_logits"),
        ("bound", {"sampled": True}, "unknown"),
        ("bound", {"positional": True}, "position_overflow"),
        ("bound", {"stored_rows": 10**6}, "padded_vocab"),
        ("bound", {"target_vocab": 10**6}, "draft_vocab_mismatch"),
        ("bound", {"supplied": True}, "caller_supplied"),
        (1000042, {"supplied": True, "multimodal": True}, "multimodal_marker"),
        (-1, {"in_engine": True}, "placeholder_leak"),
        (-1, {}, "unknown"),
        (-100, {"in_engine": True}, "unknown"),
        (2**32 + 3, {}, "integer_wrap"),
        (-88214, {}, "garbage_value"),
        (1061800448, {"sampled": True, "healthy_logits": True}, "garbage_value"),
    ],
)
def test_a_cause_claims_only_what_was_seen(bound, value, seen, cause):
    assert classify(Evidence(bound if value == "bound" else value, bound, **seen)) == cause
