import bz2
import codecs
import csv
import functools
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.traces import FIXTURE, hop, jsonl, tokensan
from tokensan.tracer.read import splitting
from tokensan.tracer.read.limits import MAX_LINE_LENGTH
from tokensan.tracer.read.lines import Scanner, parse_line
from tokensan.tracer.read.reader import Tally, TraceError, read_records
from tokensan.tracer.records import COMMON_FIELDS

TEXT = FIXTURE.read_text()
LINES = TEXT.splitlines()
RECORDS = [json.loads(line) for line in LINES]


def each_line(change):
    return "".join(change(line) + "\n" for line in LINES).encode()


def as_csv(**dialect):
    table = io.StringIO()
    rows = [("2026-01-01 00:00:00.000", f"(pid=7) {line}\n", "pod/a") for line in LINES]
    csv.writer(table, **dialect).writerows([("@timestamp", "@message", "@logStream"), *rows])
    return table.getvalue()


def as_tar():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(FIXTURE, "traces/run/recovered_chain_trace.jsonl")
    return packed.getvalue()


EVENTS = {"events": [{"timestamp": 1, "message": line} for line in LINES], "nextToken": "f/1"}
INSIGHTS = {"results": [[{"field": "@message", "value": line}] for line in LINES]}
FORMS = {
    "csv": as_csv().encode(),
    "csv with cr": as_csv(lineterminator="\r").encode(),
    "a spreadsheet's csv": ("sep=;\r\n" + as_csv(delimiter=";")).encode("utf-8-sig"),
    "a spreadsheet's unicode text": as_csv(delimiter="\t").encode("utf-16"),
    "a cloud's events": json.dumps(EVENTS).encode(),
    "a cloud's events, indented": json.dumps(EVENTS, indent=4).encode(),
    "a cloud's query results": json.dumps(INSIGHTS, indent=4).encode(),
    "lines joined to one message": json.dumps({"log": TEXT}).encode(),
    "tar": as_tar(),
    "journalctl": each_line(lambda line: f"Jan 05 09:15:00 gpu-1 tokensan[812]: {line}"),
    "docker compose": each_line(lambda line: f"chat-1  | (EngineCore pid=7) {line}"),
    "kubectl --prefix": each_line(lambda line: f"[pod/chat-0/vllm] 2026-01-01T00:00:00Z {line}"),
    "ray": each_line(lambda line: f"(Worker pid=7, ip=::1) {line} [repeated 2x across cluster]"),
    "grep": each_line(lambda line: f"run/recovered_chain_trace.jsonl:12:{line}"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "a bom in each of several joined files": each_line(lambda line: "\ufeff" + line),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 with no bom": TEXT.encode("utf-16-le"),
    "utf-16 big-endian with no bom": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "blank lines": each_line(lambda line: f"\n \t\n{line}\n"),
    "no last newline": TEXT.rstrip().encode(),
    "joined with no newline": TEXT.replace("\n", "").encode(),
    "the hole that copytruncate leaves": b"\0" * 5000 + TEXT.encode(),
    "vllm's prefix": each_line(lambda line: f"\x1b[0;36m(EngineCore pid=7)\x1b[0;0m {line}"),
    "the kubelet's prefix": each_line(lambda line: f"2026-01-01T00:00:00.1Z stderr F {line}"),
    "braces before and text after": each_line(lambda line: f'{{pod}} {{"a": 1}} {line} [x2]'),
    "docker's envelope": each_line(lambda line: json.dumps({"log": f"(pid=7) {line}\n"})),
    "journald's bytes": each_line(lambda line: json.dumps({"MESSAGE": [27, *line.encode()]})),
    "a parsed envelope": each_line(lambda line: json.dumps({"jsonPayload": json.loads(line)})),
    "sorted keys": each_line(lambda line: json.dumps(json.loads(line), sort_keys=True)),
    "jq": each_line(lambda line: json.dumps(json.loads(line), indent=2)),
    "an array": json.dumps(RECORDS).encode(),
    "an indented array": json.dumps(RECORDS, indent=4).encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip files joined": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        tally = Tally()
        return list(read_records([path], tally)), "; ".join(tally.notes())

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_records_and_skips_nothing(read, form):
    assert read(FORMS[form]) == (RECORDS, "")


@pytest.mark.parametrize("length", [1, 3, 40, 200, -1])
def test_a_cut_last_line_is_counted_and_located(read, length):
    records, notes = read(TEXT + json.dumps(hop())[:length])
    assert records == RECORDS
    assert (
        "skipped 1 cut, damaged or oversized line" in notes and f"trace:{len(LINES) + 1})" in notes
    )


def test_a_record_that_follows_a_cut_one_on_its_line_is_kept(read):
    records, notes = read(json.dumps(hop())[:150] + TEXT)
    assert records == RECORDS
    assert "1 cut, damaged or oversized line" in notes


def test_a_cut_gzip_file_is_read_up_to_the_cut(read):
    records, notes = read(gzip.compress(TEXT.encode())[:-200])
    assert len(records) > len(RECORDS) // 2 and records == RECORDS[: len(records)]
    assert "cut off or corrupt" in notes


def test_other_programs_lines_are_counted(read):
    others = 'INFO started\n{"event": "login", "v": 7}\nargs {1: 2}\nTraceback: \xe9\n'.encode(
        "latin-1"
    )
    assert read(others + TEXT.encode()) == (RECORDS, "skipped 4 lines with no trace record")


def test_unknown_fields_and_events_are_kept(read):
    record = hop("a_later_site", novelty={"a": [1]})
    assert read(jsonl([record])) == ([record], "")


def test_a_field_of_the_wrong_type_is_converted_if_that_is_exact_and_else_nulled_aloud(read):
    (record,), notes = read(
        jsonl([hop(value=10.0, v="1", bound="10", step=[1], rank=True, host=7)])
    )
    assert [record[name] for name in ("v", "value", "bound", "host")] == [1, 10, 10, "7"]
    assert record["step"] is record["rank"] is None
    assert notes == "ignored 2 fields of the wrong type (rank, step)"


def test_large_integers_and_half_surrogates_survive(read):
    record = hop(value=2**70 + 1, request="\ud800")
    assert read(jsonl([record]))[0] == [record]


def test_a_newer_format_is_refused_with_its_place(read):
    with pytest.raises(TraceError, match=r"trace:2: .*format version 2.*upgrade tokensan"):
        read(jsonl([hop(), hop(v=2)]))


def test_an_oversized_line_is_skipped_and_located(read):
    records, notes = read("x" * (2 * MAX_LINE_LENGTH + 5) + f"\n{TEXT}")
    assert (
        records == RECORDS and "1 cut, damaged or oversized line" in notes and "trace:1)" in notes
    )


@pytest.mark.parametrize("depth", [200, 990, 100_000])
def test_deep_nesting_is_a_damaged_line(read, depth):
    deep = json.dumps(hop())[:-1] + f', "x": {"[" * depth}{"]" * depth}}}\n'
    records, notes = read(deep + TEXT)
    assert records == RECORDS and "1 cut, damaged or oversized line" in notes


def test_an_export_that_is_too_long_for_one_piece_is_read_entry_by_entry(read, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_LINE_LENGTH", len(TEXT) // 2)
    records, notes = read(FORMS["a cloud's events, indented"])
    assert records == RECORDS and "damaged" not in notes


def printed(*arguments):
    return tokensan(*arguments).stdout


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (lambda: printed("explain", FIXTURE, "--json"), "output of `tokensan explain --json`"),
        (lambda: json.dumps({"incidents": [{"hops": RECORDS}]}, indent=2), "explain --json"),
        (lambda: '{"data":[{"traceID":"1f","spans":[]}]}', "spans for Jaeger"),
        (lambda: ",".join(COMMON_FIELDS) + "\n1,,run_end\n", "a trace turned into a table"),
        (lambda: as_csv().partition("\n")[2], "CSV with no header row"),
        (lambda: json.dumps({"data": {"values": LINES}}), "JSON that holds records in a field"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(read, content, name):
    with pytest.raises(TraceError, match=name) as refusal:
        read(content())
    assert "give " in str(refusal.value) and "damaged" not in str(refusal.value)


def test_a_zip_file_is_refused_by_name(read):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("trace.jsonl", TEXT)
    with pytest.raises(TraceError, match="zip file; unpack it"):
        read(packed.getvalue())


def test_text_with_no_sign_of_tokensan_does_not_pass_for_a_clean_trace(read):
    with pytest.raises(TraceError, match="no trace record"):
        read("INFO started\n")
    assert read("INFO started\ntokensan: guarding torch with 1 probe\n")[0] == []


def test_a_folder_is_read_at_any_depth_and_a_record_seen_twice_counts_once(tmp_path):
    first, second, third = hop(request="a"), hop(request="b"), hop(request="c", host="other")
    (tmp_path / "one/run").mkdir(parents=True)
    (tmp_path / "one/run/recovered_chain_trace.000001.jsonl").write_text(jsonl([first]))
    (tmp_path / "one/run/recovered_chain_trace.jsonl").write_text(jsonl([second]))
    (tmp_path / "one/run/.policy-run").write_text("drop")
    (tmp_path / "one/server.log.1").write_text("(pid=7) " + jsonl([{"pod": "p", **second}]))
    (tmp_path / "two.jsonl.gz").write_bytes(gzip.compress(jsonl([third]).encode()))
    (tmp_path / "notes.md").write_text("about the crash")
    tally = Tally()
    records = list(read_records([tmp_path], tally))
    assert sorted(record["request_id"] for record in records) == ["a", "b", "c"]
    assert (tally.duplicates, tally.other_files, tally.other_lines) == (1, 1, 0)


def test_records_that_differ_only_in_rank_or_value_are_not_duplicates(read):
    record = hop(value=-1)
    assert len(read(jsonl([record, record | {"rank": 1}, record | {"value": -2}]))[0]) == 3


def test_a_missing_path_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(TraceError, match=r"cannot read .*absent: No such file"):
        list(read_records([tmp_path / "absent"]))
    with pytest.raises(TraceError, match="holds no trace or log"):
        list(read_records([tmp_path]))


def test_one_line_parses_from_bytes_or_text():
    assert parse_line(LINES[0]) == parse_line(b"\xff " + LINES[0].encode()) == RECORDS[0]
    assert parse_line("INFO started") is None


def test_nulls_that_a_log_store_dropped_come_back(read):
    sparse = [
        {name: value for name, value in each.items() if value is not None} for each in RECORDS
    ]
    assert read(jsonl(sparse))[0] == [dict.fromkeys(COMMON_FIELDS) | each for each in sparse]


def test_an_integer_too_long_for_python_is_a_damaged_line(read):
    records, notes = read(json.dumps(hop())[:-1] + f', "x": {"9" * 5000}}}\n' + TEXT)
    assert records == RECORDS and "1 cut, damaged or oversized line" in notes


def test_envelopes_without_end_are_one_line_with_no_record(read, request):
    request.addfinalizer(functools.partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)  # Python's default, which an import may have raised
    line = json.dumps(hop())
    for _ in range(600):  # escaped like this, they grow slowly
        line = '{"log": "' + line.replace("\\", r"\u005c").replace('"', r"\u0022") + '"}'
    assert len(line) < MAX_LINE_LENGTH
    assert read(f"{line}\n{TEXT}") == (RECORDS, "skipped 1 line with no trace record")
    with pytest.raises(RecursionError):  # the control: no limit on envelopes
        Scanner(Tally(), max_envelopes=1000).records_in(line)


SPLINTERS = ["\\", r"\q", r"\u12", r"\ud800", '"', "{", "[", "]", ",", ".5", "0", "e9", "é", "null"]


@settings(max_examples=150)
@given(
    st.sampled_from(LINES),
    st.floats(0, 1),
    st.integers(0, 3),
    st.sampled_from(SPLINTERS) | st.characters(max_codepoint=0x7F),
)
def test_a_splinter_in_a_line_never_breaks_the_report(line, at, removed, inserted):
    start = int(at * len(line))
    text = f"{TEXT}{line[:start]}{inserted}{line[start + removed :]}\n"
    result = tokensan("explain", "-", stdin=text)
    assert result.exit_code == 0 or "format version" in result.stderr


def test_a_trace_of_the_first_release_gives_the_report_that_it_gave_then():
    expected = json.loads(FIXTURE.with_suffix(".explained.json").read_text())
    assert json.loads(tokensan("explain", FIXTURE, "--json").stdout) == expected


@pytest.mark.parametrize("name", ["trace.jsonl.gz", "trace.xz"])
@pytest.mark.parametrize("form", ["crlf", "bzip2"])
def test_the_content_decides_and_not_the_name(tmp_path, name, form):
    (tmp_path / name).write_bytes(FORMS[form])
    assert list(read_records([tmp_path / name])) == RECORDS


@pytest.mark.parametrize("form", ["gzip of utf-16", "xz", "utf-16 with no bom"])
def test_a_pipe_is_read_like_a_file(form):
    command = [sys.executable, "-m", "tokensan.cli", "explain", "--json", "-"]
    piped = subprocess.run(command, input=FORMS[form], capture_output=True, check=True)
    assert piped.stdout.decode() == tokensan("explain", FIXTURE, "--json").stdout


@pytest.mark.parametrize("form", ["jq", "an array", "docker's envelope"])
def test_the_json_report_does_not_keep_the_spacing_of_its_input(form):
    reports = [tokensan("explain", "-", "--json", stdin=text) for text in (FORMS[form], TEXT)]
    assert reports[0].stdout == reports[1].stdout and '"hops":[{"v":1,' in reports[0].stdout
