"""The shipped alert rules, evaluated by promtool on series from the real metrics."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.exporters.traces import hop, outcome, record
from tests.jaeger.tools import find
from tokensan.exporters.metrics import Metrics
from tokensan.exporters.stalls import Stalls
from tokensan.tracer.policies import Policy
from tokensan.tracer.write.heartbeat import Beat

RULES = Path(__file__).resolve().parents[2] / "examples/monitoring/alerts.yml"
GUARDING = record("probes_attached", adapter="vllm", mode="guard", attached=["sampler"])
MASKED = "all_masked_logits"


def flood(cause, ending):
    kind = {"cause": cause, "count": 10_000, "site_severity": "fault"}
    return [
        record("repeats_counted", site="sampler_output", action="failed", **kind),
        record("repeats_counted", site="request_outcome", outcome=ending, **kind),
    ]


# The start-up record, what happens 38 minutes later, and what fires two minutes after that.
CASES = {
    "a healthy server": (GUARDING, [], None),
    "the very first NaN": (GUARDING, [hop("a"), outcome("a")], "NaNLogits"),
    "NaN that was only counted": (GUARDING, flood("nan_logits", "clamped"), "NaNLogits"),
    "NaN past the end": (GUARDING, [hop("a"), outcome("a", "past_end")], None),
    "a flood past the end": (GUARDING, flood("nan_logits", "past_end"), None),
    "a mask": (GUARDING, [hop("a", cause=MASKED), outcome("a", cause=MASKED)], None),
    "a flood of masks": (GUARDING, flood(MASKED, "request_failed"), None),
    "a client's absurd penalty": (GUARDING, [outcome("a", cause="parameter_overflow")], None),
    "a leak": (GUARDING, [outcome("a", cause="placeholder_leak")], "EngineFault"),
    "a broken weight": (
        GUARDING,
        [hop(None, "weight_broken", cause="broken_weight", action="observed")],
        "BrokenWeightFound",
    ),
    "a request failed for it": (
        GUARDING,
        [hop("a", "weight_broken", cause="broken_weight"), outcome("a", cause="broken_weight")],
        "BrokenWeightFailsRequests",
    ),
    "a KV mismatch": (GUARDING, [outcome("a", cause="kv_mismatch")], "KVMismatch"),
    "clean audits": (GUARDING, [record("kv_audits", passed=9, skipped=1)], None),
    "a missing probe": (GUARDING | {"missing": {"inputs": "not found"}}, [], "NotGuarding"),
    "only observing": (GUARDING | {"mode": "observe"}, [], "NotGuarding"),
    "no engine adapter": (GUARDING | {"adapter": "torch"}, [], "NotGuarding"),
    "a probe's error": (GUARDING, [record("probe_error")], "ProbeErrors"),
    "a full disk": (GUARDING, [hop("a", unwritten=True)], "LosingEvidence"),
}


def sample(registry):
    values = {}
    for each in (each for family in registry.collect() for each in family.samples):
        labels = {**each.labels, "job": "vllm", "instance": "pod"}
        pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
        values[f"{each.name}{{{pairs}}}"] = each.value
    return values


def assert_fires(folder, alert, samples):
    """Takes one sample for each minute, and checks the alerts at the last."""
    promtool = find("promtool") or pytest.skip("no promtool; it comes with Prometheus")
    series = [
        {"series": name, "values": " ".join(str(each.get(name, "_")) for each in samples)}
        for name in samples[-1]
    ]
    firing = [{"labels": f'{{alertname="Tokensan{alert}"}}', "value": 1}] if alert else []
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{len(samples) - 1}m",
        "exp_samples": firing,
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (folder / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    done = subprocess.run(
        [promtool, "test", "rules", "test.yml"], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("case", CASES)
def test_each_alert_fires_for_its_own_trouble_only(tmp_path, case):
    start, later, alert = CASES[case]
    metrics = Metrics(Policy.DROP)
    metrics.count(start)
    before = sample(metrics.registry)
    for each in later:
        metrics.count(each)
    assert_fires(tmp_path, alert, [before] * 38 + [sample(metrics.registry)] * 3)


@pytest.mark.parametrize(
    ("is_waiting", "alert"),
    [
        pytest.param(lambda second: False, None, id="busy or idle"),
        pytest.param(lambda second: second % 50 > 0, None, id="slow steps"),
        pytest.param(lambda second: second > 100, "EngineStalled", id="stuck"),
        pytest.param(lambda second: None if second > 100 else False, "EngineStalled", id="frozen"),
    ],
)
def test_a_stall_pages_and_slow_steps_do_not(tmp_path, is_waiting, alert):
    stalls, samples = Stalls(clock=lambda: second), []
    for second in range(301):
        if is_waiting(second) is not None:
            stalls.hear(Beat("vllm", os.getpid(), 0, is_waiting(second)))
        if second % 60 == 0:
            samples.append(sample(stalls))
    assert_fires(tmp_path, alert, samples)
