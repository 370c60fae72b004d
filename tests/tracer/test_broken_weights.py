"""A broken weight in the reports, the log, the spans and the metrics."""

import json

import pytest
from prometheus_client import generate_latest

from tests.support.scrape import total
from tests.support.traces import assemble, explain, hop, outcome
from tests.support.wrapped import FAULTS, finish, python, wrapped
from tokensan.exporters.metrics import Metrics
from tokensan.exporters.stored import StoredSpans
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event

WEIGHT = {
    "parameter": "layers.1.qkv_proj.weight",
    "checkpoint_name": "layers.1.k_proj.weight",
    "layer": 1,
    "expert": None,
    "adapter": None,
    "defect": "non_finite",
    "count": 1,
    "after": "load",
    "affects_everyone": True,
}
USUAL = {"cause": "broken_weight", "bound": None, "step": None}


def found(rank=0, **changes):
    fields = {"action": "observed", "call_id": "load-1", "rank": rank, "weight": WEIGHT | changes}
    return hop(Event.WEIGHT, None, None, **USUAL, **fields)


def failed():
    return [hop(Event.WEIGHT, None, weight=WEIGHT, **USUAL), outcome(cause="broken_weight")]


def test_all_ranks_make_one_incident_and_each_failed_request_another():
    records = [found(0), found(1), *failed()]
    incidents = json.loads(explain(records, "--json").stdout)["incidents"]
    assert [(each["request_id"], each["outcome"], each["weight"]) for each in incidents] == [
        (None, "observed", WEIGHT),
        ("r", "request_failed", WEIGHT),
    ]
    text = explain(records).stdout
    assert "the model: a weight is not finite\n" in text and "request r: a weight is" in text
    assert [each for each in ("only this request", " id ", "None", "caller") if each in text] == []
    assert explain(records, "--markdown").stdout.startswith("# A weight is not finite\n")


@pytest.mark.parametrize(
    ("changes", "said", "not_said"),
    [
        ({}, "(layers.1.k_proj.weight in the checkpoint) is not finite. Every request", "sleep"),
        ({"defect": "all_zero", "after": "wake_up"}, "sleep level 2", "its conversion"),
        ({"after": "wake_up"}, "after the engine woke up", "level 2"),
        ({"defect": "all_zero", "count": 1200}, "all zero; 1,200 parameters", "sleep"),
        ({"after": "reload"}, "what the update sent", "its conversion"),
        ({"expert": 0, "affects_everyone": False}, "expert 0)", "Every request"),
        ({"adapter": "a\nb", "after": "adapter_load"}, r"LoRA adapter a\nb", "its conversion"),
    ],
)
def test_the_words_follow_from_what_was_seen(changes, said, not_said):
    text = " ".join(explain([found(**changes)]).stdout.split())
    assert said in text and not_said not in text


def test_an_adapters_name_stays_text_in_the_markdown_and_loses_its_folders():
    page = explain([found(adapter="/home/secret/``` @all")], "--markdown").stdout
    assert "secret" not in page and "@all" in page.split("````")[1]


def test_spans_can_be_searched_by_the_parameter_and_the_metrics_count_it():
    root, child = StoredSpans(assemble([found()]))
    assert (root.name, child.name) == ("incident broken_weight", "weight_broken")
    assert child.tags["tokensan.weight.checkpoint_name"] == WEIGHT["checkpoint_name"]
    metrics = Metrics(Policy.DROP)
    for each in (found(), *failed()):
        metrics.count(each)
    page = generate_latest(metrics.registry).decode()
    assert total(page, "faults_total", cause="broken_weight", action="observed") == 1
    assert total(page, "faulty_requests_total", cause="broken_weight") == 1


def test_the_log_names_the_parameter_at_once_and_the_supervisor_counts_it(tmp_path):
    fields = f"cause='broken_weight', action='observed', call_id='1', weight={WEIGHT}"
    program = python(FAULTS, f"emit(Event.WEIGHT, Severity.FAULT, {fields})")
    log = finish(wrapped(program), tmp_path).stderr
    assert "tokensan: warning: after the model was loaded, the parameter layers.1.qkv_proj" in log
    assert "tokensan: 1 incident;" in log
