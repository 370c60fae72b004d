"""The `export` command."""

import gzip
import json
import os
import signal

import pytest
from click.testing import CliRunner

from tests.exporters.collectors import Collector
from tests.exporters.traces import hop, lines, outcome, record
from tests.support.wrapped import TIMEOUT, TOKENSAN, finish, running, wait_until
from tokensan.cli import export as export_command
from tokensan.cli.main import main

REPEATS = record("repeats_counted", site="sampler_output", site_severity="fault", count=7)
TEXT = lines([hop("a"), hop("b"), outcome("a"), hop("c"), outcome("c", "past_end"), REPEATS])
AS_PASSED_AROUND = {
    "CRLF and a BOM": TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode()),
    "a cut last line": (TEXT + TEXT[:90]).encode(),
    "a log": ("INFO ready\n" + TEXT.replace('{"v"', '(Worker pid=7) {"v"')).encode(),
    "an oversized line": ("x" * (17 << 20) + "\n" + TEXT).encode(),
    "joined twice": (TEXT * 2).encode(),
}
REFUSED = {
    "a newer format": lines([hop("a"), hop("b", v=2)]),
    "no trace at all": "hello\n",
}


@pytest.fixture(autouse=True)
def in_a_clean_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    (tmp_path / "plain.jsonl").write_text(TEXT)


def tokensan(*arguments, **variables):
    return CliRunner().invoke(main, arguments, env=variables, catch_exceptions=False)


@pytest.mark.parametrize("form", AS_PASSED_AROUND)
def test_it_reads_what_explain_reads_with_the_same_counts(tmp_path, form):
    (tmp_path / "passed").write_bytes(AS_PASSED_AROUND[form])
    explained = tokensan("explain", "passed")
    exported = tokensan("export", "passed", "--output", "passed.json")
    tokensan("export", "plain.jsonl", "--output", "plain.json")

    assert (tmp_path / "passed.json").read_bytes() == (tmp_path / "plain.json").read_bytes()
    assert exported.stderr.startswith(explained.stderr + "tokensan: wrote 4 spans to passed.json: ")
    totals = exported.stderr.partition("passed.json: ")[2].splitlines()[0]
    assert totals.startswith("2 incidents") and totals in explained.stdout


@pytest.mark.parametrize("form", [*REFUSED, "absent"])
def test_it_refuses_what_explain_refuses_and_leaves_the_output_alone(tmp_path, form):
    if form in REFUSED:
        (tmp_path / "passed").write_text(REFUSED[form])
    (tmp_path / "out.json").write_text("earlier")
    explained, exported = (
        tokensan("explain", "passed"),
        tokensan("export", "passed", "-o", "out.json"),
    )
    assert (exported.exit_code, exported.stderr) == (2, explained.stderr)
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_it_works_in_a_pipe(tmp_path):
    with running([*TOKENSAN, "export", "-", "--output", "-"], tmp_path) as export:
        written, _ = export.communicate(TEXT, timeout=TIMEOUT)
    assert [len(trace["spans"]) for trace in json.loads(written)["data"]] == [2, 2]


def test_the_file_is_private_to_its_owner(tmp_path):
    tokensan("export", "plain.jsonl", "--output", "out.json")
    assert (tmp_path / "out.json").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plain.jsonl"], "set OTEL_EXPORTER_OTLP_ENDPOINT, or give --output"),
        (["plain.jsonl", "--follow"], "set OTEL_EXPORTER_OTLP_ENDPOINT"),
        (["plain.jsonl", "--follow", "-o", "x"], "not both"),
        (["-", "--follow"], "not standard input"),
        (["plain.jsonl", "-o", "absent/x"], "cannot write absent/x: No such file"),
        (["plain.jsonl", "-o", "./plain.jsonl"], "part of the trace being read"),
        ([".", "-o", "plain.jsonl"], "part of the trace being read"),
    ],
)
def test_a_mistake_is_named_and_the_trace_is_unharmed(tmp_path, arguments, cause):
    done = tokensan("export", *arguments)
    assert done.exit_code == 2 and cause in done.stderr
    assert (tmp_path / "plain.jsonl").read_text() == TEXT


@pytest.mark.parametrize(
    ("protocol", "cause"), [("grpc", "UNAUTHENTICATED"), ("http/protobuf", "401")]
)
def test_a_refusing_collector_fails_the_command_and_its_answer_is_shown(tmp_path, protocol, cause):
    with Collector(protocol, "refusing") as collector:
        done = finish([*TOKENSAN, "export", "plain.jsonl"], tmp_path, **collector.variables)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 1 and cause in message


def test_a_sidecar_waits_for_the_trace_follows_it_and_sends_the_rest_when_stopped(tmp_path):
    command = [*TOKENSAN, "export", "--follow", "traces"]
    with (
        Collector("http/protobuf") as collector,
        running(command, tmp_path, **collector.variables) as sidecar,
    ):
        assert "does not exist yet" in sidecar.stderr.readline()
        (tmp_path / "traces/run").mkdir(parents=True)
        with (tmp_path / "traces/run/recovered_chain_trace.jsonl").open("a", buffering=1) as trace:
            trace.write(lines([hop("has no outcome")]) + "junk\n")
            wait_until(lambda: collector.named("incident"))
            trace.write(lines([hop("last")]))
        sidecar.send_signal(signal.SIGTERM)
        assert sidecar.wait(TIMEOUT) == 0
        assert "skipped 1 line" in sidecar.stderr.read()
    requests = [span.tags["gen_ai.request.id"] for span in collector.named("incident")]
    assert requests == ["has no outcome", "last"]


def test_a_file_takes_the_oldest_of_each_cause_from_a_flood_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(export_command, "_FILE_LIMIT", 2)
    flood = [*map(hop, "abcde"), hop("rare", cause="garbage_value")]
    (tmp_path / "flood.jsonl").write_text(lines(flood))

    def exported(*flags):
        result = tokensan("export", "flood.jsonl", "--output", "flood.json", *flags)
        traces = json.loads((tmp_path / "flood.json").read_text())["data"]
        tags = [tag for trace in traces for tag in trace["spans"][0]["tags"]]
        return {tag["value"] for tag in tags if tag["key"] == "gen_ai.request.id"}, result.stderr

    requests, said = exported()
    assert requests == {"a", "b", "rare"}
    assert "6 incidents" in said and "left out 3 incidents" in said
    requests, said = exported("--limit", "0")
    assert requests == {*"abcde", "rare"} and "left out" not in said


@pytest.mark.parametrize(
    ("protocol", "manner", "reason"),
    [
        ("grpc", "picky", "it rejected 1: too old"),
        ("http/protobuf", "picky", "it rejected 1: too old"),
        ("http/protobuf", "moved", "it answered 302"),
    ],
)
def test_spans_that_the_collector_did_not_take_are_not_reported_as_sent(protocol, manner, reason):
    with Collector(protocol, manner) as collector:
        result = tokensan("export", "plain.jsonl", **collector.variables)
    assert result.exit_code == 1 and reason in result.stderr


def test_an_answer_that_trickles_in_ends_at_the_timeout():
    with Collector("http/protobuf", "trickling") as collector:
        variables = collector.variables | {"OTEL_EXPORTER_OTLP_TIMEOUT": "500"}
        result = tokensan("export", "plain.jsonl", **variables)
    assert result.exit_code == 1 and "did not end within the timeout of 0.5 s" in result.stderr
