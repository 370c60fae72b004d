"""Input past a limit is refused in a sentence, however small its packed form is."""

import gzip
import json

import pytest

from tests.support.traces import FIXTURE, hop, tokensan
from tests.support.wrapped import TOKENSAN, finish
from tokensan.tracer.read import limits, lines


def long_records(filling):
    start = json.dumps(hop()).encode()[:-1] + b', "x": ['
    body = gzip.compress(filling * (15_000_000 // len(filling)), 6)
    return (gzip.compress(start) + body + gzip.compress(b"0]}\n")) * 12


def blank_lines():
    return gzip.compress(b"\n" * 10_000_000) * 100


@pytest.mark.parametrize(
    ("content", "limit", "path"),
    [
        (lambda: long_records(b"[],"), "64 MiB in records of more than 8 MiB each", "file.gz"),
        (blank_lines, "25,000,000 lines", "file.gz"),
        (blank_lines, "25,000,000 lines", "- <file.gz"),
    ],
)
def test_a_small_file_that_unpacks_hugely_is_refused_in_1_gb(tmp_path, content, limit, path):
    (tmp_path / "file.gz").write_bytes(content())
    capped = f'ulimit -v 1000000; exec "$@" explain {path}'
    done = finish(["sh", "-c", capped, "sh", *TOKENSAN], tmp_path)
    (sentence,) = done.stderr.splitlines()
    assert done.returncode == 2 and f"past the limit of {limit}; give fewer" in sentence


def test_the_limit_is_on_all_files_together_and_is_met_before_any_is_parsed(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", FIXTURE.stat().st_size)
    assert tokensan("explain", FIXTURE).exit_code == 0
    monkeypatch.setattr(lines.Scanner, "records_in", pytest.fail)
    result = tokensan("explain", FIXTURE, FIXTURE)
    assert result.exit_code == 2 and "GB of unpacked text" in result.stderr


def test_a_recorded_prompt_of_two_million_tokens_is_read():
    line = json.dumps(hop(prompt_token_ids=[151935] * 2_000_000))
    assert tokensan("explain", "-", "--check", stdin=line).exit_code == 1


def test_records_that_outgrow_the_memory_are_refused_in_a_sentence(tmp_path):
    swollen = b"".join(
        json.dumps(hop(x=[])).encode()[:-2] + b"[]," * 300_000 + b"0]}\n" for _ in range(30)
    )
    (tmp_path / "trace.jsonl").write_bytes(swollen)
    capped = 'ulimit -v 300000; exec "$@" explain trace.jsonl'
    done = finish(["sh", "-c", capped, "sh", *TOKENSAN], tmp_path)
    (sentence,) = done.stderr.splitlines()
    assert done.returncode == 2 and "does not fit in this machine's memory" in sentence
