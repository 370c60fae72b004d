"""Where steps are only observed, a faulty step gives what it gives on stock SGLang."""

import pytest

from tests.real_sglang.servers import V, request

PROMPT = [*range(300, 340)]
MODES = {
    "pipeline parallelism": {"pp_size": 2, "chunked_prefill_size": 16},
    # SGLang's own stand-in for a prefill server moves no KV, and opens no connection.
    "disaggregation": {
        "disaggregation_mode": "decode",
        "disaggregation_transfer_backend": "fake",
        "overlap": False,
    },
}


@pytest.mark.parametrize("mode", MODES)
def test_nothing_is_changed_but_a_bad_prompt_is_refused(start, mode):
    faults = ["logits,nan,2", "logits,-inf,2", "layer,0,2,once", f"sampled,{V},3"]
    faulty = [request(each, PROMPT, False, max_new_tokens=4) for each in faults]
    clean = request(prompt=PROMPT, max_new_tokens=4)
    # It reads the first request's KV, to which a NaN would stick.
    spoils, inherits = (request(each, PROMPT[::-1], False) for each in ("layer,0,-30,once", None))
    bodies = [clean, *faulty, spoils, inherits]
    stock, guarded = (start(policy, **MODES[mode]) for policy in (None, "drop"))
    expected, found = ([each.run(body)[0] for body in bodies] for each in (stock, guarded))

    assert found == expected and {each.status for each in found} == {200}
    assert all(0 in each.token_ids for each in expected[1:4])  # the junk that a broken row gives
    assert guarded.run(request(prompt=[V]))[0].status == 400
    *observed, refused = guarded.trace.incidents()
    assert {each["outcome"] for each in observed} == {"observed"}
    assert {each["request_id"] for each in observed} >= {each["rid"] for each in faulty}
    assert refused["outcome"] == "request_failed"
    assert guarded.trace.records("probe_error") == []
    for record in guarded.trace.records("probes_attached"):
        assert record["mode"] == "observe" and mode in record["unguarded"][0]
