"""What the scenarios ask of a stock engine and of a guarded one."""

from tests.real_vllm import checkpoints
from tests.real_vllm.engines import EngineDied
from tests.real_vllm.traffic import bystander


def symptom(engine, faulty, *batch):
    """What the faulty request does to an unguarded engine, alone or in the given batch.

    "hang", "junk" (a wrong answer with a normal finish reason), "unharmed", or the
    exception that ended the engine.
    """
    batch = batch or (faulty,)
    try:
        sample = engine.run(*batch)[batch.index(faulty)]
    except EngineDied as death:
        return death.kind
    if sample.finish_reason not in ("length", "stop"):
        return "refused" if sample.finish_reason else "hang"
    return "junk" if _is_wrong(engine, faulty, sample) else "unharmed"


def _is_wrong(engine, faulty, sample):
    if "allowed_token_ids" in faulty:
        return not {*sample.token_ids} <= {*faulty["allowed_token_ids"]}
    if "structured_outputs" in faulty:
        # vLLM's text leaves out special tokens, which the grammar allows only as the end.
        before_the_end = sample.token_ids[: -1 if sample.finish_reason == "stop" else None]
        text = checkpoints.tokenizer().decode(before_the_end, skip_special_tokens=False)
        return text not in faulty["structured_outputs"]["choice"]
    twin = {key: value for key, value in faulty.items() if key != "vllm_xargs"}
    (clean,) = engine.run(twin | {"request_id": "twin", "cache_salt": "twin"})
    return sample.token_ids != clean.token_ids


def assert_failed_by_guard(sample):
    assert sample.finish_reason == "error"
    assert str(sample.stop_reason).startswith("tokensan")


def assert_guard_is_sound(trace):
    """A clean result proves nothing if the probes were not there, or broke."""
    reports = trace.records("probes_attached")
    assert any(report["adapter"].endswith(" runner") for report in reports), reports
    assert [report for report in reports if report["mode"] != "guard" or report["missing"]] == []
    assert trace.records("probe_error") == []


def assert_still_serving(engine, bystander_tokens):
    (later,) = engine.run(bystander())
    assert (later.finish_reason, later.token_ids) == ("length", bystander_tokens)
    assert engine.call("blocks_in_use") == 0
    assert_guard_is_sound(engine.trace)


def only_incident(trace, request):
    """The trace's one incident, which must name the request as its client does."""
    incidents = trace.incidents()
    assert [incident["request_id"] for incident in incidents] == [request["request_id"]]
    return incidents[0]


def unguarded(trace):
    """What the adapters said, as they started, that they do not cover."""
    return [line for report in trace.records("probes_attached") for line in report["unguarded"]]


def missing_probes(trace):
    """Each site that was reported as missing, and what its adapter does without it."""
    reports = trace.records("probes_attached")
    return {name: report["mode"] for report in reports for name in report["missing"]}


def tokens(samples):
    return [(sample.finish_reason, sample.token_ids) for sample in samples]
