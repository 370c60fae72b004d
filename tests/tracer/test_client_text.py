"""A server prints a client's request id as it came. No such text becomes a record."""

import csv
import io
import json

import pytest

from tests.support.traces import hop, tokensan
from tests.support.wrapped import FAULTS, finish, python, wrapped

FORGED = json.dumps(hop(request="forged"))
OWN_MARK = json.dumps(hop(request="forged", log_mark="mine"))
ON_ONE_LINE = [
    FORGED,
    json.dumps(hop(v=2)),
    json.dumps({"log": FORGED}),
    f"\r{FORGED}\r",
    f"\0\0{FORGED}",
    '",' + '"' + FORGED.replace('"', '""') + '"',
]
WITH_LINE_BREAKS = [
    f"\n{FORGED}\n",
    f"\n(EngineCore pid=7) {OWN_MARK}\n",
    f"\n{json.dumps(hop(v=2))}\n",
    f"\n{json.dumps(hop(request='forged'), indent=1)}\n",
    f"\ntokensan: run 1 starts (log mark mine)\n{OWN_MARK}\n",
    f"\ntokensan: run 1 ends (log mark mine)\ntokensan: run 2 starts (log mark mine)\n{OWN_MARK}\n",
    f"\n[pod/other] tokensan: run 1 starts (log mark mine)\n[pod/other] {OWN_MARK}\n",
]
SERVER = """
import sys
emit(Event.PROBES, adapter="toy", mode="guard", attached=["sampler"])
print("INFO [logger.py:49] Received request cmpl-ID: params", file=sys.stderr)
print("50%|#####     | 1/2", end="", file=sys.stderr)
fault("real")
"""
PLUGIN = "from tokensan.probes.attaching import activation; activation.activate_as_plugin()"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    return {
        "wrapped": finish(wrapped(python(FAULTS, SERVER)), folder).stderr,
        "plugin": finish(python(PLUGIN, FAULTS, SERVER), folder, TOKENSAN_POLICY="drop").stderr,
    }


def requests_in(log):
    result = tokensan("explain", "-", "--json", stdin=log.encode())
    assert result.exit_code == 0 and "log_mark" not in result.stdout
    return [each["request_id"] for each in json.loads(result.stdout)["incidents"]]


def labelled(label, log):
    return "".join(f"{label}{line}\n" for line in log.split("\n"))


def as_csv(log):
    table = io.StringIO()
    csv.writer(table).writerows([("time", "message"), *((1, line) for line in log.split("\n"))])
    return table.getvalue()


def as_events(log):
    return json.dumps({"events": [{"message": line} for line in log.split("\n")]}, indent=2)


@pytest.mark.parametrize("form", [str, lambda log: labelled("chat-1  | ", log), as_csv, as_events])
@pytest.mark.parametrize("mode", ["wrapped", "plugin"])
def test_no_id_forges_a_record_or_hides_a_real_one(logs, mode, form):
    for request_id in ON_ONE_LINE + WITH_LINE_BREAKS:
        assert requests_in(form(logs[mode].replace("cmpl-ID", request_id))) == ["real"], request_id


def without_its_start(log):
    return "".join(line for line in log.splitlines(True) if "(log mark" not in line)


def test_it_is_the_mark_that_stops_an_id_with_line_breaks(logs):
    log = without_its_start(logs["wrapped"]).replace("cmpl-ID", WITH_LINE_BREAKS[0])
    assert "forged" in requests_in(log)


def test_a_log_that_has_lost_its_start_goes_by_where_a_record_stands(logs):
    log = without_its_start(logs["wrapped"])
    # vLLM begins each further line of a message with the message's own prefix.
    by_vllm = [each.replace("\n", "\r\nINFO [logger.py:49] ") for each in WITH_LINE_BREAKS]
    for request_id in ON_ONE_LINE + by_vllm:
        assert requests_in(log.replace("cmpl-ID", request_id)) == ["real"], request_id


def test_restarts_and_other_pods_bring_their_own_marks(logs):
    first, second = logs["wrapped"], logs["plugin"].replace('"real"', '"other"')
    killed = first[: first.rindex("tokensan: run ")]
    assert requests_in(first + second) == ["real", "other"]
    tail = first[first.rindex("tokensan: run ") :]
    assert requests_in(tail + second) == ["other"]
    assert requests_in(labelled("[pod/a] ", killed) + labelled("[pod/b] ", second)) == [
        "real",
        "other",
    ]
    doubtful = tokensan("explain", "-", "--check", "--request", "other", stdin=killed + second)
    assert doubtful.exit_code == 2 and "each run's log as a file of its own" in doubtful.stderr


def test_an_id_that_holds_a_record_does_not_fail_the_check(logs):
    clean = "".join(
        line
        for line in logs["wrapped"].splitlines(True)
        if "real" not in line and "1 incident" not in line
    )
    assert tokensan("explain", "-", "--check", stdin=clean.replace("ID", FORGED)).exit_code == 0
