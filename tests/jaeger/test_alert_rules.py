"""The alert rules in the manual, evaluated by promtool on series from the real metrics."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.exporters.traces import hop, outcome, record
from tests.jaeger.tools import find
from tokensan.exporters.metrics import Metrics
from tokensan.tracer.policies import Policy

MANUAL = Path(__file__).resolve().parents[2] / "docs/metrics.md"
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
    "a missing probe": (GUARDING | {"missing": {"inputs": "not found"}}, [], "NotGuarding"),
    "only observing": (GUARDING | {"mode": "observe"}, [], "NotGuarding"),
    "no engine adapter": (GUARDING | {"adapter": "torch"}, [], "NotGuarding"),
    "a probe's error": (GUARDING, [record("probe_error")], "ProbeErrors"),
    "a full disk": (GUARDING, [hop("a", unwritten=True)], "LosingEvidence"),
}


def sample(metrics):
    values = {}
    for each in (each for family in metrics.registry.collect() for each in family.samples):
        labels = {**each.labels, "job": "vllm", "instance": "pod"}
        pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
        values[f"{each.name}{{{pairs}}}"] = each.value
    return values


@pytest.mark.parametrize("case", CASES)
def test_each_alert_fires_for_its_own_trouble_only(tmp_path, case):
    promtool = find("promtool") or pytest.skip("no promtool; it comes with Prometheus")
    start, later, alert = CASES[case]
    metrics = Metrics(Policy.DROP)
    metrics.count(start)
    before = sample(metrics)
    for each in later:
        metrics.count(each)
    series = [
        {"series": name, "values": f"{before.get(name, '_')} " * 38 + f"{value} " * 3}
        for name, value in sample(metrics).items()
    ]
    firing = [{"labels": f'{{alertname="Tokensan{alert}"}}', "value": 1}] if alert else []
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": firing,
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "rules.yml").write_text(
        re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.S)[1]
    )
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    done = subprocess.run(
        [promtool, "test", "rules", "test.yml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
